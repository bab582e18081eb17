"""An op for decompositions that must refuse the values that eager refuses. It fuses into whatever reads its result."""

import torch
from torch import Tensor

from torch_tiles.fx_lowering.loops.expr import Expr, checked
from torch_tiles.fx_lowering.lowering.context import Context
from torch_tiles.fx_lowering.lowering.registry import aten, lowers
from torch_tiles.fx_lowering.lowering.values import Lazy


def _check_in_pytorch(x: Tensor, holds: Tensor, message: str) -> Tensor:
    aten._assert_async(holds.all(), message)
    return x.clone()


_library = torch.library.Library("torch_tiles", "FRAGMENT")
_library.define("checked(Tensor x, Tensor holds, str message) -> Tensor")
_library.impl("checked", _check_in_pytorch, "CompositeExplicitAutograd")
torch.library.register_fake("torch_tiles::checked", lambda x, *_: torch.empty_like(x), lib=_library)
require = torch.ops.torch_tiles.checked.default


@lowers(require)
def _checked(cx: Context, x: Lazy, holds: Lazy, message: str) -> Expr:
    return checked(x.expr, holds.expr, message)


def as_probabilities(x: Tensor, name: str) -> Tensor:
    return require(x, (x >= 0) & (x <= 1), f"all elements of {name} should be between 0 and 1")
