import pytest
import torch
import torch.nn.functional as F

import torch_tiles as tt
from tests.fx_lowering.loop_passes.test_generate_products import check, codes, randn
from torch_tiles.fx_lowering.plans import product_costs, tensor_core_tiles
from torch_tiles.fx_lowering.plans.tensor_core_tiles import Tile
from torch_tiles.runtime import Target, cdiv


@pytest.fixture
def whenever_possible(monkeypatch):
    monkeypatch.setattr(product_costs, "library_time", lambda *_: float("inf"))
    monkeypatch.setattr(product_costs, "why_not_dense", lambda *_: None)
    monkeypatch.setattr(product_costs, "_FEWEST_WEIGHTS", 0)


def gated(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def side_by_side(x, both, other):
    first, second = F.linear(x, both).chunk(2, -1)
    return first * second, F.linear(x, other)


def by_column(w):
    return w.T.contiguous().T


# name: (the function, its arguments from inputs and two weights)
PROGRAMS = {
    "linear": (F.linear, lambda x, w, _: (x, w)),
    "by column": (F.linear, lambda x, w, _: (x, by_column(w))),
    "inputs by column": (F.linear, lambda x, w, _: (by_column(x), by_column(w))),
    "int8": (lambda x, w: F.linear(x, w.to(x.dtype)), lambda x, w, _: (x, codes(x.device, *w.shape, dtype=torch.int8))),
    "gated": (gated, lambda *args: args),
    "gated, with the weights shared": (lambda a, b, w: gated(w, a, b), lambda x, w, _: (x, x.flip(0), w)),
    "a shared launch": (side_by_side, lambda *args: args),
}


def check_tile(monkeypatch, device, name, rows, columns, row_block, parts):
    """Forces the candidate that is nearest to the one described."""

    def distance(tiles):
        return abs(tiles[0].tiling.columns - columns), abs(tiles[0].rows - row_block), abs(tiles[0].parts - parts)

    monkeypatch.setattr(
        tensor_core_tiles, "choose", lambda each: min(tensor_core_tiles._candidates(each), key=distance)
    )
    function, arranged = PROGRAMS[name]
    check(function, *arranged(*(randn(device, count, 552) for count in (rows, 144, 144))), steps=None)


@pytest.mark.usefixtures("whenever_possible")
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(
    ("rows", "columns", "row_block", "parts"), [(40, 32, 32, 1), (40, 64, 16, 2), (104, 128, 128, 1)]
)
def test_each_kind_of_tile_is_right_at_ragged_edges(ptx_device, monkeypatch, name, rows, columns, row_block, parts):
    check_tile(monkeypatch, ptx_device, name, rows, columns, row_block, parts)


@pytest.mark.usefixtures("whenever_possible")
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("columns", [16, 32, 64, 128])
def test_every_tile_is_right_on_a_gpu(gpu, monkeypatch, name, columns):
    for rows, row_block, parts in [(7, 8, 2), (24, 16, 1), (40, 32, 4), (72, 64, 1), (120, 128, 2)]:
        torch.compiler.reset()
        check_tile(monkeypatch, gpu, name, rows, columns, row_block, parts)


@pytest.mark.usefixtures("whenever_possible")
@pytest.mark.parametrize(("columns", "parts"), [(32, 1), (64, 2)])
def test_one_row_by_column_runs_on_the_tensor_cores(ptx_device, monkeypatch, columns, parts):
    check_tile(monkeypatch, ptx_device, "by column", 1, columns, 1, parts)


def chosen(monkeypatch, function, *shapes, arch="sm_90") -> tuple[Tile, list]:
    """The last tile that was chosen, and the graph's kernels."""
    tiles, choose = [], tensor_core_tiles.choose
    monkeypatch.setattr(tensor_core_tiles, "choose", lambda launch: tiles.append(choose(launch)) or tiles[-1])
    with tt.emulate(arch):
        kernels = tt.explain(function, *(torch.empty(shape, dtype=torch.bfloat16) for shape in shapes)).kernels
        assert all(kernel.ptx(arch) for kernel in kernels)
    return tiles[-1][0], kernels


@pytest.mark.usefixtures("whenever_possible")
@pytest.mark.parametrize(("rows", "columns", "depth"), [(128, 768, 768), (32, 1024, 1024), (64, 6144, 2048)])
def test_a_tile_fills_most_of_one_wave_without_a_second_kernel(monkeypatch, rows, columns, depth):
    tile, _ = chosen(monkeypatch, F.linear, (rows, depth), (columns, depth))
    assert tile.parts == 1 and 64 <= cdiv(rows, tile.rows) * cdiv(columns, tile.columns) <= 132


@pytest.mark.usefixtures("whenever_possible")
def test_the_parts_of_a_long_depth_are_added_in_the_order_of_the_result(monkeypatch):
    tile, (kernel,) = chosen(monkeypatch, F.linear, (64, 16384), (256, 16384))
    finish = kernel.source.split("def fused_finish")[1]
    assert tile.parts > 1 and "//" not in finish and "%" not in finish


@pytest.mark.usefixtures("whenever_possible")
@pytest.mark.parametrize("arch", ["sm_90", "sm_120"])
def test_the_stages_of_two_products_fit_shared_memory(monkeypatch, arch):
    tile, (kernel,) = chosen(monkeypatch, gated, (128, 1024), (8192, 1024), (8192, 1024), arch=arch)
    assert tile.stages >= 2
    # The compiler would drop stages that do not fit, and the estimate would then be wrong.
    planned_bytes = tile.stages * tile.depth * (2 * tile.columns + tile.rows) * torch.bfloat16.itemsize
    assert planned_bytes <= kernel.compile(arch)[0].metadata.shared <= Target.parse(arch).shared_bytes
