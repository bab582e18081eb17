"""A linear layer as fast as cuBLAS on an H100: tensor descriptors, a persistent loop and warp specialisation."""

import torch

import torch_tiles as tt
import torch_tiles.language as tl


@tt.jit
def linear(x_ptr, weight_ptr, bias, y_ptr, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    # A descriptor replaces pointers and masks. What lies outside its shape reads as zero, and is not written.
    x = tl.make_tensor_descriptor(x_ptr, [M, K], [K, 1], [BLOCK_M, 64])
    weight = tl.make_tensor_descriptor(weight_ptr, [N, K], [K, 1], [BLOCK_N, 64])
    y = tl.make_tensor_descriptor(y_ptr, [M, N], [N, 1], [BLOCK_M, BLOCK_N])
    across = tl.cdiv(N, BLOCK_N)
    # Each program takes many tiles. A producer warp runs ahead of these loops, and keeps `num_stages` blocks loading.
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BLOCK_M) * across, tl.num_programs(0), warp_specialize=True):
        row, column = tile // across * BLOCK_M, tile % across * BLOCK_N
        total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for k in range(0, K, 64):
            total = tl.dot(x.load([row, k]), weight.load([column, k]).T, total)
        columns = column + tl.arange(0, BLOCK_N)
        y.store([row, column], tl.maximum(total + tl.load(bias + columns, columns < N), 0.0))


device = "cuda" if torch.cuda.is_available() else "cpu"
programs = torch.cuda.get_device_properties().multi_processor_count if device == "cuda" else 2
M, N, K = 300, 400, 208  # rows must be multiples of 16 bytes
x, weight, bias = (torch.randn(shape, device=device).half() for shape in [(M, K), (N, K), N])
y = x.new_empty(M, N)

forms = {
    "eight warps share a tile": {"BLOCK_M": 128, "BLOCK_N": 256, "num_warps": 8, "num_stages": 4},
    # One group's epilogue then runs while the other multiplies.
    "two groups of four take tiles in turn": {"BLOCK_M": 128, "BLOCK_N": 192, "num_warps": 4, "num_stages": 5},
    # A program is two blocks. Each has half of the rows, and they load the weights once for both.
    "the same in a cluster": {"BLOCK_M": 256, "BLOCK_N": 192, "num_warps": 4, "num_stages": 5, "num_ctas": 2},
}
for name, settings in forms.items():
    hopper = linear.compile(x, weight, bias, y, M, N, K, **settings, target="sm_90")
    print(f"On an H100, {name}: {hopper.shared_bytes} bytes of shared memory, {hopper.spills} spilled")

# The same source runs on any GPU and on the CPU, where the descriptors become masked loads and stores.
linear[(programs,)](x, weight, bias, y, M, N, K, BLOCK_M=128, BLOCK_N=128, num_warps=4)
torch.testing.assert_close(y, torch.relu(x.double() @ weight.double().T + bias).half(), rtol=1e-3, atol=1e-3)
