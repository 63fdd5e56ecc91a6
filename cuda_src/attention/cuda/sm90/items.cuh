// The persistent kernel's items: what each number stands for, and what it costs.
//
// An item is one tile of rows of one KV head, with its keys. Items are numbered by head, then by tile, so
// that neighbours read the same keys. Some numbers have no rows.
#pragma once

#include "attention/cuda/sm90/masks.cuh"

namespace kv::cuda::sm90 {

// An item's cost, and how many warpgroups have rows in it.
struct Weight {
  int bits;

  __device__ __forceinline__ int cost() const { return bits >> 2; }
  __device__ __forceinline__ const ItemCost& rates(const WorkPlan& plan) const {
    return plan.costs[bits & 3];
  }
};

template <class Shared>
class Items {
 public:
  __device__ __forceinline__ explicit Items(const Params& params) : params_(params), plan_(params.plan) {}

  // The whole CTA calls this. It brings the offsets and lengths into L1 all at once, and reports the bad
  // offsets, which the search for a tile can step over.
  __device__ __forceinline__ void read_indices() const {
    const AttentionProblem& problem = params_.problem;
#pragma unroll 1
    for (int index = threadIdx.x; problem.ragged && index <= problem.batch; index += Shared::kThreads) {
      FetchedIndex length, before = {0, 0}, offset;
      if (index < problem.batch) problem.lens.fetch(length, 0, index);
      if (index > 0) problem.offsets.fetch(before, index - 1);
      problem.offsets.fetch(offset, index);
      params_.faults.clamped(kBadOffset, problem.offsets.value_of(offset),
                             clamp(problem.offsets.value_of(before), problem.num_queries),
                             problem.num_queries);
      if (index < problem.batch)
        params_.faults.clamped(kBadLength, problem.lens.value_of(length), 0, problem.max_length);
    }
  }

  // Its kv_head is that of a worker's first CTA. With key_ranges its keys are those of hull_of_ends().
  __device__ __forceinline__ Item numbered(uint32_t number) const {
    const AttentionProblem& problem = params_.problem;
    uint32_t tile = plan_.items_per_head.take_digit(number);
    const int split = plan_.fixed_splits.take_digit(tile);
    const AttentionProblem::TilePlace place = place_of(tile);
    const RowTile all = rows_of(place.index, number * plan_.column_heads);
    const RowTile rows =
        problem.narrow(all, place.first_row, all.num_rows > plan_.decode_rows ? Shared::kRows : 0);
    KeyRange keys = problem.keys_of(rows);
    if (rarely(problem.has_ranges) && rows.num_rows) keys = hull_of_ends(problem, rows);
    return {rows, 0, split_of(keys, split), split, int(plan_.fixed_splits.value)};
  }

  // One of the parts that the caller's num_splits asks for.
  __device__ __forceinline__ KeyRange split_of(KeyRange keys, int split) const {
    const FastDivmod& splits = plan_.fixed_splits;
    if (!rarely(splits.value > 1)) return keys;
    const int64_t take =
        int64_t(splits.quotient(ceil_div<unsigned>(keys.size(), Shared::kKeys) + splits.value - 1)) *
        Shared::kKeys;
    return keys.slice(split * take, take);
  }

  __device__ __forceinline__ Weight weight_of(const Item& item) const {
    if (item.tile.num_rows == 0) return {0};
    const int kind = unsigned(item.tile.num_rows - 1) / kWarpgroupRows;
    return {4 * (plan_.costs[kind].fixed + plan_.costs[kind].per_tile * item.num_tiles(Shared::kKeys)) +
            kind};
  }

 private:
  static __device__ __forceinline__ int clamp(int64_t value, int most) {
    const int high = value >> 32;
    return min(uint32_t(value) | (high ? ~0u : 0), high < 0 ? 0 : uint32_t(most));
  }

  // AttentionProblem::boundary, clamped.
  __device__ __forceinline__ int boundary(int index) const {
    const AttentionProblem& problem = params_.problem;
    FetchedIndex offset = {index ? problem.num_queries : 0, 0};
    if (unsigned(index - 1) <= problem.batch) problem.offsets.fetch(offset, index - 1);
    return clamp(problem.offsets.value_of(offset), problem.num_queries);
  }

  // AttentionProblem::rows_of, for offsets that have been reported.
  __device__ __forceinline__ RowTile rows_of(int index, int kv_head) const {
    const AttentionProblem& problem = params_.problem;
    const int begin = problem.ragged ? boundary(index) : 0;
    const int end = problem.ragged ? boundary(index + 1) : problem.num_queries;
    return problem.rows_from(index - problem.ragged, kv_head, begin, max(end - begin, 0), params_.faults);
  }

  // AttentionProblem::place_of, with no division and a shorter search: a sequence's first tile is never
  // further past its index than there are whole tiles.
  __device__ __forceinline__ AttentionProblem::TilePlace place_of(uint32_t tile) const {
    const AttentionProblem& problem = params_.problem;
    if (!problem.ragged) {
      const int first_row = plan_.sequence_tiles.take_digit(tile) * Shared::kRows;
      return {int(tile), first_row};
    }
    auto whole_tiles = [&](uint32_t queries) { return int(queries * problem.group.value / Shared::kRows); };
    int low = max(int(tile) - whole_tiles(problem.num_queries), 0) - 1;
    int high = min(int(tile) + 1, problem.num_sequences()), first = 0;
#pragma unroll 1
    while (high - low > 1) {
      const int middle = (low + high) >> 1;
      const int start = middle + whole_tiles(boundary(middle));
      if (start <= int(tile)) {
        low = middle;
        first = start;
      } else {
        high = middle;
      }
    }
    return {low, (int(tile) - first) * Shared::kRows};
  }

  const Params& params_;
  const WorkPlan& plan_;
};

}  // namespace kv::cuda::sm90
