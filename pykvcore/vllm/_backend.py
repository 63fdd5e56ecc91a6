"""`PagedLayer` in the shape of a vLLM attention back end."""

from typing import Any, ClassVar

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention import backend as base
from vllm.v1.kv_cache_interface import KVCacheSpec

from pykvcore.vllm._layer import FP8_DTYPES, Batch, PagedLayer

MOST_HEAD_DIM = 1024


def _unsupported(what: str) -> ValueError:
    return ValueError(
        f"pykvcore's attention back end does not support {what}; use another --attention-backend"
    )


class MetadataBuilder(base.AttentionMetadataBuilder):
    """vLLM's tables, lengths and offsets go to the kernels as they are, so a graph can replay any batch."""

    _cudagraph_support = base.AttentionCGSupport.ALWAYS

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: base.CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Batch:
        step = common_attn_metadata
        # Without offsets a call launches the decode kernel alone. But a graph that was captured with one
        # query for each sequence is replayed for other batches too, if it serves prompts or drafts.
        is_decode = (
            step.causal is True
            and step.max_query_len == 1
            and step.num_actual_tokens == step.seq_lens.shape[0]
            and self.vllm_config.compilation_config.cudagraph_mode.mixed_mode() != CUDAGraphMode.FULL
            and self.vllm_config.speculative_config is None
        )
        offsets = None if is_decode else step.query_start_loc
        return Batch(step.num_actual_tokens, step.block_table_tensor, step.seq_lens, offsets, step.causal)


class AttentionImpl(base.AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = base.AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> None:
        if not AttentionBackend.supports_attn_type(attn_type):
            raise _unsupported(f"{attn_type} attention")
        if not AttentionBackend.supports_kv_cache_dtype(kv_cache_dtype):
            raise _unsupported(f"the cache dtype {kv_cache_dtype!r}")
        if given := [name for name, value in others.items() if value is not None]:
            raise _unsupported(", ".join(given))
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, float(scale), kv_cache_dtype
        self._layer = PagedLayer(
            head_size,
            kv_cache_dtype,
            alibi_slopes,
            softmax_scale=self.scale,
            window=sliding_window,
            softcap=logits_soft_cap or None,
            sinks=sinks,
        )

    def do_kv_cache_update(
        self,
        layer: base.AttentionLayer,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if kv_cache.numel():  # there is none while vLLM measures the model's memory
            self._layer.write(layer, kv_cache, key, value, slot_mapping)

    def forward(
        self,
        layer: base.AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Batch | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise _unsupported("a quantised output")
        if attn_metadata is not None:
            self._layer.attend(layer, kv_cache, query, attn_metadata, output)
            return output
        # A warm-up without attention, which may be the last call before a capture.
        if kv_cache.numel():
            self._layer.cache(layer, kv_cache)
        return output.zero_()


class AttentionBackend(base.AttentionBackend):
    """`write_tokens` and `paged_attention` for vLLM's decoder layers: ``--attention-backend CUSTOM``.

    It takes sliding windows, a soft cap, sinks, ALiBi, steps that are not causal and fp8 caches, in any
    layout, and under full CUDA graphs.
    """

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_DTYPES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[AttentionImpl]:
        return AttentionImpl

    @staticmethod
    def get_builder_cls() -> type[MetadataBuilder]:
        return MetadataBuilder

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return capability.major >= 8

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MOST_HEAD_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= MOST_HEAD_DIM

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True
