// How the decode kernel's workers divide a batch whose lengths only the GPU knows.
//
// The sequences' keys are laid end to end, and each worker takes an equal stretch, so that any mix of lengths
// keeps all SMs busy. Lengths that are nearly equal need less: each sequence is then cut into the same number
// of splits, or each worker takes the same number of sequences, and nobody stops for a sliver.
#pragma once

#include "attention/cuda/epilogue.cuh"

namespace kv::cuda {

// A sequence with too many rows is the prefill kernel's, and has none here.
template <class Faults>
__device__ __forceinline__ RowTile decode_rows(const TensorParams& params, int index, int kv_head,
                                               const Faults& faults) {
  RowTile rows = params.problem.rows_of(index, kv_head, faults);
  if (rows.num_rows > params.config.warp_rows) rows.num_rows = 0;
  return rows;
}

__device__ __forceinline__ int granules_in(const TensorParams& params, KeyRange keys) {
  return (keys.size() + (1 << params.config.granule_shift) - 1) >> params.config.granule_shift;
}

// The granules of one sequence that a worker takes.
struct Piece {
  int skip, take;
  int quota;  // of each later worker
};

// What is left of a worker's share.
struct Share {
  int index;  // of the next sequence
  int skip;   // granules into it; in an even division, splits
  int left;   // granules; in an even division, sequences
  int quota;  // the granules of a whole share; 0 in an even division

  __device__ __forceinline__ Piece take(const DecodeConfig& config, int granules) {
    if (quota == 0) {
      int each = max(config.even_splits.quotient(granules + config.even_splits.value - 1), config.min_quota);
      --left;
      return {skip * each, each, each};
    }
    Piece piece = {skip, min(granules + config.start_cost - skip, left), quota};
    skip = 0;
    left -= piece.take;
    return piece;
  }
};

// Counts the splits of a split sequence that have been stored, so that the CTA with the last can merge them.
//
// Scratch memory starts out as anything, and a launch to clear it would cost more than the merge. So a count
// is valid only under a tag of 54 random bits, which the first split sets and the last one takes away.
class Arrivals {
 public:
  // Before the stores, which then hide this load.
  __device__ __forceinline__ void open(const Workspace& workspace, int index) {
    word_ = reinterpret_cast<unsigned long long*>(workspace.arrivals + index);
    if (threadIdx.x == 0) seen_ = __ldcg(word_);
  }

  // The whole CTA calls this after its stores. If it is the last, it can then read all splits.
  __device__ __forceinline__ bool is_last(const Workspace& workspace, int num_splits) const {
    if (threadIdx.x == 0 && (seen_ & ~kArrivalCountMask) != workspace.tag)
      atomicCAS(word_, seen_, workspace.tag);
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
      uint64_t before;
      asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(word_) : "memory");
      last = (before & kArrivalCountMask) == num_splits - 1;
      if (last) *word_ = 0;
    }
    return __syncthreads_or(last);
  }

 private:
  unsigned long long* word_ = nullptr;
  uint64_t seen_ = 0;
};

// Starts the lengths, and the table's row for a sequence that the CTA may well take, on their way to the
// cache.
__device__ __forceinline__ void prefetch_indices(const AttentionProblem& problem, int index, int kv_head) {
  constexpr int kEntriesApart = 16;
  if (threadIdx.x < problem.batch) prefetch_to_l2(problem.lens.at(kv_head, threadIdx.x));
  uint32_t sequence = index - problem.ragged, column = threadIdx.x * kEntriesApart;
  if (sequence < problem.batch && column < problem.block_size.quotient(problem.max_length))
    prefetch_to_l2(problem.table.at(kv_head, sequence, 0) + column * problem.table.strides[2]);
}

// The whole CTA calls this. Each thread adds up a run of sequences, usually of one.
__device__ __forceinline__ Share find_share(const TensorParams& params, int worker, int kv_head) {
  const DecodeConfig& config = params.config;
  uint32_t turn = worker, split = config.even_splits.take_digit(turn);
  Share even = {int(turn) * config.even_run, int(split), config.even_run, 0};
  prefetch_indices(params.problem, even.index, kv_head);
  if (params.splits) return even;

  __shared__ int2 warp_costs[kMaxDecodeWarps];  // the sum and the largest
  __shared__ int2 start;                        // the sequence and the granule
  auto cost_of = [&](int index) {
    RowTile rows = decode_rows(params, index, kv_head, SilentFaults{});
    return granules_in(params, params.problem.keys_of(rows)) + config.start_cost;
  };
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32, count = params.problem.num_sequences();
  int index = threadIdx.x * config.thread_run, end = min(index + config.thread_run, count);
  int own = 0, largest = 0;
#pragma unroll 1
  for (int next = index; next < end; ++next) {
    int cost = cost_of(next);
    own += cost;
    largest = max(largest, cost);
  }
  int2 costs = {__reduce_add_sync(kAllLanes, own), __reduce_max_sync(kAllLanes, largest)};
  if (lane == 0) warp_costs[warp] = costs;
  __syncthreads();
  costs = lane < config.warps ? warp_costs[lane] : int2{0, 0};
  int total = __reduce_add_sync(kAllLanes, costs.x);
  int quota = max(config.workers.quotient(total + config.workers.value - 1), config.min_quota);
  int64_t even_cost = int64_t(__reduce_max_sync(kAllLanes, costs.y)) * config.even_run;
  if (even_cost <= int64_t(quota + (quota >> kEvenSlackShift)) * config.even_splits.value) return even;
  if (worker * quota >= total) return {count, 0, 0, quota};

  int through = warp_prefix_sum(own, lane);
  int skip = worker * quota - __reduce_add_sync(kAllLanes, lane < warp ? costs.x : 0) - (through - own);
  if (skip >= 0 && skip < own) {
#pragma unroll 1
    for (int cost; index + 1 < end && skip >= (cost = cost_of(index)); ++index) skip -= cost;
    start = {index, skip};
  }
  __syncthreads();
  return {start.x, start.y, quota, quota};
}

}  // namespace kv::cuda
