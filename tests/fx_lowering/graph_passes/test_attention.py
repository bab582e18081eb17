import pytest
import torch
import torch.nn.functional as F

from tests.fx_lowering.harness import assert_same, check, compiled, observe
from torch_tiles.fx_lowering.graph_passes.attention import simplify_attention

LENGTH = 12


@torch.library.custom_op("test_attention::hide_first", mutates_args=["mask"])
def hide_first(mask: torch.Tensor) -> None:
    mask[1:, 0] = False


def positions(like):
    return torch.arange(LENGTH, device=like.device)


def causal(q):
    return positions(q)[None, :] <= positions(q)[:, None]


def by_sequence(q):
    starts = torch.diff(positions(q)[None], prepend=positions(q)[None, :1] - 1) != 1
    sequence = starts.cumsum(-1)
    return (causal(q) & (sequence[:, None, :, None] == sequence[:, None, None, :])).expand(2, 1, -1, -1)


def written_through_a_view(q):
    mask = causal(q)
    mask[1:].narrow(1, 0, 1).fill_(False)
    return mask


def written_by_a_custom_op(q):
    mask = causal(q)
    hide_first(mask)
    return mask


def written_in_a_list(q):
    mask = additive(q, -torch.inf)
    torch._foreach_add_([mask], [q[0, 0, :, :1].expand_as(mask) * q[0, 0, :, 1]])
    return mask


def additive(q, hidden):
    return torch.full((LENGTH, LENGTH), hidden, device=q.device).triu(1)


MASKS = {  # and what becomes of each: (is it still passed, is_causal)
    "full": (lambda q: (positions(q)[:, None] >= 0).expand(2, 1, LENGTH, LENGTH), (False, False)),
    "causal": (causal, (False, True)),
    "packed": (by_sequence, (False, True)),
    "additive": (lambda q: additive(q, -torch.inf), (False, True)),
    "softly_hidden": (lambda q: additive(q, -3.0), (True, False)),
    "window": (lambda q: causal(q).triu(-3), (True, False)),
    "shifted": (lambda q: positions(q)[None, :] <= positions(q)[:, None] + 1, (True, False)),
    "from_data": (lambda q: causal(q) | (q[0, 0, :, :1] > 9), (True, False)),
    "written": (written_through_a_view, (True, False)),
    "written_in_a_list": (written_in_a_list, (True, False)),
    "written_by_a_custom_op": (written_by_a_custom_op, (True, False)),
}


def rewritten_call(function, *args):
    """The arguments that attention gets once the pass has run, and the result."""
    calls = []

    class Spy(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if target is F.scaled_dot_product_attention:
                calls.append({**dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)), **kwargs})
            return super().call_function(target, args, kwargs)

    def backend(graph, inputs):
        simplify_attention(graph.graph)
        return Spy(graph).run

    return calls, torch.compile(function, backend=backend, fullgraph=True)(*args)


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_dropped_only_when_it_is_known_to_be_full_or_causal(name):
    make_mask, expected = MASKS[name]

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, make_mask(q))

    args = torch.randn(3, 2, 4, LENGTH, 8).unbind()
    (call,), result = rewritten_call(attend, *args)
    assert (call["attn_mask"] is not None, call.get("is_causal", False)) == expected
    torch.testing.assert_close(result, attend(*args))


def test_a_mask_from_data_gets_contiguous_rows_and_no_copy_for_each_head():
    def attend(q, shift):
        return F.scaled_dot_product_attention(q, q, q, attn_mask=shift.expand(2, 4, LENGTH, LENGTH))

    args = torch.randn(2, 4, LENGTH, 8), torch.randn(2, 1, LENGTH, 1)
    (call,), result = rewritten_call(attend, *args)
    assert call["attn_mask"].shape == (2, 1, LENGTH, LENGTH)
    assert call["attn_mask"].is_contiguous()
    torch.testing.assert_close(result, attend(*args))


def test_each_element_of_a_repeating_mask_gets_its_own_gradient():
    def attend(q, mask):
        return F.scaled_dot_product_attention(q, q, q, attn_mask=mask)

    args = torch.randn(2, 4, LENGTH, 8), torch.randn(LENGTH, LENGTH).t().expand(2, 4, -1, -1).requires_grad_()
    assert_same(observe(compiled(attend), args), observe(attend, args))


def grouped(q, k, v):
    k, v = (x[:, :, None].expand(2, 2, 3, LENGTH, 16).reshape(2, 6, LENGTH, 16) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=causal(q))


def heads(device="cpu"):
    return [torch.randn(2, n, LENGTH, 16, device=device, dtype=torch.float16, requires_grad=True) for n in (6, 2, 2)]


def test_repeated_keys_and_values_are_passed_once():
    (call,), _ = rewritten_call(grouped, *heads())
    assert call["enable_gqa"]
    assert call["key"].shape == call["value"].shape == (2, 2, LENGTH, 16)


def test_shared_heads_give_eagers_results_and_gradients(device):
    args = heads(device)
    got, want = compiled(grouped)(*args), grouped(*(x.float() for x in args))
    seed = torch.randn_like(got)
    torch.testing.assert_close(
        (got, *torch.autograd.grad(got, args, seed)),
        (want.half(), *torch.autograd.grad(want, args, seed.float())),
        rtol=1e-2,
        atol=1e-2,
    )


def test_the_result_keeps_the_layout_that_was_traced(device):
    def attend(q):
        mask = torch.ones(LENGTH, 1, dtype=torch.bool, device=q.device).expand(-1, LENGTH)
        result = F.scaled_dot_product_attention(q, q, q, attn_mask=mask)
        return result, result.transpose(1, 2) * 2

    check(attend, torch.randn(2, LENGTH, 3, 8, device=device).transpose(1, 2))


def test_a_mask_of_symbolic_size_is_kept(device):
    def attend(q):
        places = torch.arange(q.size(2), device=q.device)
        return F.scaled_dot_product_attention(q, q, q, attn_mask=(places[:, None] >= 0).expand(-1, q.size(2)))

    check(attend, torch.randn(2, 3, LENGTH, 8, device=device), dynamic=True)


def scaled_afterwards(q):
    with torch.no_grad():
        result = F.scaled_dot_product_attention(q, q, q, attn_mask=causal(q))
    return result.mul_(q)


def causally(q, k=None):
    return F.scaled_dot_product_attention(q, *[q if k is None else k] * 2, attn_mask=causal(q)[None])


def test_keys_repeated_under_no_grad_get_no_gradient():
    def attend(q, k):
        k = k[:, :, None]
        with torch.no_grad():
            k = k.expand(-1, -1, 3, -1, -1).reshape(q.shape)
        return causally(q, k)

    for groups in (1, 2):  # the reshape is a view, then a copy
        check(
            attend, *(torch.randn(2, n, LENGTH, 8).half().requires_grad_() for n in (3 * groups, groups)), dynamic=False
        )


def mask_copied_then_viewed(q):
    mask = causal(q).expand(2, 3, -1, -1).to(q.device, copy=True)
    return F.scaled_dot_product_attention(q, q, q, attn_mask=mask.view(-1, LENGTH).view(mask.shape))


def query_reshaped_afterwards(q):
    query = q.detach()[:, :1].clone()
    result = F.scaled_dot_product_attention(query, q.detach(), q.detach(), attn_mask=causal(q)[:1])
    query.transpose_(1, 2)
    return result


@pytest.mark.parametrize(
    "function",
    [
        lambda q: causally(q).permute(2, 0, 1, 3).reshape(LENGTH, 6, 8),
        lambda q: causally(q.detach()).unsqueeze_(0),
        lambda q: causally(q.detach()).transpose_(1, 2),
        scaled_afterwards,
        mask_copied_then_viewed,
        query_reshaped_afterwards,
    ],
)
def test_the_program_around_a_call_sees_no_rewrite(function):
    check(function, torch.randn(2, LENGTH, 3, 8).transpose(1, 2).requires_grad_())
