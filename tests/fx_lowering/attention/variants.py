"""A seeded generator of calls to `flex_attention`, each with the same computation written out."""

import random

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.fx_lowering.attention.accuracy import randn


def unfused(q, k, v, score_mod=None, mask_mod=None, scale=None):
    """As PyTorch's own: scores in at least fp32, weights in the inputs' type. Also the log-sum-exp and the maximum."""
    wide = torch.promote_types(q.dtype, torch.float32)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.to(wide) @ k.to(wide).mT * (scale or q.shape[3] ** -0.5)
    at = [torch.arange(n, device=q.device).view(-1, *[1] * (3 - dim)) for dim, n in enumerate(scores.shape)]
    scores = score_mod(scores, *at) if score_mod else scores
    scores = scores.masked_fill(~mask_mod(*at), -torch.inf) if mask_mod else scores
    return torch._safe_softmax(scores, -1).to(q.dtype) @ v, scores.logsumexp(-1), scores.amax(-1).detach()


def variant(seed, device, longest=200):
    """Returns the function, its reference, their tensors and a description."""
    pick = random.Random(seed)
    torch.manual_seed(seed)
    batch, shared_heads, group = pick.choice([1, 2]), pick.choice([1, 2]), pick.choice([1, 1, 2, 3])
    heads, dtype = shared_heads * group, pick.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
    queries, keys = (pick.choice([pick.randint(17, longest), 128, longest // 64 * 64]) for _ in range(2))
    queries = pick.choice([queries, queries, keys, pick.randint(1, 8)])
    size = pick.choice([16, 24, 32, 64] if longest <= 200 else [40, 64, 80, 96, 128, 128, 192, 256])
    value_size = pick.choice([size, size, 32, 20])
    ends = torch.tensor(sorted(pick.sample(range(max(queries, keys)), 3)), device=device)
    document = torch.bucketize(torch.arange(max(queries, keys), device=device), ends)
    lengths = torch.randint(1, keys, (batch,), device=device)
    masks = {
        "none": None,
        "causal": lambda b, h, i, j: i + keys - queries >= j,  # with more queries than keys, some see none
        "window": lambda b, h, i, j: (i - j).abs() < 40,
        "document": lambda b, h, i, j: document[i] == document[j],
        "padding": lambda b, h, i, j: j < lengths[b],
        "dilated": lambda b, h, i, j: (j // 64 + h) % 2 == 0,
    }
    scores = {
        "none": ((), None),
        "cap": ((), lambda p: lambda s, b, h, i, j: 5 * torch.tanh(s / 5)),
        "alibi": ((heads,), lambda p: lambda s, b, h, i, j: s - p[h].abs() * ((i - j).abs() / 64)),
        "relative": ((queries + keys, heads), lambda p: lambda s, b, h, i, j: s + p[i - j + keys, h]),
        "dense": ((queries, keys), lambda p: lambda s, b, h, i, j: s + p[i, j]),
        "temperature": ((queries,), lambda p: lambda s, b, h, i, j: s * p[i].sigmoid()),
        "hiding": ((), lambda p: lambda s, b, h, i, j: torch.where((i + j) % 3 > 0, s, -torch.inf)),
    }
    mask, score, block = pick.choice(list(masks)), pick.choice(list(scores)), pick.choice([128, 128, 64, (32, 64)])
    mask_mod, (shape, score_of) = masks[mask], scores[score]
    outer = (batch if mask == "padding" else None, heads if mask == "dilated" else None)
    blocks = mask_mod and create_block_mask(mask_mod, *outer, queries, keys, device=device, BLOCK_SIZE=block)

    def tensor(*shape):
        order = pick.choice([(0, 1, 2, 3), (0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)])
        return torch.empty_permuted(shape, order, device=device, dtype=dtype).normal_().requires_grad_()

    def function(q, k, v, p):
        return flex_attention(q, k, v, score_of and score_of(p), blocks, enable_gqa=True)

    def reference(q, k, v, p):
        return unfused(q, k, v, score_of and score_of(p), mask_mod)[0]

    shapes = [(heads, queries, size), (shared_heads, keys, size), (shared_heads, keys, value_size)]
    learned = randn(*shape, device=device, dtype=dtype, grad=score in ("alibi", "relative", "dense", "temperature"))
    tensors = [*(tensor(batch, *each) for each in shapes), learned]
    return function, reference, tensors, f"{mask} {score} {block} {dtype} {batch} {shapes}"
