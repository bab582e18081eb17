"""A user's decompositions, pointwise functions and passes."""

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.fx_lowering.harness import check, compiled, programs_of
from torch_tiles.fx_lowering.execution import pickling
from torch_tiles.fx_lowering.loops import user_function
from torch_tiles.fx_lowering.loops.program import Call, Nest

aten = torch.ops.aten
OFFSET = tl.constexpr(0.0)


@torch.library.custom_op("test_rules::gate", mutates_args=())
def gate(x: torch.Tensor, y: torch.Tensor, slope: float = 1.5) -> torch.Tensor:
    return (x.float() * (slope * y.float()).sigmoid()).to(x.dtype)


gate.register_fake(lambda x, y, slope=1.5: torch.empty_like(x))
gate.register_autograd(
    lambda context, grad: (gate(grad, *context.saved_tensors, context.slope), None, None),
    setup_context=lambda ctx, inputs, output: (ctx.save_for_backward(inputs[1]), setattr(ctx, "slope", inputs[2])),
)


@tt.jit
def gate_tiles(x, y, slope):
    return x * tl.sigmoid(slope * y) + OFFSET


def gated(x, y):
    return gate(x * 2, y, 0.5).sum(1)


def kinds_of(programs):
    return [[type(step) for step in program.steps] for program in programs]


RULES = {
    "decomposition": tt.Rules(decompositions={gate: lambda x, y, slope=1.5: x * (slope * y).sigmoid()}),
    "pointwise": tt.Rules(pointwise={gate: gate_tiles}),
}


@pytest.mark.parametrize("rules", RULES.values(), ids=RULES)
def test_an_op_with_a_rule_fuses_in_both_passes(rules, device):
    x, y = torch.randn(5, 9, device=device, requires_grad=True), torch.randn(9, device=device)
    with programs_of() as programs:
        check(gated, x, y, options={"rules": rules})
    assert [set(kinds) for kinds in kinds_of(programs)] == [{Nest}, {Nest}]
    assert all(len(program.steps[-1].origins) > 1 for program in programs)


def test_rules_reach_no_other_compilation():
    with programs_of() as programs:
        for options in ({"rules": RULES["pointwise"]}, {}):
            compiled(gated, options=options)(torch.randn(5, 9), torch.randn(9))
    assert [Call in kinds for kinds in kinds_of(programs)] == [False, True]


@tt.jit
def ignore_x(x, y):
    return y > 0


def test_the_result_has_the_ops_type_and_shape_whatever_the_function_returns(device):
    x, y = torch.randn(5, 9, device=device).half(), torch.randn(5, 1, device=device).half()
    function = compiled(lambda x, y: gate(x, y).sum(1), options={"rules": tt.Rules(pointwise={gate: ignore_x})})
    torch.testing.assert_close(function(x, y), (y[:, 0] > 0).half() * 9)


def test_a_call_with_an_argument_that_the_function_lacks_stays_the_ops():
    check(gated, torch.randn(5, 9), torch.randn(9), options={"rules": tt.Rules(pointwise={gate: ignore_x})})


def test_a_saved_program_brings_its_function(monkeypatch):
    with programs_of() as programs:
        compiled(gated, options={"rules": RULES["pointwise"]})(torch.randn(5, 9), torch.randn(9))
    data = pickling.dumps(programs[0])
    monkeypatch.setattr(user_function, "USER_FUNCTIONS", {})
    user_function.UserFunction.of.cache_clear()
    pickling.loads(data)
    assert [name.rpartition("_")[0] for name in user_function.USER_FUNCTIONS] == ["gate_tiles"]
    user_function.UserFunction.of.cache_clear()


def sine_to_cosine(graph):
    for node in list(graph.nodes):
        if node.target is torch.sin:
            node.target = torch.cos
        elif node.target is aten.sin.default:
            with graph.inserting_before(node):
                turned = graph.call_function(aten.cos.default, (graph.call_function(aten.t.default, node.args),))
                node.replace_all_uses_with(graph.call_function(aten.t.default, (turned,)))
            graph.erase_node(node)


@pytest.mark.parametrize("stage", ["traced", "joint", "final"])
@pytest.mark.parametrize("grad", [False, True])
def test_a_pass_runs_at_its_stage(stage, grad):
    x = torch.randn(3, 4, requires_grad=grad)
    function = compiled(lambda x: torch.sin(x) * 2, options={"rules": tt.Rules(passes={stage: sine_to_cosine})})
    torch.testing.assert_close(function(x), x.cos() * 2)


def test_a_changed_rule_never_hits_a_stale_cache(monkeypatch):
    x = torch.randn(4)
    for offset in (0.0, 1.0):
        monkeypatch.setitem(globals(), "OFFSET", tl.constexpr(offset))
        torch.compiler.reset()
        torch.testing.assert_close(compiled(gate, options={"rules": RULES["pointwise"]})(x, x), gate(x, x) + offset)
        rules = tt.Rules(decompositions={aten.sin: lambda x, offset=offset: x + offset})
        torch.testing.assert_close(compiled(torch.sin, options={"rules": rules})(x), x + offset)
    check(torch.sin, x)


@tt.jit
def broken(x, y):
    return x + undefined  # noqa: F821


def test_an_error_in_a_pointwise_function_is_the_users():
    function = compiled(gate, options={"rules": tt.Rules(pointwise={gate: broken})})
    with pytest.raises(Exception, match=r"(?s)undefined.*test_rules\.py") as caught:
        function(torch.ones(2), torch.ones(2))
    assert "bug in torch_tiles" not in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"decompositions": {torch.sin: abs}}, "a rule is for an op"),
        ({"decompositions": {aten.linear: abs}}, "takes aten.linear apart"),
        ({"pointwise": {gate: abs}}, "must be a @tt.jit function"),
        ({"pointwise": {aten.sin.default: gate_tiles}}, r"takes \(x, y, slope\), which does not fit"),
        ({"pointwise": {aten.add_.Tensor: ignore_x}}, "changes none"),
        ({"passes": {"late": abs}}, "no stage 'late'"),
        ({"passes": {"final": 3}}, "takes a function"),
    ],
)
def test_a_bad_rule_is_refused_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tt.Rules(**arguments)
