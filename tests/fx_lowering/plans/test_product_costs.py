from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_tiles as tt


def are_generated(function, *shapes, dtype=torch.bfloat16):
    with tt.emulate():
        choices = tt.explain(function, *(torch.empty(shape, dtype=dtype) for shape in shapes)).products
    return [": generated" in choice for choice in choices]


def test_the_hosts_time_counts_only_among_many_products():
    def layers(x, *weights):
        for weight in weights:
            x = F.linear(x, weight)
        return x

    x, misaligned = (16, 1001), (1001, 1001)
    assert are_generated(layers, x, misaligned) == [False]
    assert are_generated(layers, x, *[misaligned] * 4) == [True] * 4


@pytest.mark.parametrize(("rows", "is_generated"), [(600, True), (12608, False)])
def test_a_narrow_product_alone_is_generated_only_if_it_is_short(rows, is_generated):
    assert are_generated(F.linear, (rows, 768), (96, 768)) == [is_generated]


def test_an_epilogues_instructions_count_against_a_product():
    shapes = (4096, 384), (96, 384)
    assert are_generated(lambda x, w: F.relu(F.linear(x, w)), *shapes) == [True]
    assert are_generated(lambda x, w: F.dropout(F.gelu(F.linear(x, w))), *shapes) == [False]


def test_lanes_give_way_to_the_librarys_tf32(request):
    shapes, settings = ((16, 768), (2048, 768)), torch.backends.cuda.matmul
    assert are_generated(F.linear, *shapes, dtype=torch.float32) == [True]
    request.addfinalizer(partial(setattr, settings, "fp32_precision", settings.fp32_precision))
    settings.fp32_precision = "tf32"
    assert are_generated(F.linear, *shapes, dtype=torch.float32) == [False]


def test_the_library_keeps_a_narrow_product_that_waits_for_memory():
    assert are_generated(lambda x, w: F.gelu(F.linear(x, w)), (32768, 2736), (96, 2736)) == [False]
