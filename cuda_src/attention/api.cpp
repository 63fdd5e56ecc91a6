#include "attention/api.h"

#include "attention/cpu.h"
#include "attention/cuda/launch.h"
#include "core/explanation.h"
#include "indices/api.h"
#include "runtime/device.h"
#include "runtime/memory.h"

namespace kv {
namespace {

const Route kCpuRoute("cpu attention");

// Tensor cores take fp8 queries as 16-bit ones, from the start of the scratch memory.
View wide_queries(const AttentionCall& call, void* scratch) {
  const DType cache = call.cache->format.dtype;
  View wide = call.q;
  wide.data = static_cast<char*>(scratch);
  wide.dtype = is_16bit_float(cache) ? cache : call.out.dtype;
  wide.itemsize = bytes_of(wide.dtype);
  wide.make_contiguous();
  return wide;
}

size_t padded_bytes(const View& view) { return ceil_div<size_t>(view.size() * view.itemsize, 256) * 256; }

}  // namespace

AttentionSchedule prepare_attention(const AttentionCall& call, const Launch& launch) {
  if (launch.device == kHost) return {};
  const cuda::DeviceInfo& info = cuda::device_info(launch.device);
  const GpuShape gpu{info.num_sms, info.max_shared_bytes, info.capability == 90 && info.runs_sm90_code};
  if (!is_fp8(call.q.dtype)) return schedule_attention(call, gpu);
  AttentionCall widened = call;
  widened.q = wide_queries(call, nullptr);
  AttentionSchedule schedule = schedule_attention(widened, gpu);
  if (schedule.tensor_dim) schedule.scratch_bytes += padded_bytes(widened.q);
  return schedule;
}

void paged_attention(AttentionCall& call, const AttentionSchedule& schedule, void* scratch, Launch& launch) {
  if (call.q.size() == 0) return;
  if (launch.device == kHost) {
    if (!explain_route(launch, kCpuRoute)) cpu::paged_attention(call);
    return;
  }
  cuda::DeviceScope scope(launch);
  call.block_table = kernel_indices(launch, call.block_table, "block_table");
  call.seq_lens = kernel_indices(launch, call.seq_lens, "seq_lens");
  if (call.has_offsets) call.query_offsets = kernel_indices(launch, call.query_offsets, "query_offsets");
  if (call.has_ranges) call.key_ranges = kernel_indices(launch, call.key_ranges, "key_ranges");
  if (call.has_tree) call.tree_mask = cuda::on_device(launch, call.tree_mask, "tree_mask");
  explain_route(launch, kKernelRoute);
  if (is_fp8(call.q.dtype) && schedule.tensor_dim) {
    const View wide = wide_queries(call, scratch);
    cuda::widen_queries(launch, call, wide);
    call.q = wide;
    scratch = wide.data + padded_bytes(wide);
  }
  cuda::paged_attention(call, schedule, scratch, launch);
}

}  // namespace kv
