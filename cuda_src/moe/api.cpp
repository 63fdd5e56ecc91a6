#include "moe/api.h"

#include "core/error.h"
#include "moe/cpu.h"
#include "runtime/memory.h"
#include "moe/cuda/launch.h"
#include "runtime/device.h"

namespace kv {
namespace {

// The checked entries of a host array; nothing for a GPU array, which its kernel checks.
std::vector<int32_t> host_entries(const Launch& launch, const char* name, const View& view, int64_t limit) {
  return view.device == kHost ? checked_entries(launch.op, name, view, limit) : std::vector<int32_t>{};
}

int64_t checked_rows_in_use(const DispatchJob& job, const char* op) {
  int64_t used = IndexTable<1>(job.expert_offsets).load(job.expert_offsets.shape[0] - 1);
  if (used < 0 || used > job.rows.shape[0]) {
    fail(ErrorKind::kIndex, op, "expert_offsets[-1] must be in [0, ", job.rows.shape[0], "]; got ", used);
  }
  return used;
}

}  // namespace

size_t moe_prepare_scratch_bytes(const PrepareJob& job, const Launch& launch) {
  return launch.device == kHost ? 0 : cuda::moe_prepare_scratch_bytes(job);
}

void moe_prepare(PrepareJob& job, Launch& launch) {
  std::vector<int32_t> experts = host_entries(launch, "topk_ids", job.topk_ids, job.id_limit()), local_ids;
  if (job.has_expert_map) local_ids = host_entries(launch, "expert_map", job.expert_map, job.num_experts);
  if (launch.device == kHost) {
    if (job.has_expert_map) {
      for (int32_t& expert : experts) expert = expert < 0 ? -1 : local_ids[expert];
    }
    return cpu::moe_prepare(job, experts);
  }
  cuda::DeviceScope scope(launch);
  job.topk_ids = cuda::on_device(launch, job.topk_ids, "topk_ids");
  if (job.has_expert_map) job.expert_map = cuda::on_device(launch, job.expert_map, "expert_map");
  cuda::moe_prepare(job, launch);
}

void moe_dispatch(DispatchJob& job, Launch& launch) {
  auto route_rows = host_entries(launch, "output_permutation", job.output_permutation, job.rows.shape[0]);
  auto row_tokens = host_entries(launch, "input_permutation", job.input_permutation, job.x.shape[0]);
  if (job.expert_offsets.device == kHost) row_tokens.resize(checked_rows_in_use(job, launch.op));
  if (job.rows.size() == 0) return;
  if (launch.device == kHost) return cpu::moe_dispatch(job, route_rows, row_tokens);
  cuda::DeviceScope scope(launch);
  job.output_permutation = cuda::on_device(launch, job.output_permutation, "output_permutation");
  job.input_permutation = cuda::on_device(launch, job.input_permutation, "input_permutation");
  job.expert_offsets = cuda::on_device(launch, job.expert_offsets, "expert_offsets");
  cuda::moe_dispatch(job, launch);
}

void moe_combine(CombineJob& job, Launch& launch) {
  auto route_rows = host_entries(launch, "output_permutation", job.output_permutation, job.rows.shape[0]);
  if (job.y.size() == 0) return;
  if (launch.device == kHost) return cpu::moe_combine(job, route_rows);
  cuda::DeviceScope scope(launch);
  job.output_permutation = cuda::on_device(launch, job.output_permutation, "output_permutation");
  cuda::moe_combine(job, launch);
}

}  // namespace kv
