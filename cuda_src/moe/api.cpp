#include "moe/api.h"

#include "core/explanation.h"
#include "indices/api.h"
#include "moe/cpu.h"
#include "moe/cuda/launch.h"
#include "runtime/device.h"

namespace kv {
namespace {

const Route kCpuPrepare("cpu moe prepare"), kCpuDispatch("cpu moe dispatch"), kCpuCombine("cpu moe combine"),
    kCpuScaledDispatch("cpu moe scaled dispatch");

// The checked entries of a host array; nothing for a GPU array, which its kernel checks.
std::vector<int32_t> host_entries(const Launch& launch, const char* name, const View& view, FaultKind kind,
                                  int64_t count) {
  if (view.device != kHost) return {};
  std::vector<int32_t> entries(view.size());
  check_indices(launch.op, name, view, IndexRule::ids(kind, count), entries.data());
  return entries;
}

int32_t checked_rows_in_use(const DispatchJob& job, const char* op) {
  const int64_t last = job.expert_offsets.shape[0] - 1;
  int32_t used;
  check_indices(op, "expert_offsets", job.expert_offsets, IndexRule::offsets(job.rows.shape[0]),
                {0, last, last + 1}, &used);
  return used;
}

template <class Job, class OnCpu, class OnGpu>
void run_dispatch(Job& job, Launch& launch, const Route& cpu_route, OnCpu on_cpu, OnGpu on_gpu) {
  auto route_rows =
      host_entries(launch, "output_permutation", job.output_permutation, kBadRow, job.rows.shape[0]);
  auto row_tokens =
      host_entries(launch, "input_permutation", job.input_permutation, kBadToken, job.x.shape[0]);
  if (job.expert_offsets.device == kHost) row_tokens.resize(checked_rows_in_use(job, launch.op));
  if (job.rows.size() == 0) return;
  if (launch.device == kHost) {
    if (!explain_route(launch, cpu_route)) on_cpu(job, route_rows, row_tokens);
    return;
  }
  explain_route(launch, kKernelRoute);
  cuda::DeviceScope scope(launch);
  job.output_permutation = kernel_indices(launch, job.output_permutation, "output_permutation");
  job.input_permutation = kernel_indices(launch, job.input_permutation, "input_permutation");
  job.expert_offsets = kernel_indices(launch, job.expert_offsets, "expert_offsets");
  on_gpu(job, launch);
}

}  // namespace

size_t moe_prepare_scratch_bytes(const PrepareJob& job, const Launch& launch) {
  return launch.device == kHost ? 0 : cuda::moe_prepare_scratch_bytes(job);
}

void moe_prepare(PrepareJob& job, Launch& launch) {
  std::vector<int32_t> experts = host_entries(launch, "topk_ids", job.topk_ids, kBadExpertId, job.id_limit()),
                       local_ids;
  if (job.has_expert_map)
    local_ids = host_entries(launch, "expert_map", job.expert_map, kBadExpertId, job.num_experts);
  if (launch.device == kHost) {
    if (explain_route(launch, kCpuPrepare)) return;
    if (job.has_expert_map) {
      for (int32_t& expert : experts) expert = expert < 0 ? -1 : local_ids[expert];
    }
    return cpu::moe_prepare(job, experts);
  }
  explain_route(launch, kKernelRoute);
  cuda::DeviceScope scope(launch);
  job.topk_ids = kernel_indices(launch, job.topk_ids, "topk_ids");
  if (job.has_expert_map) job.expert_map = kernel_indices(launch, job.expert_map, "expert_map");
  cuda::moe_prepare(job, launch);
}

void moe_dispatch(DispatchJob& job, Launch& launch) {
  run_dispatch(job, launch, kCpuDispatch, cpu::moe_dispatch, cuda::moe_dispatch);
}

void moe_dispatch_scaled(ScaledDispatchJob& job, Launch& launch) {
  run_dispatch(job, launch, kCpuScaledDispatch, cpu::moe_dispatch_scaled, cuda::moe_dispatch_scaled);
}

void moe_combine(CombineJob& job, Launch& launch) {
  auto route_rows =
      host_entries(launch, "output_permutation", job.output_permutation, kBadRow, job.rows.shape[0]);
  if (job.y.size() == 0) return;
  if (launch.device == kHost) {
    if (!explain_route(launch, kCpuCombine)) cpu::moe_combine(job, route_rows);
    return;
  }
  explain_route(launch, kKernelRoute);
  cuda::DeviceScope scope(launch);
  job.output_permutation = kernel_indices(launch, job.output_permutation, "output_permutation");
  cuda::moe_combine(job, launch);
}

}  // namespace kv
