"""A matrix product: two-dimensional tiles, a loop, `tl.dot`, and autotuning."""

import torch

import torch_tiles as tt
import torch_tiles.language as tl


# The first launch for each M, N and K times every configuration. The choice is kept on disk.
@tt.autotune(
    configs=[
        tt.Config({"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32}, num_warps=4),
        tt.Config({"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 32}, num_warps=8),
    ],
    key=["M", "N", "K"],
)
@tt.jit
def matmul(a_ptr, b_ptr, c_ptr, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    # Indexing with None makes a column and a row, which broadcast against each other as in NumPy.
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        a = tl.load(a_ptr + rows * K + inner[None, :], mask=(rows < M) & (inner[None, :] < K))
        b = tl.load(b_ptr + inner[:, None] * N + cols, mask=(inner[:, None] < K) & (cols < N))
        total = tl.dot(a, b, total)
    tl.store(c_ptr + rows * N + cols, total, mask=(rows < M) & (cols < N))


device = "cuda" if torch.cuda.is_available() else "cpu"
M, N, K = 200, 144, 112
a, b = torch.randn(M, K, device=device).half(), torch.randn(K, N, device=device).half()
c = torch.empty(M, N, device=device)


# The grid depends on the configuration, so it is a function of the arguments.
def grid(arguments):
    return tt.cdiv(M, arguments["BLOCK_M"]), tt.cdiv(N, arguments["BLOCK_N"])


matmul[grid](a, b, c, M, N, K)
torch.testing.assert_close(c, (a.double() @ b.double()).float(), rtol=1e-4, atol=1e-4)
print(f"Chose {matmul.best_config}: {tt.testing.do_bench(lambda: matmul[grid](a, b, c, M, N, K)):.3f} ms")
