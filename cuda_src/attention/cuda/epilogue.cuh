// How every attention kernel finds its rows, and ends them: as results, or as partial sums for a merge.
#pragma once

#include <algorithm>

#include "attention/cuda/masks.cuh"
#include "attention/cuda/params.cuh"
#include "device/number.cuh"
#include "device/ptx_sm80.cuh"

namespace kv::cuda {

struct FastExp2 {
  static __device__ __forceinline__ float of(float x) { return fast_exp2(x); }
};

using RowState = SoftmaxState<FastExp2>;

// With mma row_max may lag this far behind the largest score, which spares most tiles a rescaling of
// `acc`.
constexpr float kRescaleThreshold = 4;

// One warp's softmax state, in shared memory. The padding spreads a fragment's rows over the banks.
template <int kRows, int kDim>
struct alignas(16) PartialRows {
  struct Row {
    float row_max, row_sum, unused[kRowHeaderFloats - 2], acc[kDim + 4];
  } rows[kRows];
};

// Several splits of one tile's softmax state, each over other keys: those of warps, or those in partials.
struct Splits {
  const float *first, *base;  // split i > 0 lies i steps from `base`
  int step_floats, row_floats, acc_offset, count;

  // Of the `count` warps whose states lie a Stride apart.
  template <class Stride, int kRows, int kDim>
  static __device__ __forceinline__ Splits of_warps(const PartialRows<kRows, kDim>& acc, int count) {
    auto first = reinterpret_cast<const float*>(&acc);
    return {first, first, sizeof(Stride) / 4, sizeof(acc.rows[0]) / 4, kRowHeaderFloats, count};
  }

  // Of `first_partial`, and the partials that follow `base_partial`.
  static __device__ __forceinline__ Splits of_partials(const Workspace& workspace, int first_partial,
                                                       int base_partial, int count, int first_dim = 0) {
    return {workspace.row(first_partial, 0), workspace.row(base_partial, 0),
            workspace.partial_floats,        workspace.row_floats,
            kRowHeaderFloats + first_dim,    count};
  }
};

constexpr int kNoPartial = -1;
constexpr int kMostRunsInFlight = 16;  // that a thread loads from splits, each of four dims

__device__ __forceinline__ float4 scaled(float4 x, float factor) {
  return {x.x * factor, x.y * factor, x.z * factor, x.w * factor};
}

__device__ __forceinline__ void add_scaled(float4& sum, float4 x, float weight) {
  sum = {fmaf(x.x, weight, sum.x), fmaf(x.y, weight, sum.y), fmaf(x.z, weight, sum.z),
         fmaf(x.w, weight, sum.w)};
}

// Out of line, so that the usual case stays small.
static __device__ __noinline__ void store_singly(char* at, int64_t stride_bytes, DType type, float4 x,
                                                 int count) {
#pragma unroll 1
  for (int i = 0; i < count; ++i, at += stride_bytes) {
    if (type == kFloat32 && reinterpret_cast<uintptr_t>(at) % 4 == 0)
      *reinterpret_cast<float*>(at) = x.x;
    else if (type == kFloat32)
      store_number(at, kFloat32, x.x);
    else if (type == kFloat16)
      store_number(at, kFloat16, x.x);
    else
      store_number(at, kBFloat16, x.x);
    x = {x.y, x.z, x.w, 0};
  }
}

// A thread's share of one row: runs of four dims, kLanes runs apart.
template <int kDim, int kLanes>
struct RowShare {
  static constexpr int kRuns = kDim / (4 * kLanes), kRunStep = 4 * kLanes;

  int row, dim, dims;  // its first dim, and the row's end
  RowState state;
  float4 acc[kRuns] = {};

  // Adds the splits in order, with the loads of kBatch in flight together. Runs past the row's end are read
  // and added too, but never stored.
  template <int kBatch>
  __device__ __forceinline__ void join(const Splits& splits) {
    const float* base = splits.base + row * splits.row_floats;
    const float* lead = splits.first + row * splits.row_floats;
#pragma unroll 1
    for (int left = splits.count; left > 0; left -= kBatch, lead = base += kBatch * splits.step_floats) {
      float2 states[kBatch];
      float4 terms[kBatch][kRuns] = {};
      float new_max = state.row_max;
#pragma unroll
      for (int split = 0; split < kBatch; ++split) {
        const float* from = split ? base + split * splits.step_floats : lead;
        states[split] = {kEmptyRowMax, 0};
        if (split == 0 || split < left) states[split] = *reinterpret_cast<const float2*>(from);
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          if (split == 0 || split < left)
            terms[split][run] =
                *reinterpret_cast<const float4*>(from + splits.acc_offset + dim + run * kRunStep);
        }
      }
#pragma unroll
      for (float2 weight : states) new_max = fmaxf(new_max, weight.x);
      float rescale = state.raise_max(new_max);
#pragma unroll
      for (float4& sum : acc) sum = scaled(sum, rescale);
#pragma unroll
      for (int split = 0; split < kBatch; ++split) {
        float weight = state.add(RowState{states[split].x, states[split].y});
#pragma unroll
        for (int run = 0; run < kRuns; ++run) add_scaled(acc[run], terms[split][run], weight);
      }
    }
  }

  __device__ __forceinline__ void store_partial(float* to, int first_dim) const {
    if (first_dim + dim == 0) *reinterpret_cast<float2*>(to) = {state.row_max, state.row_sum};
    to += kRowHeaderFloats + first_dim + dim;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (dim + run * kRunStep < dims) *reinterpret_cast<float4*>(to + run * kRunStep) = acc[run];
    }
  }

  template <bool kIsKnownPacked = false>
  __device__ __forceinline__ void store_result(const PassParams& params, RowIndex index,
                                               int first_dim) const {
    const AttentionProblem& problem = params.problem;
    float factor =
        problem.finish_row(index, {state.row_max, state.row_sum}, first_dim + dim == 0 && dims > 0);
    char* to = problem.out.at(index) + (first_dim + dim) * problem.out.dim_bytes;
    auto each_run = [&](auto visit) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (dim + run * kRunStep < dims) visit(run * kRunStep, scaled(acc[run], factor));
      }
    };
    auto store_packed = [&](auto type) {
      each_run([&](int offset, float4 x) {
        *reinterpret_cast<uint2*>(to + offset * 2) = {encode_pair<type.value>(x.x, x.y),
                                                      encode_pair<type.value>(x.z, x.w)};
      });
    };
    if (kIsKnownPacked || params.packed_out)
      return problem.dtype == kBFloat16 ? store_packed(TypeTag<kBFloat16>{})
                                        : store_packed(TypeTag<kFloat16>{});
    each_run([&](int offset, float4 x) {
      int64_t stride_bytes = problem.out.dim_bytes;
      store_singly(to + offset * stride_bytes, stride_bytes, problem.dtype, x, min(4, dims - dim - offset));
    });
  }
};

// Where joined rows go: to a partial, from one of its rows on, or with kNoPartial to the results. The splits
// hold up to kDim dims, from `first_dim` on.
struct RowTarget {
  int partial = kNoPartial, partial_row = 0, first_dim = 0;
};

template <int kDim, int kLanes, int kMaxBatch>
__device__ __forceinline__ void store_rows_by(const PassParams& params, const RowTile& tile,
                                              const Splits& splits, RowTarget target, unsigned thread,
                                              unsigned num_threads) {
  int dims = min(kDim, params.problem.value_dim - target.first_dim);
#pragma unroll 1
  for (int row = thread / kLanes; row < tile.num_rows; row += num_threads / kLanes) {
    RowShare<kDim, kLanes> share{row, int(thread % kLanes * 4), dims};
    if (kMaxBatch > 2 && splits.count <= 2)
      share.template join<2>(splits);
    else
      share.template join<kMaxBatch>(splits);
    if (target.partial != kNoPartial)
      share.store_partial(params.workspace.row(target.partial, target.partial_row + row), target.first_dim);
    else
      share.store_result(params, params.problem.index_of(tile, row), target.first_dim);
  }
}

// Joins a tile's splits and stores them. This ends a kernel, with nothing left to hide its latency, so a row
// gets as many of the `num_threads` threads as there are to spare.
template <int kDim, int kMaxBatch = 8>
__device__ __forceinline__ void store_rows(const PassParams& params, const RowTile& tile,
                                           const Splits& splits, RowTarget target, unsigned thread,
                                           unsigned num_threads) {
  constexpr int kMostLanes = kDim < 128 ? kDim / 4 : 32;
  if (kMaxBatch > 1 && tile.num_rows * kMostLanes <= num_threads)
    store_rows_by<kDim, kMostLanes, std::min(kMaxBatch, kMostRunsInFlight * 4 * kMostLanes / kDim)>(
        params, tile, splits, target, thread, num_threads);
  else
    store_rows_by<kDim, 8, std::min(kMaxBatch, kMostRunsInFlight * 4 * 8 / kDim)>(
        params, tile, splits, target, thread, num_threads);
}

// The search for a tile can step over a bad offset, so some threads also read each sequence for its faults
// alone.
__device__ __forceinline__ void report_bad_offsets(const PassParams& params, int thread, int num_threads) {
  const AttentionProblem& problem = params.problem;
#pragma unroll 1
  for (int index = thread; problem.ragged && index < problem.num_sequences(); index += num_threads)
    problem.rows_of(index, 0, params.faults);
}

struct TileWork {
  RowTile tile;
  KeyRange keys;
  int partial;
};

// The work of a CTA in a grid of [tile, split, kv_head]. The last tiles come first: under a causal mask they
// take longest. Sequences of up to `decode_rows` rows are another kernel's, and give no rows here.
template <bool kTakesSlots = false>
__device__ __forceinline__ TileWork find_tile(const PassParams& params, int tile_rows, int tile_keys,
                                              int decode_rows) {
  const AttentionProblem& problem = params.problem;
  int kv_head = blockIdx.x % problem.num_kv_heads;
  int worker = params.workers - 1 - blockIdx.x / problem.num_kv_heads;
  int number = worker / params.splits, split = worker % params.splits;
  // The search can step over a bad offset, so each sequence is also read once for its faults alone.
  if (problem.ragged && number < problem.num_sequences() && threadIdx.x == 0) {
    problem.rows_of(number, kv_head, params.faults);
  }
  AttentionProblem::TilePlace place = problem.place_of(number, tile_rows);
  RowTile rows = kTakesSlots && problem.has_slots ? problem.picked_rows(place.index, kv_head)
                                                  : problem.rows_of(place.index, kv_head, params.faults);
  RowTile tile = problem.narrow(rows, place.first_row, rows.num_rows > decode_rows ? tile_rows : 0);
  int partial = params.splits > 1 ? kv_head * params.workers + worker : kNoPartial;
  if (partial != kNoPartial && threadIdx.x == 0 && blockIdx.y == 0) {
    params.workspace.records[partial] = {tile, split == 0 ? params.splits : 0};
  }
  KeyRange keys = problem.keys_of(tile);
  if (rarely(problem.has_ranges) && tile.num_rows) keys = warp_hull(problem, tile);
  return {tile, keys.split(split, params.splits, tile_keys), partial};
}

}  // namespace kv::cuda
