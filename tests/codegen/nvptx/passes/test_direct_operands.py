import pytest
import torch

import torch_tiles as tt
import torch_tiles.language as tl


@tt.jit
def batched(a, b, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STEP: tl.constexpr):
    batch, k = tl.arange(0, 4)[:, None, None], tl.arange(0, K)
    m, n = tl.arange(0, M)[None, :, None], tl.arange(0, N)[None, None, :]
    left = tl.load(a + batch * M * K + m * K + k[None, None, :]).to(tl.bfloat16)
    right = tl.load(b + batch * N * K + n * (K if STEP == 1 else 1) + k[None, :, None] * STEP)
    tl.store(out + batch * M * N + m * N + n, tl.dot(left, right))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.float32])
@pytest.mark.parametrize(("n", "k", "along_k"), [(8, 64, True), (16, 96, True), (3, 48, True), (16, 64, False)])
def test_warps_with_their_own_batch_need_no_shared_memory_for_operands(ptx_device, dtype, n, k, along_k):
    a = torch.randint(-8, 8, (4, 32, k), device=ptx_device).to(dtype)
    b = torch.randint(-8, 8, (4, n, k), device=ptx_device).bfloat16().mT
    b, out = b if along_k else b.contiguous(), torch.empty(4, 32, n, device=ptx_device)
    kernel = batched[(1,)](a, b, out, 32, n, k, 1 if along_k else n, num_warps=4)
    assert torch.equal(out, a.float() @ b.float())
    before_products = kernel.ptx.partition("mma.sync")[0]
    assert ("st.shared" not in before_products) == along_k
