// How the persistent kernel's CTAs divide a batch whose lengths only the GPU knows.
//
// An item is one tile of rows of one KV head, with its keys. The items are laid end to end on a line, each as
// long as it costs, and every CTA takes an equal share of the line. A share that ends well inside an item
// cuts its keys there, and both sides leave partial sums for the merge kernel. Each CTA works all this out
// for itself.
//
// Items are numbered by head, then by tile, so that neighbours read the same keys. With G CTAs the line has
// items 0, G, 2G and so on, then 1, G + 1 and so on. In its n-th round each CTA is then near item n * G, and
// together they find their keys in L2.
#pragma once

#include "attention/cuda/epilogue.cuh"
#include "attention/cuda/sm90/params.cuh"

namespace kv::cuda::sm90 {

// Where a share starts or ends: before this key tile of the item at this place on the line.
struct Cut {
  int place, key_tile;
  int num_splits;  // if it cuts the item, the shares that have a piece of it from this cut's left on
};

template <int kKeys>
class WorkLine {
 public:
  __device__ __forceinline__ explicit WorkLine(const Params& params) : params_(params), plan_(params.plan) {}

  // The whole CTA calls this. It leaves the ends of the CTA's share in `cuts`, after a barrier.
  __device__ __forceinline__ void find_share(int64_t* warp_costs, Cut* cuts) const {
    const int lane = threadIdx.x % 32, warp = warp_uniform(threadIdx.x / 32);
    const int length = plan_.ctas * plan_.rounds.value, run = ceil_div<unsigned>(length, kThreads);

    // Each thread adds up a run of the line, and then each warp those of its threads.
    int64_t own = 0;
#pragma unroll 1
    for (int place = threadIdx.x * run, end = min(place + run, length); place < end; ++place)
      own += cost_of(item_at(place));
    const int64_t through_lane = warp_prefix_sum(own, lane);
    if (lane == 31) warp_costs[warp] = through_lane;
    if (threadIdx.x < 2) cuts[threadIdx.x] = {length, 0, 0};
    __syncthreads();
    const int64_t through_warp = warp_prefix_sum(lane < kThreads / 32 ? warp_costs[lane] : 0, lane);
    const int64_t total = __shfl_sync(kAllLanes, through_warp, 31);
    const int64_t start = __shfl_sync(kAllLanes, through_warp, warp) - warp_costs[warp] + through_lane - own;
    const int64_t share = max(ceil_div<int64_t>(total, plan_.ctas), int64_t(plan_.least_share));

    // The warp that has the run with an end of the share looks at that run again, a lane to an item.
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const int64_t target = (blockIdx.x + side) * share;
      const unsigned owners = __ballot_sync(kAllLanes, target >= start && target < start + own);
      if (!owners) continue;
      const int owner = __ffs(owners) - 1, first = (32 * warp + owner) * run;
      int64_t before = __shfl_sync(kAllLanes, start, owner);
#pragma unroll 1
      for (int done = 0; done < run && before <= target; done += 32) {
        const Item item = item_at(done + lane < run ? first + done + lane : length);
        const int64_t cost = cost_of(item), end = before + warp_prefix_sum(cost, lane);
        if (target >= end - cost && target < end)
          cuts[side] = cut_item(item, first + done + lane, target - (end - cost), share);
        before = __shfl_sync(kAllLanes, end, 31);
      }
    }
    __syncthreads();
  }

  // Tells the merge kernel which rows have partial sums, as far as that is known before the shares are. The
  // whole grid calls this.
  __device__ __forceinline__ void write_records() const {
    SplitRecord* records = params_.workspace.records;
    if (plan_.cuts_items && threadIdx.x == 0) records[blockIdx.x].num_splits = 0;
    if (plan_.fixed_splits.value > 1) {
      for (int number = blockIdx.x * kThreads + threadIdx.x; number < plan_.num_items;
           number += plan_.ctas * kThreads) {
        uint32_t rest = number;
        bool is_first = plan_.fixed_splits.take_digit(rest) == 0;
        records[number] = {item_numbered(number).tile, is_first ? int(plan_.fixed_splits.value) : 0};
      }
    }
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
      if (next + lane < count) {
        const int offset = next + lane + turn,
                  place = begin.place + (offset < count ? offset : offset - count);
        item = item_at(place);
        trim(item, place == begin.place ? begin.key_tile : 0, place == end.place ? end : Cut{});
      }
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
    const KeyRange keys = problem.keys_of(rows);
    if (plan_.fixed_splits.value == 1) return {rows, keys, kNoPartial};
    return {rows, keys.split(split, plan_.fixed_splits.value, kKeys), number};
  }

  // It has no rows where the line has a gap.
  __device__ __forceinline__ Item item_at(uint32_t place) const {
    const uint32_t round = plan_.rounds.take_digit(place), number = round * plan_.ctas + place;
    return place < plan_.ctas && number < plan_.num_items ? item_numbered(number) : Item{};
  }

  __device__ __forceinline__ const ItemCost& rates_of(const Item& item) const {
    return plan_.costs[item.tile.num_rows > kWarpgroupRows];
  }

  __device__ __forceinline__ int cost_of(const Item& item) const {
    return item.tile.num_rows ? rates_of(item).fixed + rates_of(item).per_tile * item.num_tiles(kKeys) : 0;
  }

  // For a share that ends `offset` into an item's cost. Near either end of the item, the cut moves there.
  __device__ __forceinline__ Cut cut_item(const Item& item, int place, int offset, int64_t share) const {
    const ItemCost& rates = rates_of(item);
    const int cost = cost_of(item), margin = rates.fixed / 2 + rates.least_tiles * rates.per_tile;
    if (!plan_.cuts_items || offset < margin || offset > cost - margin)
      return {place + (2 * offset > cost), 0, 0};
    const int later_cuts = share > cost ? 0 : (cost - margin - offset) / int(share);
    return {place, (offset - rates.fixed / 2) / rates.per_tile, 2 + later_cuts};
  }

  // Keeps an item's key tiles from `first_tile` on, and if `end` cuts it, up to there. A CTA has one partial
  // for the item that it continues, and one for the item that it leaves unfinished.
  __device__ __forceinline__ void trim(Item& item, int first_tile, const Cut& end) const {
    const int first_key = item.first_key();
    if (end.key_tile > 0) item.keys.end = first_key + end.key_tile * kKeys;
    if (first_tile > 0) {
      item.keys.begin = first_key + first_tile * kKeys;
      item.partial = blockIdx.x;
    } else if (end.key_tile > 0) {
      item.partial = plan_.ctas + blockIdx.x;
      params_.workspace.records[blockIdx.x] = {item.tile, end.num_splits};
    }
  }

  const Params& params_;
  const WorkPlan& plan_;
};

}  // namespace kv::cuda::sm90
