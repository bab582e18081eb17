"""Small Hugging Face models with random weights and no dropout, each with a batch that gives a loss."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

transformers = pytest.importorskip("transformers")

VOCABULARY = 131
_SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}


def _tokens():
    return torch.randint(3, VOCABULARY, (2, 11))


def _text():
    ids = _tokens()
    return {"input_ids": ids, "labels": ids}


def _images():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.randint(2, (4,))}


def gpt2():
    quiet = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_positions=32, n_embd=48, n_layer=2, n_head=4, **quiet)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # left unset, it logs a warning, which breaks the graph
    return model, _text()


def llama():
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_key_value_heads=2, **_SIZES)
    return transformers.LlamaForCausalLM(config), _text()


def bert():
    quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    mask = torch.arange(11) < torch.tensor([[11], [7]])
    config = transformers.BertConfig(vocab_size=VOCABULARY, **_SIZES, **quiet)
    return transformers.BertForMaskedLM(config), {**_text(), "attention_mask": mask.long()}


def t5():
    sizes = {"d_model": 48, "d_kv": 12, "d_ff": 80, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config), {**_text(), "use_cache": False}


def vit():
    config = transformers.ViTConfig(image_size=32, patch_size=8, **_SIZES)
    return transformers.ViTForImageClassification(config), _images()


def whisper():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 80}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    config = transformers.WhisperConfig(
        vocab_size=VOCABULARY, num_mel_bins=8, d_model=48, max_source_positions=15, **halves, **tokens
    )
    batch = {"input_features": torch.randn(2, 8, 30), "labels": _tokens(), "use_cache": False}
    return transformers.WhisperForConditionalGeneration(config), batch


def mixtral():
    # In Transformers 5.17, no backend can trace the gradient of the default experts in fp32.
    experts = {"num_local_experts": 4, "experts_implementation": "batched_mm"}
    config = transformers.MixtralConfig(vocab_size=VOCABULARY, num_key_value_heads=2, **experts, **_SIZES)
    return transformers.MixtralForCausalLM(config), _text()


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[12, 24], depths=[1, 1], layer_type="basic")
    return transformers.ResNetForImageClassification(config), _images()


def convnext():
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[12, 24], depths=[1, 1], layer_scale_init_value=0.5)
    return transformers.ConvNextForImageClassification(config), _images()


MODELS = {build.__name__: build for build in (gpt2, llama, bert, t5, vit, whisper, mixtral, resnet, convnext)}


def on_device(name, device):
    model, batch = MODELS[name]()
    model.to(device).train()
    if name == "whisper":  # in training these branch on a random number, which Dynamo 2.11 cannot put in one graph
        model.model.encoder.training = model.model.decoder.training = False
    return model, tree_map_only(torch.Tensor, lambda x: x.to(device), batch)
