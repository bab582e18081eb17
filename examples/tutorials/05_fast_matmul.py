"""A linear layer at the tensor cores' speed: pipelined loads, a transposed operand, and work in the epilogue."""

import torch

import torch_tiles as tt
import torch_tiles.language as tl
from torch_tiles import kernels


@tt.jit
def linear(x, weight, bias, y, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    # This is an ordinary loop. The compiler starts each load `num_stages - 1` trips early, as a copy to shared memory.
    for start in range(0, K, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)[None, :]
        a = tl.load(x + rows[:, None] * K + inner, mask=(rows[:, None] < M) & (inner < K))
        b = tl.load(weight + cols[:, None] * K + inner, mask=(cols[:, None] < N) & (inner < K))
        total = tl.dot(a, tl.trans(b), total)  # the transpose moves no data
    # The sums are still in registers, so the bias and the activation cost no pass over memory.
    total = tl.maximum(total + tl.load(bias + cols, mask=cols < N)[None, :], 0.0)
    tl.store(y + rows[:, None] * N + cols[None, :], total, mask=(rows[:, None] < M) & (cols[None, :] < N))


device = "cuda" if torch.cuda.is_available() else "cpu"
M, N, K = 200, 144, 272  # N and K are multiples of 16, which tells the compiler that rows are aligned
x, weight, bias = (torch.randn(shape, device=device).half() for shape in [(M, K), (N, K), N])
y = x.new_empty(M, N)

# On an H100, four warps multiply 64 rows at a time. Each stage takes (128 + 128) * 64 * 2 bytes of shared memory.
settings = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 64, "num_warps": 8, "num_stages": 3}
linear[(tt.cdiv(M, 128), tt.cdiv(N, 128))](x, weight, bias, y, M, N, K, **settings)
expected = torch.relu(x.double() @ weight.double().T + bias).half()
torch.testing.assert_close(y, expected, rtol=1e-3, atol=1e-3)

# The ready-made op does the same, chooses its own tiles, and has a backward pass.
torch.testing.assert_close(kernels.matmul(x, weight.T, bias, "relu"), expected, rtol=1e-3, atol=1e-3)

hopper = linear.compile(x, weight, bias, y, M, N, K, **settings, target="sm_90")
print(f"For an H100: {hopper.ptx.count('wgmma.mma_async')} wgmma a trip, {hopper.shared_bytes} bytes of shared memory")
