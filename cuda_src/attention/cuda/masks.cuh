// What a warp works out together about key_ranges and a tree mask. Its lanes share the tile's queries.
//
// A tile of rows goes through the hull of its queries' ranges. That may hold keys which none of them sees,
// and whose values must become zeros as they are loaded, since 0 * NaN is NaN.
#pragma once

#include "attention/problem.h"
#include "device/ptx_sm80.cuh"

namespace kv::cuda {

// For the branches that only these options take: they are laid out apart from the usual code.
__device__ __forceinline__ bool rarely(bool condition) { return __builtin_expect(condition, false); }

// Calls visit(query) for each query of a tile with rows. All lanes take as many turns, so some repeat the
// last.
template <class Visit>
__device__ __forceinline__ void share_queries(const AttentionProblem& problem, const RowTile& tile,
                                              Visit visit) {
  const int last = warp_uniform(problem.last_query_of(tile));
#pragma unroll 1
  for (int first = warp_uniform(problem.query_of(tile, 0)); first <= last; first += 32)
    visit(min(first + lane_id(), last));
}

// Starts the rows of the batch's first queries, one for each thread of the CTA, on their way to the cache.
__device__ __forceinline__ void prefetch_masks(const AttentionProblem& problem) {
  const int sequence = threadIdx.x / problem.num_queries, query = threadIdx.x % problem.num_queries;
  if (sequence >= (problem.ragged ? 1 : problem.batch)) return;
  if (problem.has_ranges) prefetch_to_l2(problem.ranges.at(sequence, query, 0));
  if (problem.tree_nodes) prefetch_to_l2(problem.tree.at({sequence, query, 0}));
}

// AttentionProblem::hull_of.
__device__ __forceinline__ KeyRange warp_hull(const AttentionProblem& problem, const RowTile& tile) {
  KeyRange own = {0, 0};
  share_queries(problem, tile, [&](int query) { own = own.joined(problem.range_of(tile, query)); });
  const int end = __reduce_max_sync(kAllLanes, own.end);
  return {__reduce_min_sync(kAllLanes, own.size() > 0 ? own.begin : end), end};
}

// Keys that some row is sure to see, so that nobody need ask seen_by_any(). For most masks they are nearly
// all.
__device__ __forceinline__ KeyRange surely_seen(const AttentionProblem& problem, const RowTile& tile) {
  const KeyRange keys = problem.before_tree(tile, problem.range_of(tile, problem.last_query_of(tile)));
  return {warp_uniform(keys.begin), warp_uniform(keys.end)};
}

// A bit for each of the 32 keys from `first_key` on, set if any row sees it.
__device__ __forceinline__ uint32_t seen_by_any(const AttentionProblem& problem, const RowTile& tile,
                                                int first_key) {
  uint32_t own = 0;
  share_queries(problem, tile, [&](int query) { own |= problem.seen_by(tile, query, first_key); });
  return __reduce_or_sync(kAllLanes, own);
}

}  // namespace kv::cuda
