import copy

import pytest
import torch
import transformers

from tests.fx_lowering.attention.accuracy import fused
from tests.fx_lowering.harness import compiled, programs_of

WORDS = 128
_DECODER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER |= {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 16}
_T5 = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 1, "dropout_rate": 0.0, "decoder_start_token_id": 0}


def losses(model, function, ids, keep):
    optimizer, found = torch.optim.SGD(model.parameters(), 0.3), []
    for _ in range(4):
        with torch.autocast(ids.device.type, torch.bfloat16):
            loss = function(input_ids=ids, attention_mask=keep, labels=ids.masked_fill(keep == 0, -100)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


@pytest.mark.parametrize(
    ("kind", "sizes", "implementation"),
    [
        ("T5ForConditionalGeneration", _T5, "eager"),
        ("Gemma2ForCausalLM", _DECODER, "eager"),
        ("Gemma2ForCausalLM", _DECODER, "flex_attention"),
    ],
)
def test_training_gives_eagers_losses(kind, sizes, implementation, gpu):
    make = getattr(transformers, kind)
    config = make.config_class(vocab_size=WORDS, use_cache=False, attn_implementation=implementation, **sizes)
    model = make(config).to(gpu).train()
    twin = copy.deepcopy(model)
    twin.set_attn_implementation("eager")
    ids = torch.randint(WORDS, (2, 48), device=gpu)
    keep = (torch.arange(48, device=gpu) < torch.tensor([[48], [40]], device=gpu)).long()
    with programs_of() as programs:
        got = losses(model, compiled(model, fullgraph=False), ids, keep)
    assert got == pytest.approx(losses(twin, twin, ids, keep), abs=0.02) and got[-1] < got[0] - 0.3
    assert len(fused(programs)) >= 4
