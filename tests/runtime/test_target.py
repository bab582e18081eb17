import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl
from tests.fx_lowering.harness import check_lowered
from tests.runtime.samples import increment, put
from torch_tiles.kernels import matmul
from torch_tiles.runtime import Target

CPU = torch.device("cpu")


def test_emulation_nests_and_ends():
    def target_of_launch():
        return str(put[(1,)](torch.zeros(1), 2.0).target)

    with tt.emulate():
        with pytest.raises(KeyError), tt.emulate(arch="sm_80"):
            assert target_of_launch() == "emulated sm_80"
            raise KeyError
        assert target_of_launch() == "emulated sm_90"
    assert target_of_launch() == "cpu"


def test_emulation_reaches_other_threads():
    with tt.emulate(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(Target.for_device, CPU).result().kind == "emulator"


def test_the_environment_turns_emulation_on():
    code = "import torch; from torch_tiles.runtime import Target; print(Target.for_device(torch.device('cpu')))"
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"TORCH_TILES_EMULATE": "1"})
    assert output.strip() == b"emulated sm_90"


def test_an_unknown_architecture_lists_the_known_ones():
    with pytest.raises(ValueError, match="sm_80, sm_90, sm_100, sm_120"), tt.emulate(arch="sm_70"):
        pass


def test_the_step_limit_is_that_of_the_current_block():
    @tt.jit
    def count(x, n):
        for _ in range(n):
            tl.atomic_add(x, 1)

    x = torch.zeros(1, dtype=torch.int32)
    with tt.emulate():
        count[(1,)](x, 200)
    assert x.item() == 200
    with tt.emulate(step_limit=100), pytest.raises(tt.KernelFault, match="step"):
        count[(1,)](x, 200)


def test_the_emulator_is_told_each_storage_and_its_name():
    x = torch.zeros(64)
    with tt.emulate():
        increment[(1,)](x[:8], 64, 64)
        with pytest.raises(tt.KernelFault, match=r"\bx\b"):
            increment[(1,)](x[8:], 64, 64)


def test_a_gpu_is_described_from_the_device(gpu):
    target, card = Target.for_device(torch.device(gpu)), torch.cuda.get_device_properties(gpu)
    assert (target.kind, divmod(target.arch, 10)) == ("cuda", (card.major, card.minor))
    assert target.shared_bytes > 48 << 10 and target.l2_bytes >= 1 << 20
    assert 1 <= target.max_cluster <= target.architecture.max_cluster
    if "H100" in card.name or "H200" in card.name:
        assert target.max_cluster == 16 or "MIG" in card.name


@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
def test_newer_gpus_are_emulated(arch):
    def function(x, rows):
        wide = (x.float() * 3 + 1).softmax(-1)
        return wide, rows.amax(0).to(torch.float8_e4m3fn).float(), (rows * rows + rows).cumsum(1), rows.sort().values

    x, rows = torch.randn(2, 64_000).bfloat16(), torch.randn(40, 64)
    a, b = (torch.randint(-3, 4, (64, 64)).to(torch.float16) for _ in range(2))
    with tt.emulate(arch):
        report = check_lowered(function, x, rows)
        assert torch.equal(matmul(a, b), a @ b)
    assert all(f".target {arch}" in kernel.ptx(arch) for kernel in report.kernels)
    assert any("num_ctas=4" in kernel.source for kernel in report.kernels)


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_other_systems_are_refused_at_once(system):
    code = f"import sys; sys.platform = {system!r}; import torch_tiles"
    assert (
        f"only on Linux, not on {system}"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
