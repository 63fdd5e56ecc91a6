"""Runs vLLM's CUDA wheel on a CPU. It has no CPU kernels, so a plug-in of the tests stands in for them."""

import importlib.util
import os

import pytest

from conformance.harness.process import ROOT

needs_vllm = pytest.mark.skipif(
    importlib.util.find_spec("vllm") is None, reason="needs vLLM, which `.ci/run vllm` installs"
)

VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    # It reaches for no outside address.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# Room for one prompt of 200 tokens, so that the next evicts it.
ENGINE_OPTIONS = {
    "dtype": "float32",
    "block_size": 16,
    "num_gpu_blocks_override": 18,
    "max_model_len": 256,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 32 << 20,
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_libraries = []


def connector(**options):
    """A `kv_transfer_config`."""
    return {
        "kv_connector": "KVCoreConnector",
        "kv_connector_module_path": "pykvcore.vllm",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"cpu_bytes_to_use": 64 << 20} | options,
    }


def engine_variables(folder):
    """The environment of an engine's processes. The plug-in's entry point is written into `folder`."""
    distribution = folder / "vllm_on_cpu-0.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm-on-cpu\nVersion: 0\n")
    (distribution / "entry_points.txt").write_text(f"[vllm.general_plugins]\non_cpu = {__name__}:register\n")
    return VARIABLES | {
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
    }


def register():
    import torch
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(AttentionBackendEnum.CPU_ATTN, "pykvcore.vllm.AttentionBackend")
    if not hasattr(torch.ops._C, "init_cpu_memory_env"):
        library = torch.library.Library("_C", "FRAGMENT")
        library.define("init_cpu_memory_env(int[] nodes) -> ()")
        library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
        _libraries.append(library)
