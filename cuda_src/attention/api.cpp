#include "attention/api.h"

#include "attention/cpu.h"
#include "attention/cuda/launch.h"
#include "core/explanation.h"
#include "indices/api.h"
#include "runtime/device.h"

namespace kv {
namespace {

const Route kCpuRoute("cpu attention");

}  // namespace

AttentionSchedule prepare_attention(const AttentionCall& call, const Launch& launch) {
  if (launch.device == kHost) return {};
  const cuda::DeviceInfo& info = cuda::device_info(launch.device);
  return schedule_attention(
      call, {info.num_sms, info.max_shared_bytes, info.capability == 90 && info.runs_sm90_code});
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
  cuda::paged_attention(call, schedule, scratch, launch);
}

}  // namespace kv
