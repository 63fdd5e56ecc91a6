#include "attention/api.h"

#include "attention/cpu.h"
#include "attention/cuda/launch.h"
#include "attention/cuda/slot_table.h"
#include "core/explanation.h"
#include "indices/api.h"
#include "runtime/device.h"
#include "runtime/memory.h"
#include "runtime/residence.h"

namespace kv {
namespace {

const Route kCpuRoute("cpu attention");

// Tensor cores take fp8 queries as 16-bit ones, from the start of the scratch memory.
View wide_queries(const AttentionCall& call, void* scratch) {
  // A record ends in its 16-bit numbers.
  const DType cache = call.cache->member(0, call.cache->num_members(0) - 1).format.dtype;
  View wide = call.q;
  wide.data = static_cast<char*>(scratch);
  wide.dtype = is_16bit_float(cache) ? cache : call.out.dtype;
  wide.itemsize = bytes_of(wide.dtype);
  wide.make_contiguous();
  return wide;
}

size_t padded_bytes(const View& view) { return ceil_div<size_t>(view.size() * view.itemsize, 256) * 256; }

// Tensor cores take slots as a table, from the scratch memory. The general kernel reads them as they are.
AttentionSchedule schedule_slots(const AttentionCall& call, GpuShape gpu) {
  const char* obstacle = slot_table_obstacle(call);
  if (!obstacle) {
    const SlotTable table(call, nullptr);
    AttentionSchedule schedule = schedule_attention(table.paged_call(), gpu);
    schedule.scratch_bytes += table.scratch_bytes();
    if (schedule.tensor_dim) return schedule;
    obstacle = schedule.obstacle;
  }
  return schedule_general(call, gpu, obstacle);
}

void plan_kernels(const AttentionCall& call, GpuShape gpu, AttentionPlan& plan) {
  if (call.value_dim) {
    plan.latent = plan_latent(call, gpu);
    plan.is_latent = !plan.latent.obstacle;
    plan.scratch_bytes = plan.latent.scratch_bytes;
    if (plan.is_latent) return;
  }
  plan.schedule = call.has_slots ? schedule_slots(call, gpu) : schedule_attention(call, gpu);
  plan.scratch_bytes = plan.schedule.scratch_bytes;
  // Only the latent kernels could have taken keys that are wide or joined.
  if (call.value_dim && (call.cache->width(0) > kMaxTensorDim || !call.cache->joined.empty()))
    plan.schedule.obstacle = plan.latent.obstacle;
}

void require_pinned(const Cache& cache, const char* op) {
  cache.for_each_array([&](const Part& part, int) {
    if (cache.num_slots() && !cuda::is_pinned(*part.storage)) {
      fail(ErrorKind::kValue, op,
           "with q on a GPU, cache and its scales must be on that GPU or pinned, got pageable host memory");
    }
  });
}

}  // namespace

AttentionPlan prepare_attention(const AttentionCall& call, const Launch& launch) {
  AttentionPlan plan;
  if (launch.device == kHost) return plan;
  if (call.cache->device == kHost) require_pinned(*call.cache, launch.op);
  if (call.q.size() == 0) return plan;
  const cuda::DeviceInfo& info = cuda::device_info(launch.device);
  const GpuShape gpu{info.num_sms, info.max_shared_bytes, info.capability == 90 && info.runs_sm90_code};
  if (!is_fp8(call.q.dtype)) {
    plan_kernels(call, gpu, plan);
    return plan;
  }
  AttentionCall widened = call;
  widened.q = wide_queries(call, nullptr);
  plan_kernels(widened, gpu, plan);
  if (plan.uses_tensor_cores()) plan.scratch_bytes += padded_bytes(widened.q);
  return plan;
}

void attend(AttentionCall& call, const AttentionPlan& plan, void* scratch, Launch& launch) {
  if (call.q.size() == 0) return;
  if (launch.device == kHost) {
    if (!explain_route(launch, kCpuRoute)) cpu::paged_attention(call);
    return;
  }
  cuda::DeviceScope scope(launch);
  if (call.has_slots) {
    call.slots = kernel_indices(launch, call.slots, "slots");
  } else {
    call.block_table = kernel_indices(launch, call.block_table, "block_table");
    call.seq_lens = kernel_indices(launch, call.seq_lens, "seq_lens");
  }
  if (call.has_offsets) call.query_offsets = kernel_indices(launch, call.query_offsets, "query_offsets");
  if (call.has_ranges) call.key_ranges = kernel_indices(launch, call.key_ranges, "key_ranges");
  if (call.has_tree) call.tree_mask = cuda::on_device(launch, call.tree_mask, "tree_mask");
  explain_route(launch, kKernelRoute);
  if (is_fp8(call.q.dtype) && plan.uses_tensor_cores()) {
    const View wide = wide_queries(call, scratch);
    cuda::widen_queries(launch, call, wide);
    call.q = wide;
    scratch = wide.data + padded_bytes(wide);
  }
  if (plan.is_latent) return cuda::latent_attention(call, plan.latent, scratch, launch);
  if (!call.has_slots || !plan.schedule.tensor_dim)
    return cuda::paged_attention(call, plan.schedule, scratch, launch);
  const SlotTable table(call, scratch);
  table.fill(launch);
  cuda::paged_attention(table.paged_call(), plan.schedule,
                        static_cast<char*>(scratch) + table.scratch_bytes(), launch);
}

}  // namespace kv
