"""What plugs into vLLM: `KVCoreConnector`, a host pool for prefixes, and `AttentionBackend`.

vLLM imports this package in each of its processes, for the plug-in. So each class loads on first use.
"""

import importlib as _importlib
from typing import Any as _Any

__all__ = ["AttentionBackend", "KVCoreConnector"]

_MODULES = {"AttentionBackend": "_backend", "KVCoreConnector": "_connector"}
# Both classes extend parts of vLLM that change between its releases, at times in meaning alone.
_SERIES = "0.35"


def __getattr__(name: str) -> _Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'pykvcore.vllm' has no attribute {name!r}")
    needs = f"pykvcore.vllm.{name} needs vLLM {_SERIES}, which the extra pykvcore[vllm] installs"
    try:
        version = _importlib.import_module("vllm").__version__
        if version.startswith(f"{_SERIES}."):
            return getattr(_importlib.import_module(f"pykvcore.vllm.{_MODULES[name]}"), name)
    except ImportError as error:
        raise ImportError(f"{needs}; {error}") from error
    raise ImportError(f"{needs}; got vLLM {version}")
