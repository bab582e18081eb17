"""Generate text with pretrained SmolLM2, compare the tokens with eager's, and time both. Downloads about 270 MB.

python examples/smollm2.py [MODEL]      MODEL may be another Llama-like repository, or a folder
"""

import copy
import functools
import sys
import time
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, StaticCache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = (
    "Hello!",
    "What does a compiler do?",
    "Explain to a child, in three short sentences and without any jargon, why the sky is blue by day and red at dusk.",
)
NEW_TOKENS = 32
CACHE_LENGTH = 128


class Int8Linear(nn.Module):
    """Plain PyTorch. Compiled, the conversion happens as the weights load, and nothing wider is stored."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach().float()
        scale = weight.abs().amax(1).clamp(min=1e-8) / 127
        self.codes = nn.Buffer((weight / scale[:, None]).round().to(torch.int8))
        self.scale, self.bias = nn.Buffer(scale.to(linear.weight.dtype)), linear.bias

    def forward(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.codes.to(x.dtype)) * self.scale
        return y if self.bias is None else y + self.bias


def with_int8_weights(model: PreTrainedModel) -> PreTrainedModel:
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, Int8Linear(child))
    return model


def generator(model: PreTrainedModel, compiled: bool) -> Callable[[Tensor], list[int]]:
    """Greedy decoding with a static cache. The prompt runs eagerly, and each further token through `step`."""
    model = copy.copy(model)
    eager = model.forward
    step = torch.compile(eager, backend="tiles", mode="reduce-overhead", dynamic=False) if compiled else eager

    def forward(input_ids: Tensor, **rest: object) -> object:
        return (step if input_ids.shape[1] == 1 else eager)(input_ids=input_ids, **rest)

    model.forward = functools.wraps(eager)(forward)
    cache = StaticCache(config=model.config, max_cache_len=CACHE_LENGTH)

    def generate(prompt: Tensor) -> list[int]:
        cache.reset()
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        tokens = model.generate(prompt, past_key_values=cache, do_sample=False, disable_compile=True, **lengths)
        return tokens[0, prompt.shape[1] :].tolist()

    return generate


def tokens_per_second(generate: Callable[[Tensor], list[int]], prompt: Tensor) -> float:
    generate(prompt)  # compiles, and records the CUDA graph
    start = time.perf_counter()
    return len(generate(prompt)) / (time.perf_counter() - start)


def main(name: str = MODEL) -> None:
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")  # older transformers know no other name
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()
    chats = ([{"role": "user", "content": text}] for text in PROMPTS)
    encoded = (tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt") for chat in chats)
    prompts = [each["input_ids"].to(device) for each in encoded]

    eager, tiles = generator(model, compiled=False), generator(model, compiled=True)
    for text, prompt in zip(PROMPTS, prompts, strict=True):
        tokens = tiles(prompt)
        print(f"{text}\n  {tokenizer.decode(tokens)!r}")
        if tokens != eager(prompt):
            raise SystemExit("These tokens differ from eager's")
    print("In fp32 every token is eager's.")

    model = model.bfloat16()
    for label, variant in {"bf16": model, "int8 weights": with_int8_weights(model)}.items():
        slow, fast = (tokens_per_second(generator(variant, compiled), prompts[1]) for compiled in (False, True))
        print(f"{label}: eager {slow:.0f} tokens/s, tiles {fast:.0f} tokens/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
