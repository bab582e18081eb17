"""The passes that every target runs."""

from torch_tiles.ir.nodes import Function
from torch_tiles.ir.passes.contract import contract_products
from torch_tiles.ir.passes.dead_code import remove_dead_code
from torch_tiles.ir.passes.simplify import simplify
from torch_tiles.ir.verifier import verify


def optimize(function: Function) -> None:
    simplify(function)
    remove_dead_code(function)
    if function.options.enable_fp_fusion:
        contract_products(function)
        remove_dead_code(function)
    verify(function)
