// Launches the kernels of a schedule, and merges the rows that they split.
#include "attention/cuda/launch.h"

#include <algorithm>
#include <random>

#include "attention/cuda/epilogue.cuh"
#include "runtime/residence.h"

namespace kv::cuda {
namespace {

constexpr int kMergeDims = 128;
constexpr int kMergeCtasPerSm = 8;

// The CTAs along y share the rows of one record, and those along z its dims. Splits are added in the order of
// their keys, whichever finished first.
__global__ void __launch_bounds__(kMergeWarps * 32)
    attention_merge_splits(const __grid_constant__ PassParams params) {
  grid_dependency_wait();
  SplitRecord record = params.workspace.records[blockIdx.x];
  if (record.num_splits == 0) return;
  int first_dim = blockIdx.z * kMergeDims;
  Splits splits = Splits::of_partials(params.workspace, blockIdx.x, blockIdx.x, record.num_splits, first_dim);
  store_rows<kMergeDims>(params, record.tile, splits, {kNoPartial, 0, first_dim},
                         blockIdx.y * blockDim.x + threadIdx.x, gridDim.y * blockDim.x);
}

bool has_packed_out(const AttentionProblem& problem) {
  const RowArray& out = problem.out;
  int64_t starts =
      reinterpret_cast<int64_t>(out.data) | out.sequence_bytes | out.query_bytes | out.head_bytes;
  return problem.dtype != kFloat32 && out.dim_bytes == 2 && problem.value_dim % 4 == 0 && starts % 8 == 0;
}

TokenRows token_rows(const PartView& part) {
  return {reinterpret_cast<const char*>(part.origin.bytes), part.axes[kBlock].step.bytes,
          part.axes[kToken].step.bytes, part.axes[kHead].step.bytes};
}

uint64_t arrival_tag() {
  static const uint64_t tag = [] {
    std::random_device random;
    return (uint64_t(random() | 1u << 31) << 32 | random()) & ~kArrivalCountMask;
  }();
  return tag;
}

// Sets the parameters for a pass, and moves `scratch` past its share.
void begin_pass(const AttentionPass& pass, PassParams& params, char*& scratch) {
  PartialLayout layout = partial_layout(params.problem, pass);
  params.workers = pass.workers;
  params.splits = pass.splits;
  params.workspace = {reinterpret_cast<SplitRecord*>(scratch),
                      reinterpret_cast<uint64_t*>(scratch),
                      arrival_tag(),
                      reinterpret_cast<float*>(scratch + layout.partials),
                      pass.partial_rows * layout.row_floats,
                      layout.row_floats};
  scratch += layout.end;
}

// After the prefill or the general kernel, whose tiles are too large for one CTA to merge.
void merge_splits(const Launch& launch, const AttentionPass& pass, const PassParams& params) {
  if (!pass.merges()) return;
  int records = pass.workers * params.problem.num_kv_heads;
  int room = device_info(launch.device).num_sms * kMergeCtasPerSm / (records / pass.splits);
  dim3 ctas(records, std::clamp(room, 1, ceil_div(pass.partial_rows, kMergeWarps)),
            ceil_div(params.problem.value_dim, kMergeDims));
  Grid grid{ctas, kMergeWarps * 32};
  grid.overlaps = true;
  launch_kernel(launch, kernel<attention_merge_splits>(), grid, params);
}

}  // namespace

void paged_attention(const AttentionCall& call, const AttentionSchedule& schedule, void* scratch,
                     Launch& launch) {
  CacheLayer layer =
      layer_of(call, [&](const Part& part, int64_t index) { return device_view(launch, part, index); });
  TensorParams params{};
  params.problem = describe_attention(call);
  params.faults = fault_sink(launch);
  params.packed_out = has_packed_out(params.problem);
  char* unused = static_cast<char*>(scratch);
  int dim = schedule.tensor_dim;
  explain_route(launch, kKernelRoute);
  if (dim == 0) {
    explain_reason(launch, "tensor cores need ", schedule.obstacle);
    begin_pass(schedule.tiled, params, unused);
    launch_general(launch, params, layer);
    return merge_splits(launch, schedule.tiled, params);
  }

  for (int part = 0; part < 2; ++part) {
    params.parts[part] = token_rows(layer.parts[part]);
    params.scales[part] = token_rows(layer.scales[part]);
  }
  params.format = layer.format;
  params.config = schedule.config;

  params.plain_runs = params.problem.block_size.value % 16 == 0 && params.problem.head_dim == dim &&
                      params.problem.value_dim == dim && !layer.format.has_token_scales();
  if (params.problem.head_dim != dim || params.problem.value_dim != dim)
    explain_reason(launch, "heads are padded to ", dim, " numbers");
  bool is_bf16 = params.problem.dtype == kBFloat16;
  if (schedule.decode.workers) {
    begin_pass(schedule.decode, params, unused);
    auto launch_wide = is_bf16 ? launch_decode<kBFloat16> : launch_decode<kFloat16>;
    (is_8bit(layer.format.dtype) ? launch_decode<kInt8> : launch_wide)(launch, params, dim);
  }
  if (schedule.tiled.workers) {
    begin_pass(schedule.tiled, params, unused);
    (is_bf16 ? launch_prefill<kBFloat16> : launch_prefill<kFloat16>)(launch, params, dim);
    merge_splits(launch, schedule.tiled, params);
  }
}

}  // namespace kv::cuda
