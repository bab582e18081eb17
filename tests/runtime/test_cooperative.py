import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl


@tt.jit
def read_from_the_next(mailboxes, arrived, out):
    me, everyone = tl.program_id(0), tl.num_programs(0)
    tl.store(mailboxes + me, me)
    tl.atomic_add(arrived, 1)
    while tl.atomic_add(arrived, 0) < everyone:
        pass
    tl.store(out + me, tl.load(mailboxes + (me + 1) % everyone))


def launch(programs, device):
    mailboxes, arrived, out = (torch.zeros(programs, dtype=torch.int32, device=device) for _ in range(3))
    read_from_the_next[(programs,)](mailboxes, arrived, out, num_warps=1, launch_cooperative_grid=True)
    return out


def test_a_program_may_wait_for_later_ones(device):
    programs = min(torch.get_num_threads() + 3, 256)
    assert launch(programs, device).tolist() == [*range(1, programs), 0]


def test_a_cpu_refuses_more_programs_than_it_has_threads_for():
    with pytest.raises(tt.LaunchError, match=r"257 programs; .* the limit is 256"):
        launch(257, "cpu")


def test_a_gpu_refuses_more_programs_than_it_holds(gpu):
    with pytest.raises(tt.LaunchError, match="COOPERATIVE_LAUNCH_TOO_LARGE"):
        launch(1 << 20, gpu)
