from torch_tiles.fx_lowering.inspection.timeline import MARK, busy_in


def event(category, name, start, length, correlation=None):
    return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": length, "args": {"correlation": correlation}}


TRACE = [
    event("cpu_op", "CompiledFunction", 0, 100),
    event("cpu_op", f"{MARK}0", 10, 20),
    event("cpu_op", "aten::mm", 12, 15),
    event("cuda_runtime", "cudaLaunchKernel", 14, 2, 1),
    event("cpu_op", "aten::add", 40, 5),
    event("cuda_driver", "cuLaunchKernel", 41, 2, 2),
    event("cuda_driver", "cuLaunchKernel", 60, 2, 3),
    event("kernel", "gemm", 20, 50, 1),
    event("kernel", "starts_early", 65, 15, 2),
    event("kernel", "my_kernel", 90, 7, 3),
]


def test_a_gpu_kernel_counts_for_the_range_that_launched_it_and_no_moment_counts_twice():
    assert busy_in(TRACE, on_gpu=True) == {f"{MARK}0": 50, "aten::add": 10, "my_kernel": 7}


def test_on_a_cpu_only_the_outermost_ranges_count():
    assert busy_in(TRACE, on_gpu=False) == {f"{MARK}0": 20, "aten::add": 5}
