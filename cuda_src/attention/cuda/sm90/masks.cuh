// The persistent kernel's share of key_ranges, the tree mask and ALiBi: for the list of items, for the loader
// of values, and for a consumer's scores.
#pragma once

#include "attention/cuda/masks.cuh"
#include "attention/cuda/sm90/params.cuh"

namespace kv::cuda::sm90 {

// The hull of a tile's first and last range, by which every CTA weighs every item. It is the whole hull if
// the ranges move on with the queries. Otherwise it is a part, so a cut by this weight still falls inside the
// keys.
__device__ __forceinline__ KeyRange hull_of_ends(const AttentionProblem& problem, const RowTile& tile) {
  return problem.hull_of(tile, 0, max(problem.last_query_of(tile) - problem.query_of(tile, 0), 1));
}

// The whole hull of each lane's tile, which may have no rows. The warp goes through the tiles in turn, once
// each lane has asked for its own tile's ranges.
__device__ __forceinline__ KeyRange hull_of_own(const AttentionProblem& problem, const RowTile& own) {
  constexpr int kRangesInSector = 4;
  const int last = own.num_rows > 0 ? problem.last_query_of(own) : -1;
#pragma unroll 1
  for (int query = problem.query_of(own, 0); query <= last; query += kRangesInSector)
    prefetch_to_l1(problem.ranges.at(own.sequence, own.first_query + query, 0));

  KeyRange own_hull = {0, 0};
#pragma unroll 1
  for (unsigned left = __ballot_sync(kAllLanes, own.num_rows > 0); left; left &= left - 1) {
    const int owner = __ffs(left) - 1;
    auto of_owner = [&](int value) { return __shfl_sync(kAllLanes, value, owner); };
    const KeyRange hull =
        warp_hull(problem, {of_owner(own.sequence), 0, of_owner(own.first_query), of_owner(own.num_queries),
                            of_owner(own.length), of_owner(own.first_row), of_owner(own.num_rows)});
    if (threadIdx.x % 32 == owner) own_hull = hull;
  }
  return own_hull;
}

// Lane i has the first key of a key tile's box i. Gives it a bit for each of the box's keys that a row sees.
template <int kKeys>
__device__ __forceinline__ uint32_t seen_in_box(const AttentionProblem& problem, const RowTile& tile,
                                                int key) {
  const KeyRange sure = surely_seen(problem, tile);
  const int first_key = warp_uniform(key);
  uint32_t own = kWholeBox;
  if (sure.covers(first_key, kKeys)) return own;
#pragma unroll 1
  for (int word = first_key; word < first_key + kKeys; word += 32) {
    if (sure.covers(word, 32)) continue;
    const uint32_t seen = word < warp_uniform(tile.length) ? seen_by_any(problem, tile, word) : 0;
    if (unsigned(key - word) < 32) own = seen >> (key - word) & kWholeBox;
  }
  return own;
}

// What changes the scores of a consumer warp's 16 rows, which lie as softmax.cuh says. It reads all that it
// needs for each key tile anew, since there are no registers to spare.
template <int kKeys>
class RowModifiers {
 public:
  // `tile` is the item's, in shared memory.
  __device__ __forceinline__ explicit RowModifiers(const RowTile& tile) : tile_(tile) {}

  __device__ __forceinline__ void add_alibi(const AttentionProblem& problem, int first_key,
                                            float (&scores)[kKeys / 8][4]) const {
    const int row = warp_row(lane_id() & 15);
    const float lane_slope = problem.slope_of(tile_, row);
    const int lane_ahead = problem.position_of(tile_, problem.query_of(tile_, row)) - first_key;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float slope = of_row(half, lane_slope), ahead = of_row(half, lane_ahead) - (lane_id() & 3) * 2;
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = fmaf(-slope, fabsf(ahead - (i / 2 * 8 + i % 2)), score);
      }
    }
  }

  // Of the lane's keys, those that the tree hides from one of its two rows.
  __device__ __forceinline__ uint32_t hidden_by_tree(const AttentionProblem& problem, int first_key,
                                                     int half) const {
    const int first_node = warp_uniform(first_key - problem.position_of(tile_, 0));
    const char* row = problem.tree_row(tile_, problem.query_of(tile_, warp_row(8 * half + (lane_id() >> 2))));
    uint32_t hidden = 0;
#pragma unroll 1
    for (int keys = max(-first_node, 0) & -8; keys < min(problem.tree_nodes - first_node, kKeys); keys += 8) {
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const int node = first_node + keys + (lane_id() & 3) * 2 + odd;
        const int nearest = min(max(node, 0), problem.tree_nodes - 1);
        hidden |= uint32_t((row[nearest * problem.tree.dim_bytes] == 0) & (node == nearest))
                  << (keys / 4 + odd);
      }
    }
    return hidden;
  }

 private:
  // A short item's rows may be either warpgroup's.
  __device__ __forceinline__ int warp_row(int row) const {
    const int warp = tile_.num_rows > kWarpgroupRows ? threadIdx.x / 32 - 4 : threadIdx.x / 32 % 4;
    return min(warp * 16 + row, tile_.num_rows - 1);
  }

  // From the lane that has looked up one of this lane's two rows.
  template <class Value>
  static __device__ __forceinline__ Value of_row(int half, Value value) {
    return __shfl_sync(kAllLanes, value, 8 * half + (lane_id() >> 2));
  }

  const RowTile& tile_;
};

}  // namespace kv::cuda::sm90
