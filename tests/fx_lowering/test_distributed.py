"""Two gloo ranks on loopback. Each is this file, run as a script."""

import copy
import os
import subprocess
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.fx_lowering.harness import compiled, programs_of

RANKS = 2
WIDTH = 520  # a layer fills a bucket of gradients, so that DDP cuts the graph there


def test_collectives_ddp_and_fsdp2(tmp_path, pytestconfig):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.fx_lowering.test_distributed", str(tmp_path / "rendezvous")]
    ranks = [
        subprocess.Popen([*command, str(rank)], cwd=pytestconfig.rootpath, env=environment) for rank in range(RANKS)
    ]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()


class Stack(nn.Sequential):
    def forward(self, x):  # Dynamo starts no graph inside torch.nn
        for layer in self:
            x = layer(x)
        return x


def trained(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def gather_then_change(x):
    gathered = collectives.all_gather_tensor(x, 0, dist.group.WORLD)
    total = collectives.all_reduce(x.exp(), "sum", dist.group.WORLD)
    x.add_(1)
    return gathered * 2, total + x


def run_rank(rendezvous, rank):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    model = Stack(*(Stack(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(2)))
    batches = torch.randn(3, RANKS, 5, WIDTH)
    want = trained(copy.deepcopy(model), batches)  # one process, with every rank's data

    # Eager is no reference here: its gather races with the change.
    x, everyones = batches[0, rank].clone(), batches[0]
    expected = everyones.flatten(0, 1) * 2, everyones.exp().sum(0) + x + 1, x + 1
    torch.testing.assert_close((*compiled(gather_then_change)(x), x), expected)

    with programs_of() as programs:
        replicated = nn.parallel.DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1)
        torch.testing.assert_close(trained(compiled(replicated, fullgraph=False), batches[:, rank]), want)
    assert len(programs) >= 4  # forward and backward, for each bucket

    mesh = init_device_mesh("cpu", (RANKS,))
    with programs_of() as programs:
        for block in model:
            block.forward = compiled(block.forward)
            fully_shard(block, mesh=mesh)
        shards = trained(fully_shard(model, mesh=mesh), batches[:, rank])
    torch.testing.assert_close([shard.full_tensor() for shard in shards], want)
    assert len(programs) >= 2
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(sys.argv[1], int(sys.argv[2]))
