"""vLLM's offloading connector over `HostPool`. vLLM keeps the index, the eviction and the metrics."""

import dataclasses
import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVCacheAccess,
    KVConnectorBase_V1,
    KVConnectorRole,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingConnectorMetadata,
    OffloadingWorkerMetadata,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import (
    build_offloading_config,
    get_offloading_group_ids,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler import OffloadingConnectorScheduler
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.worker import OffloadingConnectorWorker
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheSpec, MLAAttentionSpec
from vllm.v1.kv_offload.base import (
    BlockIDsLoadStoreSpec,
    CanonicalKVCacheRef,
    CanonicalKVCaches,
    CanonicalKVCacheTensor,
    DevicePointers,
    OffloadingWorker,
    TransferResult,
)
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups
from vllm.v1.request import RequestStatus

from pykvcore.vllm._options import check_options
from pykvcore.vllm._pool import ALIGNMENT_BYTES, Blocks, HostPool, Layer, Page, logger


class _PoolSpec(CPUOffloadingSpec):
    """The pool's size and format, on which the scheduler and all ranks agree without talking."""

    def __init__(self, vllm_config: VllmConfig, cache_config: KVCacheConfig) -> None:
        config = build_offloading_config(vllm_config, cache_config)
        check_options(config.extra_config)
        self.host_dtype = config.extra_config.get("host_dtype")
        self.groups = [cache_config.kv_cache_groups[i] for i in get_offloading_group_ids(cache_config)]
        self._model = vllm_config.model_config.hf_text_config
        self.stage_row_bytes = self._stage_row_bytes(cache_config)
        # vLLM divides the budget by this, and by the number of ranks.
        mean_bytes = -(-sum(self.stage_row_bytes) // len(self.stage_row_bytes))
        super().__init__(dataclasses.replace(config, worker_kv_bytes_per_block=mean_bytes))
        if self.num_chunks == 0:
            raise ValueError(
                f"KVCoreConnector: cpu_bytes_to_use must hold one chunk of {self.kv_bytes_per_chunk} bytes; "
                f"got {config.extra_config['cpu_bytes_to_use']}"
            )

    def _stage_row_bytes(self, cache_config: KVCacheConfig) -> list[int]:
        """For each pipeline stage, the bytes that one of its ranks keeps for a block of any group."""
        if len(cache_config.pipeline_stages) <= 1:
            layers = [group.kv_cache_specs.values() for group in self.groups]
            return [max(sum(self.page(spec).host_bytes for spec in specs) for specs in layers)]
        # A process sees only one stage's layers. Of the others it knows the total size, and the kinds of
        # layer in the model, so it allows for the kind that shrinks least.
        ratio = max(Fraction(self.page(spec).host_bytes, spec.page_size_bytes) for spec in self.layer_kinds())
        return [
            math.ceil(stage.bytes_per_block * ratio / ALIGNMENT_BYTES) * ALIGNMENT_BYTES
            for stage in cache_config.pipeline_stages
        ]

    def layer_kinds(self) -> list[KVCacheSpec]:
        return [spec for group in self.groups for spec in group.distinct_specs]

    def page(self, spec: KVCacheSpec) -> Page:
        widths = self._vector_widths(spec) if self.host_dtype else ()
        return Page.of(
            spec.num_heads * spec.num_states, spec.state_content_size_bytes, widths, self.host_dtype
        )

    def _vector_widths(self, spec: KVCacheSpec) -> tuple[int, ...]:
        """The vectors in a cell that may be quantised; none unless it is known what the numbers are.

        Some models describe recurrent state or an indexer's keys as attention without values.
        """
        if not isinstance(spec, AttentionSpec) or spec.state_content_bytes is not None:
            return ()
        if spec.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            return ()
        if type(spec) is AttentionSpec and spec.head_size_v:
            return spec.head_size, spec.head_size_v
        # A latent is normalised and its rotary part is not, so each gets a scale of its own.
        parts = [getattr(self._model, name, None) for name in ("kv_lora_rank", "qk_rope_head_dim")]
        widths = tuple(width for width in parts if width)
        return widths if type(spec) is MLAAttentionSpec and sum(widths) == spec.head_size else ()

    def _uses_shared_region(self) -> bool:
        """Each rank has a pool of its own, also where the ranks' caches are copies of each other."""
        return False


class _IdleStep(OffloadingConnectorMetadata):
    """A step of an engine in which no request is running."""


class _PoolWorker(OffloadingWorker):
    """Takes vLLM's jobs. Their pointers are block ids: see `_ConnectorWorker.register_kv_caches`."""

    def __init__(self, pool: HostPool, blocks_per_chunk: int) -> None:
        self.pool, self._blocks_per_chunk = pool, blocks_per_chunk
        self.hands_over_loads = False

    def _blocks(self, device: DevicePointers, chunks: BlockIDsLoadStoreSpec) -> Iterator[Blocks]:
        size = self._blocks_per_chunk
        rows = (chunks.block_ids.astype(np.int64)[:, None] * size + np.arange(size)).ravel()
        for group in iter_pointer_groups(device, size):
            ids = device.ptrs[group.dev_ptr_offset :][: group.group_size].astype(np.int64)
            # A group's first block may lie inside its first chunk, and its last inside its last.
            yield Blocks(group.group_idx, ids, rows[group.skip :][: group.group_size])
            rows = rows[group.n_chunks * size :]

    def submit_store(self, job_id: int, device_ptrs: DevicePointers, dst_spec: BlockIDsLoadStoreSpec) -> bool:
        self.pool.store(job_id, self._blocks(device_ptrs, dst_spec))
        return True

    def submit_load(
        self,
        job_id: int,
        src_spec: BlockIDsLoadStoreSpec,
        device_ptrs: DevicePointers,
        expedited: bool = False,
    ) -> bool:
        self.pool.load(job_id, self._blocks(device_ptrs, src_spec), urgent=expedited)
        return True

    def get_finished(self) -> list[TransferResult]:
        outcomes = self.pool.finished()
        if self.hands_over_loads and not outcomes:
            outcomes = self.pool.hand_over_load()
        return [TransferResult(*outcome) for outcome in outcomes]

    def wait(self, job_ids: set[int]) -> None:
        self.pool.wait(job_ids)

    def shutdown(self) -> None:
        self.pool.close()


class _ConnectorWorker(OffloadingConnectorWorker):
    spec: _PoolSpec
    worker: _PoolWorker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        spec, num_blocks = self.spec, self.kv_cache_config.num_blocks
        parallel = spec.config.parallel
        stage = parallel.rank % parallel.world_size * len(spec.stage_row_bytes) // parallel.world_size
        pool = HostPool(
            [
                [Layer(kv_caches[name], spec.page(layer)) for name, layer in group.kv_cache_specs.items()]
                for group in spec.groups
            ],
            num_blocks=num_blocks,
            num_rows=spec.num_chunks * spec.blocks_per_chunk,
            row_bytes=spec.stage_row_bytes[stage],
            host_dtype=spec.host_dtype,
        )
        self.worker = _PoolWorker(pool, spec.blocks_per_chunk)
        # vLLM turns each job's block ids into addresses within these tensors. In one at address 0 with a byte
        # for each block, an address is still the id.
        ids = torch.empty((num_blocks, 1), dtype=torch.int8, device="meta")
        self._kv_caches = CanonicalKVCaches(
            [CanonicalKVCacheTensor(ids, 1)], [[CanonicalKVCacheRef(0, 1)] for _ in spec.groups]
        )

    def build_connector_worker_meta(self) -> OffloadingWorkerMetadata | None:
        """Adds the figures of a load that was handed over."""
        report = super().build_connector_worker_meta()
        for job_id, success, nbytes, seconds in self.worker.pool.settled():
            if not success:
                raise RuntimeError(f"KVCoreConnector: job {job_id} failed after its request had gone on")
            report = report or OffloadingWorkerMetadata()
            report.transfer_stats.load.record(nbytes, seconds)
        return report


class KVCoreConnector(OffloadingConnector):
    """vLLM's offloading to the host, with a pool that can hold attention caches in 8 or 4 bits.

    Name it in ``kv_transfer_config``, with ``kv_connector_module_path="pykvcore.vllm"``. Its
    ``kv_connector_extra_config`` takes ``cpu_bytes_to_use``, the pool's size over all ranks, and
    ``host_dtype``: ``"int8"``, ``"float8_e4m3fn"`` or ``"nvfp4"``. Without that, bytes move unchanged.
    """

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        # OffloadingConnector's own constructor would build a spec that doesn't know what the layers hold.
        KVConnectorBase_V1.__init__(self, vllm_config, role, kv_cache_config)
        spec = _PoolSpec(vllm_config, kv_cache_config)
        self.connector_scheduler = self.connector_worker = None
        if role == KVConnectorRole.SCHEDULER:
            self.connector_scheduler = OffloadingConnectorScheduler(spec, vllm_config, kv_cache_config)
            _log_capacity(spec)
        else:
            self.connector_worker = _ConnectorWorker(spec, vllm_config, kv_cache_config)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> OffloadingConnectorMetadata:
        step = super().build_connector_meta(scheduler_output)
        if scheduler_output.total_num_scheduled_tokens or any(
            each.req.status == RequestStatus.RUNNING for each in self.scheduler._req_status.values()
        ):
            return step
        return _IdleStep(**vars(step))

    def bind_connector_metadata(self, connector_metadata: OffloadingConnectorMetadata) -> None:
        """A load that is handed over holds up the engine's stream, so no request may be running.

        Nor may there be another connector, whose copies need not follow that stream.
        """
        super().bind_connector_metadata(connector_metadata)
        assert self.connector_worker is not None
        self.connector_worker.worker.hands_over_loads = (
            isinstance(connector_metadata, _IdleStep) and kv_transfer_state._KV_CONNECTOR_AGENT is self
        )

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        """vLLM asks this while it reads its arguments, so a wrong option stops it before it loads a model."""
        check_options(kv_transfer_config.kv_connector_extra_config)
        return KVCacheAccess.IN_PROCESS


def _log_capacity(spec: _PoolSpec) -> None:
    quantised = [bool(spec.page(kind).widths) for kind in spec.layer_kinds()]
    kept_as = "unchanged bytes"
    if any(quantised):
        kept_as = spec.host_dtype if all(quantised) else f"{spec.host_dtype} and unchanged bytes"
    logger.info(
        "KVCoreConnector: the host pool holds %s tokens in %.2f GiB, as %s",
        f"{spec.cpu_info.cpu_kv_cache_size_tokens:,}",
        spec.cpu_info.cpu_kv_cache_size_bytes / 2**30,
        kept_as,
    )
    if spec.host_dtype and not any(quantised):
        logger.warning(
            "KVCoreConnector: host_dtype=%r has no effect: no layer has plain 16- or 32-bit keys and values",
            spec.host_dtype,
        )
