// How every attention kernel finds its rows, and ends them: as results, or as partial sums for a merge.
#pragma once

#include "cuda/attention_params.cuh"
#include "cuda/attention_ptx.cuh"
#include "cuda/number.cuh"

namespace kv::cuda {

// One warp's softmax state, in shared memory. The padding spreads a fragment's rows over the banks.
template <int kRows, int kDim>
struct alignas(16) RowSums {
  float sums[kRows][kDim + 8];
  float peak[kRows], total[kRows];
};

constexpr int kNoSlot = -1;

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

// Stores dims `dim` to `dim + 3` of a row of the result, as far as they exist.
__device__ __forceinline__ void store_result(const PassParams& params, char* row, int dim, float4 x,
                                             float factor) {
  const AttentionProblem& problem = params.problem;
  x = {x.x * factor, x.y * factor, x.z * factor, x.w * factor};
  if (!params.packed_out) {
    int64_t stride_bytes = problem.out.dim_bytes;
    store_singly(row + dim * stride_bytes, stride_bytes, problem.dtype, x, min(4, problem.value_dim - dim));
  } else if (problem.dtype == kBFloat16) {
    *reinterpret_cast<uint2*>(row + dim * 2) = {encode_pair<kBFloat16>(x.x, x.y),
                                                encode_pair<kBFloat16>(x.z, x.w)};
  } else {
    *reinterpret_cast<uint2*>(row + dim * 2) = {encode_pair<kFloat16>(x.x, x.y),
                                                encode_pair<kFloat16>(x.z, x.w)};
  }
}

// Joins, in order, the sums that `num_parts` warps have for one tile, and stores them in `slot` or as
// results. Eight of the `num_threads` threads share a row, each taking every eighth run of four dims.
template <int kDim, class Part>
__device__ __forceinline__ void store_rows(const PassParams& params, const RowTile& tile, int slot,
                                           int slot_row, Part part_at, int num_parts, int thread,
                                           int num_threads, int first_dim = 0) {
  const AttentionProblem& problem = params.problem;
  const Partials& partials = params.partials;
  int own_dim = thread % 8 * 4;
#pragma unroll 1
  for (int row = thread / 8; row < tile.num_rows; row += num_threads / 8) {
    float peak = kNoPeak, total = 0;
    float4 sums[kDim / 32] = {};
#pragma unroll 2
    for (int part = 0; part < num_parts; ++part) peak = fmaxf(peak, part_at(part).peak[row]);
#pragma unroll 2
    for (int part = 0; part < num_parts; ++part) {
      const auto& from = part_at(part);
      float weight = fast_exp2(from.peak[row] - peak);
      total = fmaf(from.total[row], weight, total);
#pragma unroll
      for (int i = 0; i < kDim / 32; ++i) {
        add_scaled(sums[i], *reinterpret_cast<const float4*>(&from.sums[row][own_dim + 32 * i]), weight);
      }
    }
    int dim = first_dim + own_dim;
    if (slot != kNoSlot) {
      int64_t at = int64_t(slot) * partials.slot_rows + slot_row + row;
      if (dim == 0) partials.weights[at] = {peak, total};
      float4* to = reinterpret_cast<float4*>(partials.sums + at * partials.row_floats + dim);
#pragma unroll
      for (int i = 0; i < kDim / 32; ++i) {
        if (dim + 32 * i < problem.value_dim) to[8 * i] = sums[i];
      }
    } else {
      RowIndex index = problem.index_of(tile, row);
      float factor = problem.finish_row(index, peak, total, dim == 0);
      char* to = problem.out.at(index);
#pragma unroll
      for (int i = 0; i < kDim / 32; ++i) {
        if (dim + 32 * i < problem.value_dim) store_result(params, to, dim + 32 * i, sums[i], factor);
      }
    }
  }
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
    params.partials.records[slot] = {tile, split == 0 ? params.splits : 0, slot};
  }
  return {tile, problem.keys_of(tile).split(split, params.splits, tile_keys), slot};
}

}  // namespace kv::cuda
