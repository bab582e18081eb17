import pytest
import torch
import torch.nn.functional as F

import torch_tiles as tt
from tests.fx_lowering.harness import assert_same, compiled, copies, observe, programs_of
from torch_tiles.fx_lowering.graph_passes.chunking import logits as chunking
from torch_tiles.fx_lowering.loops.program import Call
from torch_tiles.fx_lowering.lowering.row_chunks import over_row_chunks

BATCH, LENGTH, WIDTH, WORDS = 3, 7, 6, 37


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_ROWS", {"cpu": 8, "gpu": 8})
    monkeypatch.setattr(chunking, "LEAST_LOGITS_BYTES", 0)
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


def inputs(device, dtype=torch.float32, batch=BATCH, length=LENGTH):
    shapes = (batch, length, WIDTH), (WORDS, WIDTH), (WORDS,)
    leaves = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
    return *leaves, torch.randint(WORDS, (batch, length), device=device)


def cross_entropy(logits, labels, **keywords):
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), **keywords)


def chosen(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels[..., None]).squeeze(-1)


def with_everything(x, w, b, labels):
    logits = 5 * torch.tanh(F.linear(x, w, b) / 5)
    weight = torch.linspace(0.5, 2, WORDS, device=x.device)
    labels = labels.masked_fill(labels % 3 == 0, -100)
    return cross_entropy(logits[:, :-1].contiguous(), labels[:, 1:], weight=weight, label_smoothing=0.1)


def with_z_loss_and_accuracy(x, w, b, labels):
    logits = x @ w.T
    total = logits.logsumexp(-1)
    loss = (total - logits.gather(-1, labels[..., None])[..., 0]).mean() + 0.1 * total.square().mean()
    return loss, (logits.argmax(-1) == labels).sum()


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.01, 0.01)


# name: (function, loops in both passes)
LOSSES = {
    "mean": (lambda x, w, b, y: cross_entropy(F.linear(x, w), y) * 3, 1),
    "sum, ignoring a class": (
        lambda x, w, b, y: cross_entropy(x @ w.T + b, y % 4, reduction="sum", ignore_index=2) ** 2,
        1,
    ),
    "everything": (with_everything, 1),
    "classes second": (lambda x, w, b, y: F.cross_entropy(F.linear(x, w, b).transpose(1, 2), y).exp(), 1),
    "z-loss and accuracy": (with_z_loss_and_accuracy, 1),
    "weight stored by columns": (lambda x, w, b, y: cross_entropy(x @ w.T.contiguous(), y), 1),
    "a ratio for each token": (lambda x, w, b, y: (chosen(x @ w.T, y).exp() * x[:, :1, 0]).mean(), 1),
    "a temperature for each sequence": (lambda x, w, b, y: cross_entropy(x @ w.T / (y[:, :1, None] + 1), y), 1),
    "entropy": (lambda x, w, b, y: ((z := x @ w.T).softmax(-1) * z.log_softmax(-1)).sum(), 1),
    "soft labels": (
        lambda x, w, b, y: F.cross_entropy((x @ w.T).flatten(0, 1), F.one_hot(y, WORDS).flatten(0, 1).cumsum(1) / 9),
        1,
    ),
    "each token's log-probability": (lambda x, w, b, y: chosen(F.linear(x, w, b)[:, 1:], y[:, 1:]), 2),
    "a function of each sequence's sum": (lambda x, w, b, y: F.logsigmoid(chosen(x @ w.T, y).sum(1) / 30).mean(), 2),
    "a gradient that is not linear": (lambda x, w, b, y: cross_entropy(Clipped.apply(x @ w.T), y) * 9, 2),
    "logits that are returned": (lambda x, w, b, y: (cross_entropy(z := x @ w.T, y), z), 0),
    "a softmax over the tokens": (lambda x, w, b, y: (x @ w.T).log_softmax(1).amax(-1).sum(), 0),
    "reordered rows": (lambda x, w, b, y: cross_entropy((x @ w.T).transpose(0, 1), y), 0),
    "a hidden layer": (lambda x, w, b, y: ((x @ w.T).relu() @ w).sum(), 0),
}


def loops_in(programs):
    return [
        step for each in programs for step in each.steps if isinstance(step, Call) and step.target is over_row_chunks
    ]


def check(function, args, loops, **keywords):
    with programs_of() as programs:
        assert_same(observe(compiled(function, **keywords), copies(args)), observe(function, copies(args)))
    assert len(loops_in(programs)) == loops
    return programs


@pytest.mark.parametrize("name", LOSSES)
def test_losses_and_gradients_are_eagers(name):
    function, loops = LOSSES[name]
    programs = check(function, inputs("cpu"), loops)
    sizes = {torch.Size(buffer.shape).numel() for each in programs for step in each.steps for buffer in step.writes()}
    assert (BATCH * LENGTH * WORDS in sizes) == (not loops or name == "soft labels")


def test_on_gpus(ptx_device):
    check(with_everything, inputs(ptx_device), 1)


@pytest.mark.parametrize(("dtype", "loops"), [(torch.bfloat16, 1), (torch.float16, 2)])
def test_16_bit_gradients_have_at_most_twice_eagers_error(device, dtype, loops):
    function, args = LOSSES["mean"][0], inputs(device, dtype, length=40)
    exact = observe(function, [each.detach().float().requires_grad_() if each.requires_grad else each for each in args])
    with programs_of() as programs:
        ours, eager = observe(compiled(function), args), observe(function, args)
    assert len(loops_in(programs)) == loops
    for key in ("gradient 0", "gradient 1"):
        assert (ours[key] - exact[key]).norm() <= 2 * (eager[key] - exact[key]).norm()


def test_one_graph_serves_any_number_of_tokens():
    function = compiled(with_everything)
    with programs_of() as programs:
        for batch, length in ((4, 9), (2, 3), (5, 13)):
            x, _, _, labels = args = inputs("cpu", batch=batch, length=length)
            for tensor in (x, labels):
                torch._dynamo.mark_dynamic(tensor, [0, 1])
            assert_same(observe(function, args), observe(with_everything, args))
    assert len(programs) == 2 and len(loops_in(programs)) == 1


def test_without_gradients_and_with_a_frozen_layer():
    x, w, b, labels = inputs("cpu")
    check(with_everything, (x.detach(), w.detach(), b.detach(), labels), 1)
    check(with_everything, (x, w.detach(), b.detach(), labels), 1)


def test_all_labels_ignored_gives_eagers_nan_and_zero_gradients():
    x, w, b, labels = inputs("cpu")
    check(LOSSES["mean"][0], (x, w, b, torch.full_like(labels, -100)), 1)


def test_a_second_backward_pass_gives_the_same_gradients():
    x, w, b, labels = inputs("cpu")
    loss = compiled(LOSSES["mean"][0])(x, w, b, labels)
    first, second = (torch.autograd.grad(loss, (x, w), torch.tensor(2.0), retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("label", [WORDS, -1])
def test_a_label_out_of_range_faults(label):
    x, w, b, labels = inputs("cpu")
    labels[2, 5] = label
    with pytest.raises(tt.KernelFault):
        compiled(LOSSES["mean"][0])(x, w, b, labels)


def test_a_guarded_mean_over_no_labels_has_zero_gradients():
    def function(x, w, b, labels):
        count = (labels >= 0).sum()
        return torch.where(count > 0, cross_entropy(F.linear(x, w, b), labels, reduction="sum") / count, 0)

    *leaves, labels = inputs("cpu")
    check(function, (*leaves, torch.full_like(labels, -100)), 1)


@pytest.mark.parametrize(("dims", "loops"), [((0, 1), 1), ((0, 2), 0)])
def test_as_many_tokens_as_words_are_told_apart(dims, loops):
    x, w, *_ = inputs("cpu", length=WORDS)
    check(lambda x, w: (x @ w.T).sigmoid().sum(dims), (x.detach(), w.detach()), loops)


def test_a_loss_and_its_gradient_share_their_exponentials():
    (kernel,) = (each for each in tt.explain(LOSSES["mean"][0], *inputs("cpu")).kernels if "tl.exp(" in each.source)
    assert kernel.source.count("tl.exp(") == 1
