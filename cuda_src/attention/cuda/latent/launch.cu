// Launches a latent kernel, and merges the entries that it splits.
#include <algorithm>

#include "attention/cuda/epilogue.cuh"
#include "attention/cuda/latent/dispatch.h"
#include "attention/cuda/latent/params.cuh"
#include "runtime/faults.h"
#include "runtime/residence.h"

namespace kv::cuda {
namespace latent {
namespace {

constexpr int kMergeThreads = 512;
constexpr int kMergeBatch = 8;  // the splits whose loads a thread has in flight
constexpr int kMaxSplitLanesShift = 4;

// There is a CTA for each 16 rows of each partial. Those of an entry share its rows and dims, so each reads as
// much, however many splits there are. Splits are added in an order that only their count decides.
__global__ void __launch_bounds__(kMergeThreads, 2) latent_merge_splits(const __grid_constant__ Params params) {
  params.mark(9);
  grid_dependency_wait();
  params.mark(10);
  launch_dependents();
  const MergeRecord record = params.records[blockIdx.x];
  if (record.num_splits == 0) return;

  params.mark(11);
  // A warp takes a stretch of one row, whose lanes also divide the splits if those are many.
  const int count = record.num_splits;
  const int split_shift = min(32 - __clz((count - 1) / kMergeBatch), kMaxSplitLanesShift), dim_shift = 5 - split_shift;
  const int lane = threadIdx.x % 32, first = lane >> dim_shift, row_shift = 2 + split_shift;
  const int first_row = blockIdx.y * kFewRows, stretches = min(record.rows.num_rows - first_row, kFewRows) << row_shift;
  const Workspace& workspace = params.workspace;
  Splits splits = Splits::of_partials(workspace, first ? record.base_partial + first : record.first_partial,
                                      record.base_partial + first, ((count - first - 1) >> split_shift) + 1);
  splits.step_floats <<= split_shift;
#pragma unroll 1
  for (int stretch = threadIdx.x / 32 * count + record.split; stretch < stretches; stretch += kMergeThreads / 32 * count) {
    const int run = (stretch << dim_shift) + lane % (1 << dim_shift), row = first_row + run / (kLatentValueDim / 4);
    RowShare<4, 1> share{row, run % (kLatentValueDim / 4) * 4, params.problem.value_dim};
    share.join<kMergeBatch>(splits);

    // Join the lanes.
    float new_max = share.state.row_max;
    for (int distance = 1 << dim_shift; distance < 32; distance *= 2)
      new_max = fmaxf(new_max, __shfl_xor_sync(kAllLanes, new_max, distance));
    float4& acc = share.acc[0];
    acc = scaled(acc, share.state.raise_max(new_max));
    for (int distance = 1 << dim_shift; distance < 32; distance *= 2) {
      auto add = [&](float& sum) { sum += __shfl_xor_sync(kAllLanes, sum, distance); };
      add(acc.x);
      add(acc.y);
      add(acc.z);
      add(acc.w);
      add(share.state.row_sum);
    }
    if (first == 0) share.store_result(params, params.problem.index_of(record.rows, row), 0);
  }
  params.mark(12);
}

KeyRows key_rows(const PartView& part) {
  return {reinterpret_cast<const char*>(part.origin.bytes), int(part.axes[kBlock].step.bytes),
          int(part.axes[kToken].step.bytes), part.axes[kHead].step.bytes};
}

void describe_cache(const AttentionCall& call, LatentFormat format, Launch& launch, Params& params) {
  const Cache &cache = *call.cache, &body = cache.member(0, 0);
  const LatentLayout layout = layout_of(format);
  const int body_dim = std::min(params.problem.head_dim, layout.body_dim);
  params.body_chunks = body_dim * bytes_of(layout.body_dtype) / 16;
  params.tail_chunks = (params.problem.head_dim - body_dim) * bytes_of(layout.tail_dtype) / 16;
  params.rows[kBody] = params.rows[kTail] = key_rows(device_view(launch, body.parts[0], call.layer));
  if (cache.num_members(0) > 1)
    params.rows[kTail] = key_rows(device_view(launch, cache.member(0, 1).parts[0], call.layer));
  else
    params.rows[kTail].data += params.body_chunks * 16;
  if (body.format.has_scale_arrays()) params.rows[kScales] = key_rows(device_view(launch, body.scales[0], call.layer));
  params.has_head_scales = body.format.has_head_scales();
  params.uniform_scale = body.format.scale;
  params.is_pinned = cache.device == kHost;
  params.entry_keys = call.has_slots ? FastDivmod::of(1) : params.problem.block_size;
  params.id_limit = call.has_slots ? params.problem.num_slots() : params.problem.num_blocks;
  params.id_fault = call.has_slots ? kBadSlot : kBadBlockId;
}

template <LatentFormat kFormat>
void launch_format(const Launch& launch, const LatentPlan& plan, const Params& params) {
  if constexpr (kFormat != kE5M2Latents) {
    if (plan.work.tile_rows == kManyRows) return launch_many_rows<kFormat>(launch, params);
  }
  launch_few_rows<kFormat>(launch, params, plan.teams);
}

}  // namespace
}  // namespace latent

void latent_attention(const AttentionCall& call, const LatentPlan& plan, void* scratch, Launch& launch) {
  using namespace latent;
  Params params{};
  params.problem = describe_attention(call);
  params.faults = fault_sink(launch);
  params.packed_out = has_packed_out(params.problem);
  params.work = plan.work;
  params.evicts_first = plan.evicts_first;
  params.variant = plan.variant;
  params.mode = getenv("KV_MODE") ? atoi(getenv("KV_MODE")) : 0;
  params.skip = getenv("KV_SKIP") ? atoi(getenv("KV_SKIP")) : 0;
  params.trace = getenv("KV_TRACE") ? (uint64_t*)atoll(getenv("KV_TRACE")) : nullptr;
  describe_cache(call, plan.format, launch, params);
  if (plan.partials) {
    params.records = static_cast<MergeRecord*>(scratch);
    params.workspace.partials = reinterpret_cast<float*>(static_cast<char*>(scratch) + plan.record_bytes);
    params.workspace.row_floats = kPartialRowFloats;
    params.workspace.partial_floats = plan.partial_rows * kPartialRowFloats;
  }

  if (plan.many_rows_obstacle) explain_reason(launch, "the kernel for many rows needs ", plan.many_rows_obstacle);
  constexpr void (*launchers[])(const Launch&, const LatentPlan&, const Params&) = {
      launch_format<kFloat16Latents>, launch_format<kBFloat16Latents>, launch_format<kE4M3Latents>,
      launch_format<kE5M2Latents>,    launch_format<kV32Records>,      launch_format<kV4Records>};
  launchers[plan.format](launch, plan, params);
  if (!plan.partials || getenv("KV_NOMERGE")) return;
  Grid grid{dim3(plan.partials, ceil_div(plan.partial_rows, kFewRows)), kMergeThreads};
  grid.overlaps = true;
  launch_kernel(launch, kernel<latent_merge_splits>(), grid, params);
}

}  // namespace kv::cuda
