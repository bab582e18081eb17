import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

import torch_tiles as tt
from tests.fx_lowering.attention.accuracy import assert_accurate, check, fused, randn, results, steps_of
from tests.fx_lowering.attention.variants import unfused, variant
from tests.fx_lowering.harness import compiled, programs_of
from torch_tiles.fx_lowering.loops.sizes import SizeValues
from torch_tiles.runtime import Target

_SEEDS = {"cpu": (1, 15), "emulator": (7,), "gpu": (24, 25)}


def tensors(device, queries=70, keys=70, **options):
    return [randn(1, 2, length, 16, device=device, **options) for length in (queries, keys, keys)]


def causal(b, h, i, j):
    return i >= j


def check_variant(seed, device, longest):
    torch.compiler.reset()
    function, reference, inputs, description = variant(seed, device, longest)
    print(seed, description)
    check(function, *inputs, reference=reference)


def test_random_variants(target, device):
    for seed in _SEEDS[target]:
        check_variant(seed, device, 200)


@pytest.mark.parametrize("seed", range(24))
def test_long_random_variants(gpu, seed):
    check_variant(seed, gpu, 1000)


@pytest.mark.parametrize(("dtype", "keys", "sharpness"), [(torch.bfloat16, 64, 12), (torch.float32, 900, 1)])
def test_the_gradients_of_one_query_do_not_feel_what_the_forward_pass_rounded(dtype, keys, sharpness):
    """A sharp softmax would show the rounding of the result, and a flat one that of its logarithm."""
    function, written_out = compiled(flex_attention), lambda *x: unfused(*x)[0]
    for _ in range(6):
        inputs = tensors("cpu", 1, keys, dtype=dtype)
        inputs[0].data *= sharpness
        assert_accurate(results(function, inputs), *(results(written_out, inputs, t) for t in (dtype, torch.float64)))


def test_a_query_that_attends_to_one_key_has_no_gradient_beyond_fp32s_rounding():
    q, k, v = tensors("cpu", 1, 64, dtype=torch.bfloat16)
    q.data[..., 0], k.data[..., 0] = 40, 0
    k.data[..., 0, 0] = 4  # the first key's score leads by about 40
    gradient = results(compiled(flex_attention), (q, k, v))[1]
    assert gradient.abs().max() < torch.finfo(torch.float32).eps * v.shape[-1]


@pytest.mark.parametrize(("queries", "keys", "split"), [(40, 1100, "merge_splits"), (520, 40, "add_parts")])
def test_programs_share_out_a_long_walk(ptx_device, queries, keys, split):
    def band(b, h, i, j):
        return (i * keys // queries - j).abs() < keys // 2

    def function(q, k, v):
        return flex_attention(q, k, v, block_mask=mask, enable_gqa=True)

    mask = create_block_mask(band, None, None, queries, keys, device=ptx_device)
    inputs = [
        randn(1, *shape, 16, device=ptx_device, grad=queries > keys) for shape in ((2, queries), *[(1, keys)] * 2)
    ]
    programs = check(function, *inputs, reference=lambda *x: unfused(*x, None, band)[0])
    *_, last = (step for step in steps_of(programs) if getattr(step, "given", None))
    launches = last.given.launches(last, Target.parse("sm_90"), SizeValues({}))
    assert launches[-1].source.name.endswith(split)


@pytest.mark.parametrize("backend", ["AUTO", "FLASH"])
def test_statistics_and_their_gradient(backend):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    wants_peak = device == "cuda" and backend == "AUTO"  # PyTorch refuses it otherwise

    def function(q, k, v):
        request, options = AuxRequest(lse=True, max_scores=wants_peak), {"BACKEND": backend, "BLOCK_M": 32}
        out, statistics = flex_attention(q, k, v, return_aux=request, kernel_options=options)
        return (out, *statistics)[: 2 + wants_peak]

    check(function, *tensors(device), reference=lambda *inputs: unfused(*inputs)[: 2 + wants_peak])


def test_gradients_of_a_scalar_and_of_a_table_that_is_indexed_twice():
    """Eager has no gradient for either."""

    def score_mod(gain, table):
        return lambda s, b, h, i, j: s * gain.exp() + table[i][j] - table[j, i] / 2

    inputs = [*tensors("cpu", dtype=torch.float32), *(torch.randn(s, requires_grad=True) for s in ((), (70, 70)))]
    got = results(compiled(lambda q, k, v, *learned: flex_attention(q, k, v, score_mod(*learned))), inputs)
    want = results(lambda q, k, v, g, t: unfused(q, k, v, lambda s, *at: s * g.exp() + t - t.T / 2)[0], inputs)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_keys_that_a_batch_shares():
    mask = create_block_mask(causal, 3, None, 70, 70, device="cpu")
    inputs = [randn(3, 2, 70, 16, device="cpu"), *tensors("cpu")[1:]]
    check(lambda *x: flex_attention(*x, block_mask=mask), *inputs, reference=lambda *x: unfused(*x, None, causal)[0])


def test_new_lengths_and_captured_values_need_no_new_graph():
    function = compiled(flex_attention, dynamic=True)
    with programs_of() as programs:
        for length, window in ((150, 20), (200, 33)):
            bias, inputs = torch.randn(length + 7), tensors("cpu", length, length, grad=False)

            def mask_mod(b, h, i, j):
                return (i >= j) & (i - j < window)  # noqa: B023

            def score_mod(s, b, h, i, j):
                return s + bias[j]  # noqa: B023

            got = function(*inputs, score_mod, create_block_mask(mask_mod, None, None, length, length, device="cpu"))
            wanted = ([unfused(*(x.to(t) for x in inputs), score_mod, mask_mod)[0]] for t in (got.dtype, torch.float64))
            assert_accurate([got], *wanted)
    assert len(programs) == len(fused(programs)) == 1


def test_a_paged_cache_is_read_through_its_table(ptx_device):
    """The pages that the table leaves out are NaN."""
    q, k, v = randn(2, 4, 1, 16, device=ptx_device, grad=False), *tensors(ptx_device, keys=384, grad=False)[1:]
    table = torch.tensor([[4, 1, 0, 0, 0, 0], [2, 0, 0, 0, 0, 0]], dtype=torch.int32, device=ptx_device)
    counts = torch.tensor([2, 1], dtype=torch.int32, device=ptx_device)
    mask = BlockMask.from_kv_blocks(counts.view(2, 1, 1), table.view(2, 1, 1, 6), BLOCK_SIZE=64, seq_lengths=(1, 384))
    pages = [[x.unflatten(2, (6, 64))[:, :, own].flatten(2, 3) for x in (k, v)] for own in ([4, 1], [2])]
    want = torch.cat([unfused(q[b : b + 1], *pages[b])[0] for b in range(2)])
    v.unflatten(2, (6, 64))[:, :, [0, 3, 5]] = torch.nan
    got = compiled(flex_attention)(q, k, v, block_mask=mask, enable_gqa=True)
    torch.testing.assert_close(got, want, atol=1e-2, rtol=1e-2)


def test_gradients_have_the_same_bits_on_every_run(gpu):
    mask = create_block_mask(causal, None, None, 2000, 2000, device=gpu)
    inputs = [randn(2, heads, 2000, 128, device=gpu) for heads in (8, 2, 2)]
    function = compiled(lambda *x: flex_attention(*x, block_mask=mask, enable_gqa=True))
    first, *others = (results(function, inputs) for _ in range(4))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def test_explain_shows_the_hooks_as_helpers():
    def function(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: 30 * torch.tanh(s / 30), scale=0.3)

    report = tt.explain(function, *tensors("cpu", grad=False))
    (kernel,) = report.kernels
    assert not report.fallbacks and "flex.forward(" in kernel.source
    assert "return blocks.fast_tanh(product * 0.01)" in kernel.source
    assert "wgmma" in kernel.ptx("sm_90") and "tanh.approx" in kernel.ptx("sm_90")


def test_a_captured_tensor_indexed_out_of_range_faults():
    bias = torch.randn(69)
    with pytest.raises((IndexError, tt.KernelFault), match="index out of range"):
        compiled(flex_attention)(*tensors("cpu", grad=False), lambda s, b, h, i, j: s + bias[j])


def test_a_mask_for_another_length_is_refused():
    mask = create_block_mask(causal, None, None, 64, 64, device="cpu")
    # PyTorch makes this check while it traces, and its message gives the lengths only before 2.14.
    message = r"(?s)64, 64.*q_len=70" if torch.__version__ < "2.14" else "created for a smaller length"
    with pytest.raises(Exception, match=message):
        compiled(flex_attention, fullgraph=False)(*tensors("cpu", grad=False), block_mask=mask)


def test_a_score_function_that_cannot_be_lowered_warns_and_runs_unfused():
    places = torch.randn(512, 4)

    def score_mod(s, b, h, i, j):
        return s + places[i] @ places[j]

    inputs = tensors("cpu", 512, 512, dtype=torch.float32, grad=False)
    with pytest.warns(UserWarning, match=r"runs unfused.*aten.dot.*about 6 MiB"):
        got = compiled(flex_attention)(*inputs, score_mod)
    torch.testing.assert_close(got, unfused(*inputs, lambda s, *at: s + places @ places.T)[0])


def test_a_block_mask_is_made_without_holding_the_mask():
    length = 500
    document = torch.arange(length) // 300

    def mask_mod(b, h, i, j):
        return (i >= j) & (document[i] == document[j])

    with programs_of() as programs:
        got = compiled(create_block_mask)(mask_mod, None, None, length, length, "cpu")
    want = create_block_mask(mask_mod, None, None, length, length, "cpu")
    torch.testing.assert_close(got.as_tuple()[2:10], want.as_tuple()[2:10])
    assert max(torch.Size(b.shape).numel() for step in steps_of(programs) for b in step.writes()) <= 16 * length
