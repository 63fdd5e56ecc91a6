"""The entry point that every vLLM process runs, whether or not it uses pykvcore."""

import contextlib


def register() -> None:
    """Offer the attention back end as ``CUSTOM``, unless another has that name. Only its path is noted."""
    # An error here would stop a vLLM of another release that only shares an environment with pykvcore.
    with contextlib.suppress(ImportError, AttributeError, TypeError):
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        if not AttentionBackendEnum.CUSTOM.is_overridden():
            register_backend(AttentionBackendEnum.CUSTOM, "pykvcore.vllm.AttentionBackend")
