"""The host's loop over chunks of rows, for `graph_passes/chunking/`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_ROW_MULTIPLE = 128  # a product's tile, so that only the last chunk is ragged


def over_row_chunks(
    body: Callable[..., Sequence[Tensor]],
    most_rows: int,
    by_row: Sequence[Tensor],
    shared: Sequence[Tensor],
    factor_counts: Sequence[int],
) -> list[Tensor]:
    """The body's first results, joined along their rows, and then a total in fp32 for each of `factor_counts`.

    A total takes that many of the body's last results: one to add, or two whose product along the rows is added.
    """
    rows = len(by_row[0])
    chunks = max(-(-rows // most_rows), 1)
    step = min(-(-rows // (chunks * _ROW_MULTIPLE)) * _ROW_MULTIPLE, most_rows)
    pieces, totals = [], [None] * len(factor_counts)
    for chunk in zip(*(tensor.split(step) for tensor in by_row), strict=True):
        results = list(body(*chunk, *shared))
        for place, count in reversed(list(enumerate(factor_counts))):
            totals[place] = _added(totals[place], *results[-count:])  # type: ignore[call-overload]
            del results[-count:]  # before the next chunk's logits are made
        pieces.append(results)
    return [*map(torch.cat, zip(*pieces, strict=True)), *totals]  # type: ignore[list-item]


def _added(total: Tensor | None, left: Tensor, right: Tensor | None = None) -> Tensor:
    if right is None:
        return left if total is None else total.add_(left)
    if left.itemsize >= 4:
        return left.T @ right if total is None else total.addmm_(left.T, right)
    if not left.is_cuda:  # only cuBLAS gives fp32 from 16 bits
        return _added(total, (left.T @ right).float())
    if total is None:
        return torch.mm(left.T, right, out_dtype=torch.float32)
    return torch.addmm(total, left.T, right, out_dtype=torch.float32, out=total)
