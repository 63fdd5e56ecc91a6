// How the persistent kernel's CTAs divide a batch whose lengths only the GPU knows.
//
// An item is one tile of rows of one KV head, with its keys. The items are laid end to end on a line, each as
// long as it costs, and every CTA takes an equal share of the line. A share that ends well inside an item
// cuts its keys there, and both sides leave partial sums, which the last to finish merges. Each CTA works all
// this out for itself.
//
// Items are numbered by head, then by tile, so that neighbours read the same keys. With G CTAs the line has
// items 0, G, 2G and so on, then 1, G + 1 and so on. In its n-th round each CTA is then near item n * G, and
// together they find their keys in L2.
#pragma once

#include "attention/cuda/epilogue.cuh"
#include "attention/cuda/sm90/masks.cuh"

namespace kv::cuda::sm90 {

// Where a share starts or ends: before this key tile of the item at this place on the line.
struct Cut {
  int place, key_tile;
  int first_cta, num_splits;  // if it cuts the item: the CTAs that have a piece of it
};

struct ShareScratch {
  int64_t warp_costs[kThreads / 32];
  int warp_largest[kThreads / 32];
  Cut cuts[2];
};

template <int kKeys>
class WorkLine {
 public:
  __device__ __forceinline__ explicit WorkLine(const Params& params) : params_(params), plan_(params.plan) {}

  // The whole CTA calls this. It leaves the ends of the CTA's share in `scratch`, after a barrier. `weights`
  // has room for kMaxDistinctItems.
  __device__ __forceinline__ void find_share(int* weights, ShareScratch& scratch) const {
    const int lane = threadIdx.x % 32, warp = warp_uniform(threadIdx.x / 32);
    const int length = plan_.ctas * plan_.rounds.value, run = ceil_div<unsigned>(length, kThreads);
    auto weight_at = [&](int place) {
      uint32_t number = number_at(place);
      return number < plan_.num_items ? weights[plan_.distinct_items.take_digit(number)] : 0;
    };

    // Weigh each distinct item.
    int largest = 0;
#pragma unroll 1
    for (int number = threadIdx.x; number < plan_.distinct_items.value; number += kThreads) {
      weights[number] = weight_of(item_numbered(number));
      largest = max(largest, cost_of(weights[number]));
    }
    largest = __reduce_max_sync(kAllLanes, largest);
    if (lane == 0) scratch.warp_largest[warp] = largest;
    if (threadIdx.x < 2) scratch.cuts[threadIdx.x] = {length};
    __syncthreads();

    // Each thread adds up a run of the line, and then each warp those of its threads.
    int64_t own = 0;
#pragma unroll 2
    for (int place = threadIdx.x * run, end = min(place + run, length); place < end; ++place)
      own += cost_of(weight_at(place));
    const int64_t through_lane = warp_prefix_sum(own, lane);
    if (lane == 31) scratch.warp_costs[warp] = through_lane;
    __syncthreads();
    const bool has_warp = lane < kThreads / 32;
    const int64_t through_warp = warp_prefix_sum(has_warp ? scratch.warp_costs[lane] : 0, lane);
    const int64_t total = __shfl_sync(kAllLanes, through_warp, 31);
    const int64_t start =
        __shfl_sync(kAllLanes, through_warp, warp) - scratch.warp_costs[warp] + through_lane - own;
    largest = __reduce_max_sync(kAllLanes, has_warp ? scratch.warp_largest[lane] : 0);
    const int least_share =
        max(int(kLeastShareFactor * __fsqrt_rz(float(largest))), item_cost(true).per_tile);
    const int64_t share = max(int64_t(double(total) * plan_.per_cta) + 1, int64_t(least_share));

    // The thread whose run has an end of the share goes through that run again.
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      int64_t offset = (blockIdx.x + side) * share - start;
      if (offset < 0 || offset >= own) continue;
      int place = threadIdx.x * run, weight;
#pragma unroll 1
      for (; offset >= cost_of(weight = weight_at(place)); ++place) offset -= cost_of(weight);
      scratch.cuts[side] =
          cut_item(weight, place, int(offset), int(min(share, int64_t(INT32_MAX))), blockIdx.x + side);
    }
    fence_proxy_async();
    __syncthreads();
  }

  // One warp calls this. It lists the share's next items, from its `next`-th on, and moves that on.
  template <class Shared>
  __device__ __forceinline__ void list_items(const Cut& begin, const Cut& end, int& next,
                                             Shared& shared) const {
    const int lane = threadIdx.x % 32, count = end.place - begin.place + (end.key_tile > 0);
    // The share is gone through from the place that has the earliest round, and then from its start.
    uint32_t column = begin.place;
    const int round = plan_.rounds.take_digit(column),
              to_first_round = round ? plan_.rounds.value - round : 0;
    const int turn = to_first_round < count ? to_first_round : 0;
    int listed = 0;
#pragma unroll 1
    for (; next < count && listed + 32 <= kListedItems; next += 32) {
      Item item{};
      const int offset = next + lane + turn, place = begin.place + (offset < count ? offset : offset - count);
      const int number = number_at(place);
      if (next + lane < count && number < plan_.num_items) item = item_numbered(number);
      if (rarely(params_.problem.has_ranges))
        item.keys = split_of(hull_of_own(params_.problem, item.tile), item.split);
      trim(item, place == begin.place ? begin : Cut{}, place == end.place ? end : Cut{});
      const unsigned with_rows = __ballot_sync(kAllLanes, item.tile.num_rows > 0);
      if (item.tile.num_rows > 0) shared.items[listed + lanes_before(with_rows, lane)] = item;
      listed += __popc(with_rows);
    }
    if (lane == 0) {
      shared.num_listed = listed;
      shared.is_last_list = next >= count;
    }
  }

 private:
  __device__ __forceinline__ Item item_numbered(int number) const {
    const AttentionProblem& problem = params_.problem;
    uint32_t kv_head = number, tile = plan_.items_per_head.take_digit(kv_head);
    const int split = plan_.fixed_splits.take_digit(tile);
    const AttentionProblem::TilePlace place = problem.place_of(tile, kTileRows);
    const RowTile all = problem.rows_of(place.index, kv_head, params_.faults);
    const RowTile rows =
        problem.narrow(all, place.first_row, all.num_rows > plan_.decode_rows ? kTileRows : 0);
    KeyRange keys = problem.keys_of(rows);
    if (rarely(problem.has_ranges) && rows.num_rows) keys = hull_of_ends(problem, rows);
    return {rows, split_of(keys, split), number - split, int16_t(split), int16_t(plan_.fixed_splits.value)};
  }

  __device__ __forceinline__ KeyRange split_of(KeyRange keys, int split) const {
    const int splits = plan_.fixed_splits.value;
    return splits == 1 ? keys : keys.split(split, splits, kKeys);
  }

  // It is num_items or more where the line has a gap.
  __device__ __forceinline__ int number_at(uint32_t place) const {
    const uint32_t round = plan_.rounds.take_digit(place);
    return round * plan_.ctas + place;
  }

  // An item's weight is twice its cost, plus one if both warpgroups have rows.
  __device__ __forceinline__ int weight_of(const Item& item) const {
    const bool is_full = item.tile.num_rows > kWarpgroupRows;
    const ItemCost rates = item_cost(is_full);
    return item.tile.num_rows ? 2 * (rates.fixed + rates.per_tile * item.num_tiles(kKeys)) + is_full : 0;
  }

  static __device__ __forceinline__ int cost_of(int weight) { return weight >> 1; }

  // For the share of `cta`, which starts `offset` into an item's cost. Near either end of the item, the cut
  // moves there.
  __device__ __forceinline__ Cut cut_item(int weight, int place, int offset, unsigned share, int cta) const {
    const ItemCost rates = item_cost(weight & 1);
    const int cost = cost_of(weight), margin = rates.fixed / 2 + rates.least_tiles * rates.per_tile;
    if (!plan_.cuts_items || offset < margin || offset > cost - margin) return {place + (2 * offset > cost)};
    const int earlier_cuts = (offset - margin) / share, later_cuts = (cost - margin - offset) / share;
    return {place, int(unsigned(offset - rates.fixed / 2) / rates.per_tile), cta - 1 - earlier_cuts,
            2 + earlier_cuts + later_cuts};
  }

  // Keeps an item's keys between two cuts, as far as they cut it.
  __device__ __forceinline__ void trim(Item& item, const Cut& begin, const Cut& end) const {
    if (begin.key_tile == 0 && end.key_tile == 0) return;
    const int first_key = item.first_key();
    if (begin.key_tile > 0) item.keys.begin = first_key + begin.key_tile * kKeys;
    if (end.key_tile > 0) item.keys.end = first_key + end.key_tile * kKeys;
    item.base_partial = begin.key_tile > 0 ? begin.first_cta : end.first_cta;
    item.num_splits = begin.key_tile > 0 ? begin.num_splits : end.num_splits;
    item.split = blockIdx.x - item.base_partial;
  }

  const Params& params_;
  const WorkPlan& plan_;
};

}  // namespace kv::cuda::sm90
