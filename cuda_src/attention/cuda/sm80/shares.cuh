// How the decode kernel's workers divide a batch whose lengths only the GPU knows.
//
// An entry is a sequence, or a tile of its rows if it has more than a warp holds. The entries' keys are laid
// end to end, and each worker takes an equal stretch, so that any mix of lengths keeps all SMs busy. Lengths
// that are nearly equal need less: in an even division each entry is cut into the same number of splits, or
// each worker takes the same number of entries, and nobody stops for a sliver.
#pragma once

#include "attention/cuda/epilogue.cuh"

namespace kv::cuda {

// Out of line, so that the usual cases start on little code.
static __device__ __noinline__ AttentionProblem::TilePlace find_row_tile(const AttentionProblem& problem,
                                                                         int tile, int tile_rows) {
  return problem.place_of(tile, tile_rows);
}

// It starts at a multiple of 16, so that whole runs of a block are loaded.
static __device__ __noinline__ KeyRange find_hull(const AttentionProblem& problem, RowTile rows) {
  const KeyRange hull = rows.num_rows ? problem.hull_of(rows) : KeyRange{0, 0};
  return {hull.begin & -16, hull.end};
}

class Entries {
 public:
  // The whole CTA makes this. Where the host has guessed that all sequences have as many queries, it checks
  // that.
  __device__ __forceinline__ explicit Entries(const TensorParams& params)
      : params_(params), kind_(params.config.entries) {
    const AttentionProblem& problem = params.problem;
    if (kind_ == DecodeEntries::kEqualSequences) {
      bool as_guessed = true;
#pragma unroll 1
      for (int index = threadIdx.x; index <= problem.batch; index += blockDim.x)
        as_guessed &= problem.offsets.load(index) == index * params.config.equal_queries;
      if (!warp_uniform(__syncthreads_and(as_guessed))) kind_ = DecodeEntries::kRowTiles;
    }
  }

  __device__ __forceinline__ bool are_row_tiles() const { return kind_ == DecodeEntries::kRowTiles; }

  // Whether these are the entries that the host planned an even division for.
  __device__ __forceinline__ bool are_as_planned() const { return kind_ == params_.config.entries; }

  __device__ __forceinline__ int count() const {
    return are_as_planned() ? params_.config.num_entries : params_.config.num_row_tiles;
  }

  // A sequence that is another kernel's has no rows here. With kWholeWarp, all lanes ask for the same entry.
  template <bool kWholeWarp, class Faults>
  __device__ __forceinline__ RowTile rows(int entry, int kv_head, const Faults& faults) const {
    const AttentionProblem& problem = params_.problem;
    const int warp_rows = params_.config.warp_rows;
    if (kind_ == DecodeEntries::kEqualSequences) {
      const int queries = params_.config.equal_queries;
      return problem.rows_from(entry, kv_head, entry * queries, queries, faults);
    }
    AttentionProblem::TilePlace place = {entry, 0};
    if (kind_ == DecodeEntries::kRowTiles) {
      place = find_row_tile(problem, entry, warp_rows);
      if (kWholeWarp) place = {warp_uniform(place.index), warp_uniform(place.first_row)};
    }
    const RowTile all = problem.rows_of(place.index, kv_head, faults);
    return problem.narrow(all, place.first_row,
                          kind_ == DecodeEntries::kRowTiles || all.num_rows <= warp_rows ? warp_rows : 0);
  }

  // The keys that an entry's rows go through.
  template <bool kWholeWarp>
  __device__ __forceinline__ KeyRange keys(const RowTile& rows) const {
    if (!rarely(params_.problem.has_ranges)) return params_.problem.keys_of(rows);
    const KeyRange hull = find_hull(params_.problem, rows);
    return kWholeWarp ? KeyRange{warp_uniform(hull.begin), warp_uniform(hull.end)} : hull;
  }

 private:
  const TensorParams& params_;
  DecodeEntries kind_;
};

// Work is counted in granules of keys.
__device__ __forceinline__ int granules_in(const DecodeConfig& config, KeyRange keys) {
  return (keys.size() + (1 << config.granule_shift) - 1) >> config.granule_shift;
}

// The length of an entry's stretch: its keys, then what starting and ending it costs.
__device__ __forceinline__ int cost_of(const DecodeConfig& config, const RowTile& rows, int granules) {
  return rows.num_rows ? granules + config.start_cost : 0;
}

// The granules of one entry that a worker takes. The workers before and after it take up to `quota` each.
struct Piece {
  int skip, take, quota;
};

// A worker's share: some pieces of the entries from `entry` to `end`.
struct Share {
  int entry, end;
  bool is_even;
  int split;  // in an even division: which of each entry's
  int skip, left,
      quota;  // in a stretch, as granules: into the next entry, still to be taken, and of a whole share

  static __device__ __forceinline__ Share even(int entry, int end, int split) {
    return {entry, end, true, split};
  }
  static __device__ __forceinline__ Share stretch(int entry, int end, int skip, int quota) {
    return {entry, end, false, 0, skip, quota, quota};
  }

  __device__ __forceinline__ bool has_more() const { return entry < end && (is_even || left > 0); }

  // The piece of the next entry.
  __device__ __forceinline__ Piece take(const DecodeConfig& config, int granules, int cost) {
    ++entry;
    if (is_even) {
      int each = max(config.even_splits.quotient(granules + config.even_splits.value - 1), config.min_quota);
      return {split * each, each, each};
    }
    Piece piece = {skip, min(cost - skip, left), quota};
    skip = 0;
    left -= piece.take;
    return piece;
  }
};

// Starts the lengths, and the table's row for a sequence that the CTA may well take, on their way to the
// cache.
__device__ __forceinline__ void prefetch_indices(const TensorParams& params, int worker, int kv_head) {
  constexpr int kEntriesApart = 16;
  const AttentionProblem& problem = params.problem;
  const DecodeConfig& config = params.config;
  if (threadIdx.x < problem.batch) prefetch_to_l2(problem.lens.at(kv_head, threadIdx.x));
  if (rarely(problem.has_masks)) prefetch_masks(problem);
  uint32_t sequence = config.even_splits.quotient(worker) * config.even_run,
           column = threadIdx.x * kEntriesApart;
  if (sequence < problem.batch && column < problem.block_size.quotient(problem.max_length))
    prefetch_to_l2(problem.table.at(kv_head, sequence, column));
}

// The whole CTA calls this. Each thread adds up a run of entries, usually of one.
__device__ __forceinline__ Share find_share(const TensorParams& params, const Entries& entries, int worker,
                                            int kv_head) {
  const DecodeConfig& config = params.config;
  const int count = entries.count();

  // With fixed splits the division is even, whatever the lengths.
  uint32_t turn = worker, split = config.even_splits.take_digit(turn);
  const int run =
      entries.are_as_planned() ? config.even_run : config.workers.quotient(count + config.workers.value - 1);
  const Share even = Share::even(turn * run, min(int(turn + 1) * run, count), split);
  if (params.splits) return even;

  // Add up the costs, and keep the even division if it is nearly as good as equal stretches.
  __shared__ int2 warp_costs[kMaxDecodeWarps];  // the sum and the largest
  __shared__ int2 start;                        // the entry and the granule
  auto cost_at = [&](int entry) {
    RowTile rows = entries.rows<false>(entry, kv_head, SilentFaults{});
    return cost_of(config, rows, granules_in(config, entries.keys<false>(rows)));
  };
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32,
            thread_run = (count + blockDim.x - 1) >> __ffs(blockDim.x) - 1;
  int entry = threadIdx.x * thread_run, end = min(entry + thread_run, count), own = 0, largest = 0;
#pragma unroll 1
  for (int next = entry; next < end; ++next) {
    int cost = cost_at(next);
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
  if (entries.are_as_planned() &&
      even_cost <= int64_t(quota + (quota >> kEvenSlackShift)) * config.even_splits.value)
    return even;
  if (worker * quota >= total) return Share::stretch(count, count, 0, quota);

  // The thread whose run has the start of the stretch goes through that run again.
  int skip = worker * quota - __reduce_add_sync(kAllLanes, lane < warp ? costs.x : 0) -
             (warp_prefix_sum(own, lane) - own);
  if (skip >= 0 && skip < own) {
#pragma unroll 1
    for (int cost; entry + 1 < end && skip >= (cost = cost_at(entry)); ++entry) skip -= cost;
    start = {entry, skip};
  }
  __syncthreads();
  return Share::stretch(start.x, count, start.y, quota);
}

// Where the partial sums of an entry that several workers share lie. Each worker has a partial for an entry
// that it continues. In a stretch it may also begin one, and has a second for that, after everyone's first.
struct SharedEntry {
  int num_splits = 1;
  int first_worker;
  int own_partial = kNoPartial, first_partial;
  int base_partial;  // split i > 0 is in this plus i

  __device__ __forceinline__ SharedEntry(const TensorParams& params, Piece piece, int granules_after,
                                         int worker, int kv_head) {
    if (!piece.skip && !granules_after) return;
    const int splits_before = ceil_div<unsigned>(piece.skip, piece.quota);
    num_splits += splits_before + ceil_div<unsigned>(granules_after, piece.quota);
    first_worker = worker - splits_before;
    base_partial = kv_head * params.workers + first_worker;
    first_partial = base_partial + (params.splits ? 0 : params.problem.num_kv_heads * params.workers);
    own_partial = splits_before ? base_partial + splits_before : first_partial;
  }
};

}  // namespace kv::cuda
