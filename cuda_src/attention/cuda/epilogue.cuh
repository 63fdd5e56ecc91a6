// How every attention kernel finds its rows, and ends them: as results, or as partial sums for a merge.
#pragma once

#include <algorithm>

#include "attention/cuda/params.cuh"
#include "device/ptx_sm80.cuh"
#include "device/number.cuh"

namespace kv::cuda {

// One warp's softmax state, in shared memory. The padding spreads a fragment's rows over the banks.
template <int kRows, int kDim>
struct alignas(16) RowSums {
  struct Row {
    float peak, total, unused[kRowHeaderFloats - 2], sums[kDim + 4];
  } rows[kRows];
};

// Several parts of one tile's softmax state, each over other keys: those of warps, or those in slots.
struct Parts {
  const float *first, *base;  // part i > 0 lies i steps from `base`
  int step_floats, row_floats, sums_offset, count;

  // Of the `count` warps whose states lie a Stride apart.
  template <class Stride, int kRows, int kDim>
  static __device__ __forceinline__ Parts of_warps(const RowSums<kRows, kDim>& sums, int count) {
    auto first = reinterpret_cast<const float*>(&sums);
    return {first, first, sizeof(Stride) / 4, sizeof(sums.rows[0]) / 4, kRowHeaderFloats, count};
  }

  // Of `first_slot`, and the slots that follow `base_slot`.
  static __device__ __forceinline__ Parts of_slots(const Partials& partials, int first_slot, int base_slot,
                                                   int count, int first_dim = 0) {
    return {partials.row(first_slot, 0), partials.row(base_slot, 0),   partials.slot_floats,
            partials.row_floats,         kRowHeaderFloats + first_dim, count};
  }
};

constexpr int kNoSlot = -1;
constexpr int kMostRunsInFlight = 16;  // that a thread loads from parts, each of four dims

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
  float peak = kNoPeak, total = 0;
  float4 sums[kRuns] = {};

  // Adds the parts in order, with the loads of kBatch in flight together. Runs past the row's end are read
  // and added too, but never stored.
  template <int kBatch>
  __device__ __forceinline__ void join(const Parts& parts) {
    const float* base = parts.base + row * parts.row_floats;
    const float* lead = parts.first + row * parts.row_floats;
#pragma unroll 1
    for (int left = parts.count; left > 0; left -= kBatch, lead = base += kBatch * parts.step_floats) {
      float2 weights[kBatch];
      float4 terms[kBatch][kRuns] = {};
      float top = peak;
#pragma unroll
      for (int part = 0; part < kBatch; ++part) {
        const float* from = part ? base + part * parts.step_floats : lead;
        weights[part] = {kNoPeak, 0};
        if (part == 0 || part < left) weights[part] = *reinterpret_cast<const float2*>(from);
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          if (part == 0 || part < left)
            terms[part][run] =
                *reinterpret_cast<const float4*>(from + parts.sums_offset + dim + run * kRunStep);
        }
      }
#pragma unroll
      for (float2 weight : weights) top = fmaxf(top, weight.x);
      float kept = fast_exp2(peak - top);
      peak = top, total *= kept;
#pragma unroll
      for (float4& sum : sums) sum = scaled(sum, kept);
#pragma unroll
      for (int part = 0; part < kBatch; ++part) {
        float weight = fast_exp2(weights[part].x - peak);
        total = fmaf(weights[part].y, weight, total);
#pragma unroll
        for (int run = 0; run < kRuns; ++run) add_scaled(sums[run], terms[part][run], weight);
      }
    }
  }

  __device__ __forceinline__ void store_partial(float* to, int first_dim) const {
    if (first_dim + dim == 0) *reinterpret_cast<float2*>(to) = {peak, total};
    to += kRowHeaderFloats + first_dim + dim;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (dim + run * kRunStep < dims) *reinterpret_cast<float4*>(to + run * kRunStep) = sums[run];
    }
  }

  __device__ __forceinline__ void store_result(const PassParams& params, RowIndex index,
                                               int first_dim) const {
    const AttentionProblem& problem = params.problem;
    float factor = problem.finish_row(index, peak, total, first_dim + dim == 0);
    char* to = problem.out.at(index) + (first_dim + dim) * problem.out.dim_bytes;
    auto each_run = [&](auto visit) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        if (dim + run * kRunStep < dims) visit(run * kRunStep, scaled(sums[run], factor));
      }
    };
    auto store_packed = [&](auto type) {
      each_run([&](int offset, float4 x) {
        *reinterpret_cast<uint2*>(to + offset * 2) = {encode_pair<type.value>(x.x, x.y),
                                                      encode_pair<type.value>(x.z, x.w)};
      });
    };
    if (params.packed_out)
      return problem.dtype == kBFloat16 ? store_packed(Format<kBFloat16>{})
                                        : store_packed(Format<kFloat16>{});
    each_run([&](int offset, float4 x) {
      int64_t stride_bytes = problem.out.dim_bytes;
      store_singly(to + offset * stride_bytes, stride_bytes, problem.dtype, x, min(4, dims - dim - offset));
    });
  }
};

// Where joined rows go: to a slot, from one of its rows on, or with kNoSlot to the results. The parts hold up
// to kDim dims, from `first_dim` on.
struct RowTarget {
  int slot = kNoSlot, slot_row = 0, first_dim = 0;
};

template <int kDim, int kLanes, int kMaxBatch>
__device__ __forceinline__ void store_rows_by(const PassParams& params, const RowTile& tile,
                                              const Parts& parts, RowTarget target, unsigned thread,
                                              unsigned num_threads) {
  int dims = min(kDim, params.problem.value_dim - target.first_dim);
#pragma unroll 1
  for (int row = thread / kLanes; row < tile.num_rows; row += num_threads / kLanes) {
    RowShare<kDim, kLanes> share{row, int(thread % kLanes * 4), dims};
    if (kMaxBatch > 2 && parts.count <= 2)
      share.template join<2>(parts);
    else
      share.template join<kMaxBatch>(parts);
    if (target.slot != kNoSlot)
      share.store_partial(params.partials.row(target.slot, target.slot_row + row), target.first_dim);
    else
      share.store_result(params, params.problem.index_of(tile, row), target.first_dim);
  }
}

// Joins a tile's parts and stores them. This ends a kernel, with nothing left to hide its latency, so a row
// gets as many of the `num_threads` threads as there are to spare.
template <int kDim, int kMaxBatch = 8>
__device__ __forceinline__ void store_rows(const PassParams& params, const RowTile& tile, const Parts& parts,
                                           RowTarget target, unsigned thread, unsigned num_threads) {
  constexpr int kMostLanes = kDim < 128 ? kDim / 4 : 32;
  if (kMaxBatch > 1 && tile.num_rows * kMostLanes <= num_threads)
    store_rows_by<kDim, kMostLanes, std::min(kMaxBatch, kMostRunsInFlight * 4 * kMostLanes / kDim)>(
        params, tile, parts, target, thread, num_threads);
  else
    store_rows_by<kDim, 8, std::min(kMaxBatch, kMostRunsInFlight * 4 * 8 / kDim)>(params, tile, parts, target,
                                                                                  thread, num_threads);
}

struct TileWork {
  RowTile tile;
  KeyRange keys;
  int slot;
};

// The work of a CTA in a grid of [tile, split, kv_head]. The last tiles come first: under a causal mask they
// take longest. Sequences of up to `decode_rows` rows are another kernel's, and give no rows here.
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
  RowTile rows = problem.rows_of(place.index, kv_head, params.faults);
  RowTile tile = problem.narrow(rows, place.first_row, rows.num_rows > decode_rows ? tile_rows : 0);
  int slot = params.splits > 1 ? kv_head * params.workers + worker : kNoSlot;
  if (slot != kNoSlot && threadIdx.x == 0 && blockIdx.y == 0) {
    params.partials.records[slot] = {tile, split == 0 ? params.splits : 0};
  }
  return {tile, problem.keys_of(tile).split(split, params.splits, tile_keys), slot};
}

}  // namespace kv::cuda
