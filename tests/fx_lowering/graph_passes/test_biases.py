import pytest
import torch
import torch.nn.functional as F

from tests.fx_lowering.harness import check_lowered, programs_of
from torch_tiles.fx_lowering.loops.program import Call

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("convolve", "image", "weight", "trained"),
    [
        (F.conv1d, (2, 4, 9), (6, 4, 3), 3),
        (lambda *args: F.conv2d(*args, padding=1, groups=6), (2, 6, 5, 5), (6, 1, 3, 3), 3),
        (F.conv_transpose3d, (2, 4, 2, 3, 2), (4, 6, 2, 2, 2), 3),
        (F.conv2d, (2, 4, 5, 5), (6, 4, 3, 3), 1),
    ],
)
def test_a_convolutions_bias_and_its_gradient_join_the_kernels_around_it(ptx_device, convolve, image, weight, trained):
    args = [torch.randn(shape, device=ptx_device) for shape in (image, weight, (6,))]
    for tensor in args[-trained:]:
        tensor.requires_grad_()
    with programs_of() as programs, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        report = check_lowered(lambda *tensors: convolve(*tensors).tanh(), *args)
    calls = {step.target: step.args for each in programs for step in each.steps if isinstance(step, Call)}
    assert calls[aten.convolution.default][2] is None and len(report.kernels) == 2
    assert trained == 1 or list(calls[aten.convolution_backward.default][-1]) == [True, True, False]
