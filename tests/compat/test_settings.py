"""Every setting that torch has is guarded, or is listed with the reason why it need not be."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import graphtrack

C = torch._C


def flag(name, getter=None):
    """A switch with a getter and a setter, flipped."""
    get = getattr(C, getter or name.replace("_set_", "_get_"), None)
    return name, get, lambda old: getattr(C, name)(old), lambda old: not old


def choice(name, get, *values, put=None):
    return name, get, put or getattr(C, name), lambda old: next(value for value in values if value != old)


def precision(op):
    get, put = C._get_fp32_precision_getter, C._set_fp32_precision_setter
    return choice(f"fp32_precision:{op}", lambda: get("cuda", op), "tf32", "ieee", put=lambda to: put("cuda", op, to))


def reduction(dtype):
    name = f"_set_cublas_allow_{dtype}_reduced_precision_reduction"
    get = getattr(C, name.replace("_set_", "_get_"))
    return choice(name, get, (True, True), (False, True), put=lambda to: getattr(C, name)(*to))


FLIPPED = [
    *map(flag, ["_set_cublas_allow_fp16_accumulation", "_set_math_sdp_allow_fp16_bf16_reduction"]),
    *map(flag, ["_set_cudnn_enabled", "_set_cudnn_deterministic", "_set_mkldnn_enabled"]),
    *(flag(f"_set_sdp_use_{k}", f"_get_{k}_sdp_enabled") for k in ("flash", "mem_efficient", "cudnn", "fa3", "fa4")),
    *map(precision, ["matmul", "conv", "rnn"]),
    *map(reduction, ["fp16", "bf16"]),
    flag("_set_deterministic_algorithms"),
    choice("_set_sdp_priority_order", C._get_sdp_priority_order, [0, 1, 2, 3, 4], [1, 2, 0, 3, 4]),
    choice("set_num_threads", torch.get_num_threads, 1, 2),
    choice(
        "_set_linalg_preferred_backend",
        C._get_linalg_preferred_backend,
        C._LinalgBackend.Default,
        C._LinalgBackend.Cusolver,
    ),
]
# Guarded too: other ways to set those above, and the modes of tests/replay/test_guards.py.
ALSO_GUARDED = """
    _set_cublas_allow_tf32 _set_cudnn_allow_tf32 _set_float32_matmul_precision _set_fp32_precision_setter
    _set_sdp_use_math _set_default_dtype _set_default_tensor_type _set_grad_enabled _set_tracing_state
    _set_dispatch_mode _set_torch_function_state set_autocast_enabled set_autocast_dtype set_autocast_cpu_enabled
    set_autocast_cpu_dtype set_autocast_gpu_dtype _cuda_setDevice
"""
# They choose among kernels of one precision. The manual has to name each.
IN_THE_MANUAL = {
    "cudnn.benchmark": "_set_cudnn_benchmark _cuda_set_cudnn_benchmark_limit _set_miopen_immediate",
    "depthwise kernel": "_set_cudnn_depthwise_kernel",
    "preferred_blas_library": "_set_blas_preferred_backend _set_cublaslt_prefer_grouped_gemm",
    "preferred_rocm_fa_library": "_set_rocm_fa_preferred_backend",
    "workspace sizes": "_cuda_setCublasWorkspaceSize _cuda_setCublasLtWorkspaceSize",
    "SM carveout": "_set_sm_carveout_experimental",
    "TunableOp": "_cuda_tunableop_enable _cuda_tunableop_tuning_enable _cuda_tunableop_wildcard_fallback_enable",
    "ahead-of-time kernels": "_set_native_aot_enabled _set_native_aot_unconditional_masked",
    "NNPACK": "_set_nnpack_enabled",
    "fill_uninitialized_memory": "_set_deterministic_fill_uninitialized_memory",
}
# CPU kernels read these each time that the host engine calls them.
READ_AT_EACH_REPLAY = """
    _set_cpu_allow_fp16_reduced_precision_reduction _set_mkldnn_deterministic _set_onednn_allow_tf32 set_flush_denormal
"""
NO_NUMERICS = """
    _cuda_setCheckpointPoolState _cuda_setMemoryFraction _cuda_setMemoryMetadata _cuda_setStream
    _cuda_set_sync_debug_mode _set_autograd_fallback_mode _set_backcompat_broadcast_warn _set_backcompat_keepdim_warn
    _set_cached_tensors_enabled _set_check_sparse_tensor_invariants _set_conj _set_default_mobile_cpu_allocator
    _set_dtensor_allow_implicit_replication _set_fake_constant _set_fake_device _set_fake_dispatch_keys
    _set_fake_item_memo _set_fake_sym_memo _set_fwd_grad_enabled _set_generator_metaclass
    _set_grad_layout_enforcement_enabled _set_graph_exec_group _set_graph_executor_optimize
    _set_meta_in_tls_dispatch_include _set_multithreading_enabled _set_neg _set_only_lift_cpu_tensors
    _set_override_stale_capture_stream _set_print_stack_traces_on_fatal_signal _set_qengine _set_real_tensor
    _set_sdp_use_overrideable _set_should_use_format_with_string_table _set_skip_next_torch_function
    _set_storage_access_error_msg _set_storage_data_ptr_access_error_msg _set_tensor_metadata _set_thread_name
    _set_throw_on_mutable_data_ptr _set_value_trace _set_view_replay_enabled _set_warnAlways
    _set_warn_deprecated_on_mutable_data_ptr _set_warn_on_accumulate_grad_stream_mismatch _set_worker_pids
    _set_worker_signal_handlers _setenv set_anomaly_enabled set_autocast_cache_enabled set_autocast_ipu_dtype
    set_autocast_ipu_enabled set_autocast_xla_dtype set_autocast_xla_enabled set_num_interop_threads set_vital
"""


def test_torch_has_no_setting_that_is_neither_guarded_nor_listed():
    listed = " ".join([ALSO_GUARDED, *IN_THE_MANUAL.values(), READ_AT_EACH_REPLAY, NO_NUMERICS]).split()
    known = {*listed, *(name for name, *_ in FLIPPED)}
    setters = {name for name in dir(C) if re.match(r"(_cuda)?_?set|_cuda_tunableop.*enable$", name)}
    # One setter has a precision for each kind of op.
    cudnn = torch.backends.cudnn
    kinds = (op for op in {*dir(type(cudnn)), *dir(cudnn.m)} if op.islower() and not op.startswith("_") and op != "m")
    setters |= {f"fp32_precision:{op}" for op in kinds if hasattr(getattr(cudnn, op), "fp32_precision")}
    assert {"_set_cudnn_enabled", "fp32_precision:conv", "fp32_precision:rnn"} <= setters
    assert setters - known == set()


def test_the_manual_names_the_settings_with_no_guard():
    manual = (Path(__file__).parents[2] / "docs" / "capture.md").read_text(encoding="utf-8")
    assert [words for words in IN_THE_MANUAL if words not in manual] == []


@contextlib.contextmanager
def flipped(get, put, other):
    put(other(old := get()))
    try:
        yield
    finally:
        put(old)


@pytest.mark.parametrize("setting", [each for each in FLIPPED if each[1]], ids=lambda each: each[0])
@torch.no_grad()
def test_a_graph_is_not_replayed_under_another_setting(setting):
    @graphtrack.capture(strict=True)
    def function(x):
        y = nn.functional.conv1d(nn.functional.scaled_dot_product_attention(x, x, x), x)
        return y, torch.linalg.inv_ex(x).inverse

    x = torch.eye(2)[None]
    function(x), function(x)
    with flipped(*setting[1:]):
        function(x)
        assert function.stats.replays == 1
    function(x)
    assert (function.stats.replays, function.stats.captures) == (2, 1)
