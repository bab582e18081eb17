"""Pieces of real models in which matrix products, attention or sorting meet other ops, written as users write them.

python -m benchmarks.models decode_int4 flex_causal_train --backends eager inductor tiles
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.model_zoo import Workload, llama


class Block(nn.Module):
    """A function with the layers that it uses."""

    def __init__(self, function: Callable[..., Tensor], **layers: nn.Module) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers).bfloat16()

    def forward(self, **inputs: Any) -> tuple[Tensor]:
        return (self.function(self.layers, **inputs),)


def data(*shape: int, grad: bool = True) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, requires_grad=grad)


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False, dtype=torch.bfloat16)


def gelu_mlp(train: bool, tokens: int = 65536, width: int = 768) -> Workload:
    def run(m: Any, x: Tensor) -> Tensor:
        return x + m.down(F.gelu(m.up(m.norm(x)), approximate="tanh"))

    block = Block(run, norm=nn.LayerNorm(width), up=nn.Linear(width, 4 * width), down=nn.Linear(4 * width, width))
    return Workload(
        block, {"x": data(tokens, width, grad=train)}, train, flops=(48 if train else 16) * tokens * width**2
    )


def swiglu_mlp(train: bool, tokens: int = 32768, width: int = 1024, hidden: int = 4096) -> Workload:
    def run(m: Any, x: Tensor) -> Tensor:
        y = m.norm(x)
        return x + m.down(F.silu(m.gate(y)) * m.up(y))

    block = Block(
        run, norm=nn.RMSNorm(width), gate=linear(width, hidden), up=linear(width, hidden), down=linear(hidden, width)
    )
    return Workload(
        block, {"x": data(tokens, width, grad=train)}, train, flops=(18 if train else 6) * tokens * width * hidden
    )


def lora_train(tokens: int = 16384, width: int = 4096, rank: int = 16) -> Workload:
    def run(m: Any, x: Tensor) -> Tensor:
        return m.base(x) + m.b(m.a(x)) * 2.0

    block = Block(run, base=linear(width, width).requires_grad_(False), a=linear(width, rank), b=linear(rank, width))
    return Workload(block, {"x": data(tokens, width)}, True, flops=4 * tokens * width * (width + 3 * rank))


def linear_loss_train(tokens: int = 16384, width: int = 2048, words: int = 128256) -> Workload:
    def run(m: Any, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(m.head(x).float(), labels)

    inputs = {"x": data(tokens, width), "labels": torch.randint(words, (tokens,))}
    return Workload(Block(run, head=linear(width, words)), inputs, True, flops=6 * tokens * width * words)


def flex_train(kind: str, length: int = 8192, heads: int = 16, size: int = 128) -> Workload:
    document = torch.bucketize(torch.arange(length), torch.tensor([700, 3000, 3300, 6500]))
    mask_mod, score_mod = {
        "causal": (lambda b, h, i, j: i >= j, None),
        "document": (lambda b, h, i, j: (i >= j) & (document[i] == document[j]), None),
        "window_softcap": (lambda b, h, i, j: (i >= j) & (i - j < 2048), lambda s, b, h, i, j: 50 * torch.tanh(s / 50)),
    }[kind]
    mask = create_block_mask(mask_mod, None, None, length, length, device=document.device)
    seen = int(mask_mod(0, 0, torch.arange(length)[:, None], torch.arange(length)).sum())

    def run(m: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flex_attention(q, k, v, score_mod, mask, enable_gqa=True)

    inputs = {
        "q": data(1, heads, length, size),
        "k": data(1, heads // 4, length, size),
        "v": data(1, heads // 4, length, size),
    }
    return Workload(Block(run), inputs, True, flops=14 * heads * seen * size)


def spelt_attention_train(batch: int = 8, heads: int = 12, length: int = 2048, size: int = 64) -> Workload:
    def run(m: Any, q: Tensor, k: Tensor, v: Tensor, keep: Tensor) -> Tensor:
        scores = 30 * torch.tanh(q @ k.transpose(-1, -2) * size**-0.5 / 30)
        scores = scores.masked_fill(~keep[:, None, None, :], float("-inf"))
        return scores.float().softmax(-1).to(v.dtype) @ v

    inputs = {name: data(batch, heads, length, size) for name in "qkv"}
    keep = torch.arange(length) < torch.randint(length * 7 // 8, length, (batch, 1))
    return Workload(Block(run), inputs | {"keep": keep}, True, flops=14 * batch * heads * length**2 * size)


def sdpa_train(padded: bool, batch: int, heads: int, length: int, size: int) -> Workload:
    """Causal attention under a mask that also hides padding, or else with dropout."""

    def run(m: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, mask, 0.0 if padded else 0.1, is_causal=not padded)

    inputs, keys = {name: data(batch, heads, length, size) for name in "qkv"}, torch.arange(length)
    if padded:
        inputs["mask"] = (keys <= keys[:, None]) & (keys < torch.randint(length * 3 // 4, length, (batch, 1, 1, 1)))
    return Workload(Block(run), inputs, True, flops=7 * batch * heads * length**2 * size)


class Int8Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8))
        self.scale = nn.Buffer((torch.rand(outputs) + 0.5) * inputs**-0.5 / 127)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype)) * self.scale


class Int4Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.randint(256, (outputs, inputs // 128, 64), dtype=torch.uint8))
        self.scale = nn.Buffer((torch.rand(outputs, inputs // 128, 1) + 0.5) * inputs**-0.5 / 8)

    def forward(self, x: Tensor) -> Tensor:
        codes = torch.stack((self.weight & 15, self.weight >> 4), -1).flatten(-2)
        return F.linear(x, ((codes.to(x.dtype) - 7.5) * self.scale).flatten(1))


class DecoderLayer(nn.Module):
    """One token for each sequence, at an 8B model's widths, with a static cache."""

    def __init__(self, dense: Callable[[int, int], nn.Module], batch: int, context: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = dense(4096, 4096), dense(4096, 1024), dense(4096, 1024), dense(4096, 4096)
        self.gate, self.up, self.down = dense(4096, 14336), dense(4096, 14336), dense(14336, 4096)
        self.first_norm, self.second_norm = nn.RMSNorm(4096, 1e-5), nn.RMSNorm(4096, 1e-5)
        self.keys, self.values = (nn.Buffer(data(batch, 8, context, 128, grad=False)) for _ in range(2))

    def forward(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        y = self.first_norm(x)
        q, k, v = (layer(y).unflatten(-1, (-1, 128)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = (t * cos + torch.cat((-t[..., 64:], t[..., :64]), -1) * sin for t in (q, k))
        self.keys.index_copy_(2, position, k)
        self.values.index_copy_(2, position, v)
        y = F.scaled_dot_product_attention(q, self.keys, self.values, mask, enable_gqa=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        y = self.second_norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


def decode(dense: Callable[[int, int], nn.Module], batch: int, layers: int = 8, context: int = 1024) -> Workload:
    def run(m: Any, x: Tensor, position: Tensor) -> Tensor:
        angles = (position[:, None] * 500000 ** (-torch.arange(64, device=x.device) / 64)).repeat(1, 2)
        mask = torch.arange(context, device=x.device) <= position[:, None]
        for layer in m.values():
            x = layer(x, position, angles.cos().to(x.dtype), angles.sin().to(x.dtype), mask)
        return x

    block = Block(run, **{str(i): DecoderLayer(dense, batch, context) for i in range(layers)})
    inputs = {"x": data(batch, 1, 4096, grad=False), "position": torch.tensor([context - 1])}
    return Workload(block, inputs, nbytes=sum(t.nbytes for t in block.state_dict().values()))


def llama_1b_decode() -> Workload:
    """Hugging Face's own code, whose cache grows by a token each step."""
    model, token = llama(16).eval(), torch.randint(30000, (1, 1))
    cache = hf.StaticCache(config=model.config, max_cache_len=512)

    def prefill() -> None:
        cache.reset()
        with torch.no_grad():
            model(token.repeat(1, 64), past_key_values=cache, use_cache=True)

    block = Block(lambda m, ids: m.llama(ids, past_key_values=cache, use_cache=True).logits, llama=model)
    weights = sum(p.nbytes for p in model.parameters()) - model.get_input_embeddings().weight.nbytes
    return Workload(block, {"ids": token}, nbytes=weights, reset=prefill)


def sample(kind: str, batch: int = 64, words: int = 128256) -> Workload:
    def top_k(m: Any, logits: Tensor, noise: Tensor) -> Tensor:
        logits = logits / 0.8
        logits = logits.masked_fill(logits < logits.topk(50).values[:, -1:], float("-inf"))
        return (logits.softmax(-1) / noise).argmax(-1)

    def top_p(m: Any, logits: Tensor, noise: Tensor) -> Tensor:
        ordered, order = (logits / 0.8).softmax(-1).sort(-1, descending=True)
        ordered = ordered.masked_fill(ordered.cumsum(-1) - ordered > 0.9, 0)
        return order.gather(-1, (ordered / noise).argmax(-1, keepdim=True))

    inputs = {"logits": 3 * torch.randn(batch, words), "noise": torch.empty(batch, words).exponential_()}
    return Workload(Block({"top_k": top_k, "top_p": top_p}[kind]), inputs, nbytes=8 * batch * words)


BLOCKS: dict[str, Callable[[], Workload]] = {
    "gelu_mlp_infer": partial(gelu_mlp, False),
    "gelu_mlp_train": partial(gelu_mlp, True),
    "swiglu_mlp_infer": partial(swiglu_mlp, False),
    "swiglu_mlp_train": partial(swiglu_mlp, True),
    "lora_train": lora_train,
    "linear_loss_train": linear_loss_train,
    "flex_causal_train": partial(flex_train, "causal"),
    "flex_document_train": partial(flex_train, "document"),
    "flex_window_softcap_train": partial(flex_train, "window_softcap"),
    "spelt_attention_train": spelt_attention_train,
    "sdpa_padded_train": partial(sdpa_train, True, 4, 32, 2048, 128),
    "sdpa_dropout_train": partial(sdpa_train, False, 64, 12, 1024, 64),
    "llama_1b_decode": llama_1b_decode,
    "decode_bf16": partial(decode, linear, 1),
    "decode_bf16_batch32": partial(decode, linear, 32),
    "decode_int8": partial(decode, Int8Linear, 1),
    "decode_int4": partial(decode, Int4Linear, 1),
    "decode_int4_batch16": partial(decode, Int4Linear, 16),
    "sample_top_k": partial(sample, "top_k"),
    "sample_top_p": partial(sample, "top_p"),
}
