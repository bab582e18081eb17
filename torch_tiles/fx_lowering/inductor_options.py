"""What to use in place of Inductor's options. docs/inductor.md has the same table."""

_NOT_NEEDED = "leave it out, as"
# Each row has the starts of Inductor's names. The first that fits counts.
_EQUIVALENTS = {
    ("triton.cudagraph", "graph_partition"): "use 'cuda_graphs'",
    ("max_autotune", "coordinate_descent", "triton.autotune", "triton.multi_kernel", "benchmark_"): "use 'autotune'",
    ("emulate_precision_casts", "force_same_precision"): "use 'round_every_op'",
    ("fallback_random",): "use 'eager_random'",
    ("pre_grad_custom",): "use 'rules', with tt.Rules(passes={'traced': ...})",
    ("joint_custom",): "use 'rules', with tt.Rules(passes={'joint': ...})",
    ("post_grad_custom",): "use 'rules', with tt.Rules(passes={'final': ...})",
    ("freezing", "cpp_wrapper", "aot_inductor"): "use tt.package, which folds weights and loads without tracing",
    ("trace.", "debug"): "set TORCH_TILES_DUMP to a folder, or use tt.explain",
    (
        "fx_graph_cache",
        "force_disable_caches",
    ): "set torch.compiler.config.force_disable_caches, or TORCH_TILES_CACHE_DIR",
    ("compile_threads", "worker_start_method"): f"{_NOT_NEEDED} worker processes start when they pay",
    ("epilogue_fusion", "prologue_fusion", "aggressive_fusion", "combo_kernels"): f"{_NOT_NEEDED} fusion is always on",
    ("shape_padding", "layout_optimization"): f"{_NOT_NEEDED} library calls are padded and laid out where that pays",
    ("memory_planning", "reorder_for_peak_memory", "allow_buffer_reuse", "inplace_buffers"): (
        f"{_NOT_NEEDED} memory is always planned"
    ),
    (
        "triton.unique_kernel_names",
        "triton.descriptive_names",
    ): f"{_NOT_NEEDED} kernels are always named after their ops",
}


def advice_for(option: object) -> str:
    """The middle of the error for an unknown option, if it is one of Inductor's."""
    found = (advice for starts, advice in _EQUIVALENTS.items() if str(option).startswith(starts))
    return next((f"it is Inductor's: {advice}. Otherwise " for advice in found), "")
