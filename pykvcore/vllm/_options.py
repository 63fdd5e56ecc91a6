"""The connector's ``kv_connector_extra_config``."""

import difflib
from collections.abc import Mapping
from typing import Any

HOST_DTYPES = ("int8", "float8_e4m3fn", "nvfp4")
# vLLM reads and checks these itself.
VLLM_OPTIONS = (
    "access_mode",
    "block_size",
    "blocks_per_chunk",
    "cache_policy_module_path",
    "eviction_policy",
    "max_tracker_size",
    "offload_prompt_only",
    "self_describing_kv_events",
    "store_threshold",
    "sync_load_budget_bytes",
)
OPTIONS = ("cpu_bytes_to_use", "host_dtype", *VLLM_OPTIONS)


def check_options(options: Mapping[str, Any]) -> None:
    for name in options:
        if name not in OPTIONS:
            near = difflib.get_close_matches(name, OPTIONS, n=1)
            hint = f" (did you mean {near[0]!r}?)" if near else ""
            raise ValueError(
                f"KVCoreConnector: kv_connector_extra_config has the unsupported option {name!r}{hint}; "
                f"the options are {', '.join(OPTIONS)}"
            )
    budget = options.get("cpu_bytes_to_use")
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not 1 <= budget < 2**63:
        raise ValueError(
            f"KVCoreConnector: cpu_bytes_to_use must be the pool's size in bytes, as a number; got {budget!r}"
        )
    host_dtype = options.get("host_dtype")
    if host_dtype is not None and host_dtype not in HOST_DTYPES:
        raise ValueError(
            f"KVCoreConnector: host_dtype must be {' or '.join(map(repr, HOST_DTYPES))}, or left out; "
            f"got {host_dtype!r}"
        )
