// Launches the kernels of a schedule, and merges the rows that they split.
#include "cuda/attention.h"

#include <algorithm>

#include "cuda/attention_rows.cuh"
#include "cuda/residence.h"

namespace kv::cuda {
namespace {

constexpr int kPartsInFlight = 16;
constexpr int kMergeCtasPerSm = 8;

// A CTA takes one record, a warp one of its rows at a time, and a lane four dims. Parts are added in the
// order of their keys, whichever finished first.
__global__ void __launch_bounds__(kMergeWarps * 32)
    attention_merge_splits(const __grid_constant__ PassParams params) {
  const AttentionProblem& problem = params.problem;
  const Partials& partials = params.partials;
  await_inputs();
  SplitRecord record = partials.records[blockIdx.x];
  if (record.num_parts == 0) return;
  for (int row = blockIdx.y * kMergeWarps + threadIdx.x / 32; row < record.tile.num_rows;
       row += gridDim.y * kMergeWarps) {
    for (int dim = threadIdx.x % 32 * 4; dim < problem.value_dim; dim += 128) {
      float peak = kNoPeak, total = 0;
      float4 sum = {};
      for (int first = 0; first < record.num_parts; first += kPartsInFlight) {
        float2 weights[kPartsInFlight];
        float4 sums[kPartsInFlight];
#pragma unroll
        for (int i = 0; i < kPartsInFlight; ++i) {
          int part = first + i;
          int64_t at = int64_t(part ? blockIdx.x + part : record.first_slot) * partials.slot_rows + row;
          weights[i] = {kNoPeak, 0}, sums[i] = {};
          if (part >= record.num_parts) continue;
          weights[i] = partials.weights[at];
          sums[i] = *reinterpret_cast<const float4*>(partials.sums + at * partials.row_floats + dim);
        }
        float top = peak;
#pragma unroll
        for (float2 weight : weights) top = fmaxf(top, weight.x);
        float kept = fast_exp2(peak - top);
        peak = top, total *= kept, sum = {sum.x * kept, sum.y * kept, sum.z * kept, sum.w * kept};
#pragma unroll
        for (int i = 0; i < kPartsInFlight; ++i) {
          float weight = fast_exp2(weights[i].x - peak);
          total = fmaf(weights[i].y, weight, total);
          add_scaled(sum, sums[i], weight);
        }
      }
      RowIndex index = problem.index_of(record.tile, row);
      store_result(params, problem.out.at(index), dim, sum, problem.finish_row(index, peak, total, dim == 0));
    }
  }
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

// Sets the parameters for a pass, calls launch_main(), and merges after it. Moves `scratch` past its share.
template <class LaunchMain>
void run_pass(const Launch& launch, const AttentionPass& pass, PassParams& params, char*& scratch,
              LaunchMain launch_main) {
  if (pass.workers == 0) return;
  params.workers = pass.workers;
  params.splits = pass.splits;
  params.partials = {};
  if (!pass.merges()) return launch_main();

  PartialLayout layout = partial_layout(params.problem, pass);
  params.partials = {reinterpret_cast<SplitRecord*>(scratch),
                     reinterpret_cast<float2*>(scratch + layout.weights),
                     reinterpret_cast<float*>(scratch + layout.sums), pass.slot_rows, layout.row_floats};
  scratch += layout.end;
  launch_main();
  int records = pass.workers * params.problem.num_kv_heads;
  int room = device_info(launch.device).num_sms * kMergeCtasPerSm / (records / std::max(pass.splits, 1));
  Grid grid{dim3(records, std::clamp(room, 1, ceil_div(pass.slot_rows, kMergeWarps))), kMergeWarps * 32};
  grid.overlaps = true;
  launch_kernel(launch, attention_merge_splits, grid, params);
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
  if (dim == 0)
    return run_pass(launch, schedule.tiled, params, unused, [&] { launch_general(launch, params, layer); });

  for (int part = 0; part < 2; ++part) {
    params.parts[part] = token_rows(layer.parts[part]);
    params.scales[part] = token_rows(layer.scales[part]);
  }
  params.cache_dtype = layer.dtype;
  params.scale_kind = layer.scale_kind;
  params.scale = layer.scale;
  params.config = schedule.config;

  params.plain_runs = params.problem.block_size.value % 16 == 0 && params.problem.head_dim == dim &&
                      params.problem.value_dim == dim && layer.scale_kind != kTokenScales;
  bool is_bf16 = params.problem.dtype == kBFloat16;
  run_pass(launch, schedule.decode, params, unused, [&] {
    if (is_8bit(layer.dtype)) return launch_decode<kInt8>(launch, params, dim);
    (is_bf16 ? launch_decode<kBFloat16> : launch_decode<kFloat16>)(launch, params, dim);
  });
  run_pass(launch, schedule.tiled, params, unused,
           [&] { (is_bf16 ? launch_prefill<kBFloat16> : launch_prefill<kFloat16>)(launch, params, dim); });
}

}  // namespace kv::cuda
