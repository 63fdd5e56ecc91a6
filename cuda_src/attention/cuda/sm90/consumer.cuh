// A consumer warpgroup: 64 rows of each item, multiplied with wgmma.
//
// It starts one tile's scores and the previous tile's sums together, and then weighs the scores. Where
// several warpgroups have rows they take turns at starting products, so that one multiplies while the others
// weigh. Items of up to 64 rows go to the first two in turn, so that one ends an item while the other has
// begun the next.
#pragma once

#include "attention/cuda/sm90/epilogue.cuh"
#include "attention/cuda/sm90/softmax.cuh"
#include "device/widen.cuh"

namespace kv::cuda::sm90 {

template <DType kType, class Shared>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Params& params, Shared& shared, int group)
      : params_(params), shared_(shared), group_(group), takes_short_(group == 0) {
    if (group == kGroups - 1) pass_turn();
  }

  // Starts the copy of the queries of `next`, unless it is null.
  __device__ __forceinline__ void run(const Item& item, const Item* next) {
    const int num_tiles = warp_uniform(item.num_tiles(kKeys)), part = own_part(item);
    const int num_parts = ceil_div<unsigned>(warp_uniform(item.tile.num_rows), kWarpgroupRows);
    if (num_parts == 1 && num_tiles > 0 && (kGroups == 2 || group_ < 2)) takes_short_ ^= 1;
    RowState states[2];
    Sums acc = {};
    if (part < num_parts && num_tiles > 0) {
      attend(item, part, num_parts, num_tiles, next, states, acc);
      has_queries_ = next;
    } else {
      if (num_tiles > 0) skip(num_tiles, num_parts);
      has_queries_ = false;
    }
    if (part < num_parts) Epilogue<kType, Shared>(params_, shared_, item, part).run(states, acc);
  }

 private:
  static constexpr int kKeys = Shared::kKeys, kQueryPanelBytes = kWarpgroupRows * kSwizzleBytes;
  static constexpr int kGroups = Shared::kGroups;
  // A second set of weights lets the next be made while products still read the last.
  static constexpr bool kHasSpareWeights = kGroups == 2 && Shared::kValueDim <= 128;
  using RowSoftmax = Softmax<kType, kKeys>;
  using Scores = typename RowSoftmax::Scores;
  using Weights = typename RowSoftmax::Weights;
  using Sums = float[Shared::kValueDim / 8][4];
  using Place = RingPlace<Shared::kStages>;

  // Which 64 rows of the next item are this warpgroup's.
  __device__ __forceinline__ int own_part(const Item& item) const {
    return warp_uniform(item.tile.num_rows) > kWarpgroupRows ? group_ : 1 - takes_short_;
  }

  static __device__ __forceinline__ RowTile own_rows(const Item& item, int part) {
    return AttentionProblem::narrow(item.tile, part * kWarpgroupRows, kWarpgroupRows);
  }

  // Starts the copy of an item's queries: eight lanes take 128 bytes of a row. Missing rows and dims are
  // zeros.
  __device__ __forceinline__ void load_queries(const Item& item, int part) const {
    const AttentionProblem& problem = params_.problem;
    const RowTile rows = own_rows(item, part);
    if (rows.num_rows == 0 || item.keys.size() <= 0) return;
    const int first_row = threadIdx.x % 128 / 32 * 16, chunk = threadIdx.x % 8;
    const RowIndex looked_up =
        problem.index_of(rows, min(first_row + int(threadIdx.x % 16), rows.num_rows - 1));
    const int64_t offset = problem.q.at(looked_up) - problem.q.data;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int row = first_row + 4 * step + threadIdx.x % 32 / 8;
      const char* from = problem.q.data + __shfl_sync(kAllLanes, offset, row % 16) + chunk * 16;
      const uint32_t to =
          shared_address(shared_.queries[group_]) + row * kSwizzleBytes + (chunk ^ row % 8) * 16;
      const int dims = row < rows.num_rows ? problem.head_dim - 8 * chunk : 0;
#pragma unroll
      for (int panel = 0; panel < Shared::kKeyPanels; ++panel)
        cp_async_16(to + panel * kQueryPanelBytes, from + panel * kSwizzleBytes, panel * 64 < dims);
    }
    cp_async_commit();
  }

  __device__ __forceinline__ void prefetch_queries(const Item& item) const {
    const AttentionProblem& problem = params_.problem;
    const RowTile rows = own_rows(item, own_part(item));
    const int row = threadIdx.x % 128 / 2;
    if (row >= rows.num_rows) return;
    const char* query = problem.q.at(problem.index_of(rows, row));
#pragma unroll
    for (int lines = 0; lines < Shared::kKeyPanels; lines += 2)
      prefetch_to_l2(query + min(int(lines + threadIdx.x % 2) * kLineBytes, 2 * problem.head_dim - 1));
  }

  // Two lanes share a row. These are this one's eight dims of the `step`-th 16.
  __device__ __forceinline__ uint4* own_query_chunk(int step) const {
    const int row = threadIdx.x % 128 / 2, chunk = (threadIdx.x % 2 ^ row % 8) ^ step % 4 * 2;
    return reinterpret_cast<uint4*>(shared_.queries[group_][step / 4] + row * kSwizzleBytes) + chunk;
  }

  // Turns bfloat16 queries into float16, each row divided by the power of two that keeps it in range. Returns
  // that of this thread's row.
  __device__ __forceinline__ float narrow_queries() const {
    constexpr int kSteps = Shared::kKeyDim / 16, kUnrolled = kSteps <= 8 ? kSteps : 4;
    uint32_t largest = 0;
    __syncwarp();
#pragma unroll kUnrolled
    for (int step = 0; step < kSteps; ++step) {
      const uint4 pairs = *own_query_chunk(step);
      for (uint32_t pair : {pairs.x, pairs.y, pairs.z, pairs.w})
        largest = __vmaxu2(largest, pair & 0x7fff7fff);
    }
    largest = __vmaxu2(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    const HalfRange range(float_of(max(largest << 16, largest & 0xffff0000)));
#pragma unroll kUnrolled
    for (int step = 0; step < kSteps; ++step) {
      uint4& pairs = *own_query_chunk(step);
      pairs = {range.narrow(pairs.x), range.narrow(pairs.y), range.narrow(pairs.z), range.narrow(pairs.w)};
    }
    return range.unit;
  }

  __device__ __forceinline__ void await_turn() const { named_barrier_sync(kTurnBarrier + group_, 256); }
  __device__ __forceinline__ void pass_turn() const {
    named_barrier_arrive(kTurnBarrier + (group_ + 1 == kGroups ? 0 : group_ + 1), 256);
  }
  __device__ __forceinline__ void sync_warpgroup() const {
    named_barrier_sync(kQueriesBarrier + group_, 128);
  }

  __device__ __forceinline__ void acquire(int part, Place place) const {
    shared_.barriers[part][place.stage].full.wait(place.parity);
  }

  __device__ __forceinline__ void release(int part, Place place, int count) const {
    shared_.barriers[part][place.stage].empty.arrive_if(threadIdx.x % 32 == 0, count);
  }

  // Only the lane that releases the stage reads it, so that racecheck can see the order.
  __device__ __forceinline__ uint32_t present_keys(Place place) const {
    uint32_t present = 0;
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; @p ld.shared.u32 %0, [%1]; }"
                 : "+r"(present)
                 : "r"(shared_address(&shared_.present[place.stage])), "r"(threadIdx.x % 32)
                 : "memory");
    return warp_uniform(present);
  }

  // Passes over the tiles of an item in which this warpgroup has no rows. A barrier's parity can't tell laps
  // apart, so it must not look at the ring again until another has got the item's last tile. The third
  // warpgroup learns that from its next turn.
  __device__ __forceinline__ void skip(int num_tiles, int num_parts) {
    place_.advance(num_tiles);
    const bool is_third = kGroups > 2 && group_ == 2;
    awaits_handover_ = !is_third;
#pragma unroll 1
    for (int turns = is_third && num_parts > 1 ? num_tiles : 0; turns > 0; --turns) {
      await_turn();
      pass_turn();
    }
  }

  __device__ __forceinline__ void start_scores(Scores& scores, Place place) const {
    // The compiler must not know that it is the same for all tiles, or it keeps each step's descriptor in
    // registers.
    uint32_t queries_address = shared_address(shared_.queries[group_]);
    asm volatile("" : "+r"(queries_address));
    const uint64_t queries = smem_descriptor(warp_uniform(queries_address));
    const uint64_t keys = smem_descriptor(shared_address(shared_.keys[place.stage]));
    wgmma_fence();
    wgmma_ss<kType, kKeys, false>(scores, queries, keys);
#pragma unroll
    for (int step = 1; step < Shared::kKeyDim / 16; ++step) {
      wgmma_ss<kType, kKeys, true>(scores,
                                   advance_descriptor(queries, step / 4 * kQueryPanelBytes + step % 4 * 32),
                                   advance_descriptor(keys, step / 4 * Shared::kPanelBytes + step % 4 * 32));
    }
    wgmma_commit();
  }

  __device__ __forceinline__ void start_sums(Sums& acc, const Weights& weights, Place place) const {
    const uint64_t values = smem_descriptor(shared_address(shared_.values[place.stage]), Shared::kPanelBytes);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step)
      wgmma_rs<kType, Shared::kValueDim>(acc, weights[step],
                                         advance_descriptor(values, step * 16 * kSwizzleBytes));
    wgmma_commit();
  }

  // With spare weights it adds zero. Otherwise ptxas would give both sets the same registers, and then wait
  // for each product.
  __device__ __forceinline__ void hand_over(const Weights& fresh, Weights& weights) const {
    const uint32_t zero = kHasSpareWeights ? params_.zero : 0;
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      const uint4 from = fresh[step];
      uint4& to = weights[step] = {from.x + zero, from.y + zero, from.z + zero, from.w + zero};
      asm volatile("" : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w));
    }
  }

  __device__ __forceinline__ void attend(const Item& item, int part, int num_parts, int num_tiles,
                                         const Item* next, RowState (&states)[2], Sums& acc) {
    const bool takes_turns = num_parts > 1;
    const int releases = num_parts == 1                   ? kReleases / 4
                         : kGroups == 2 || num_parts == 2 ? kReleases / 8
                                                          : kReleases / 12;
    const bool narrows = kType == kFloat16 && params_.problem.dtype == kBFloat16;
    Scores scores;
    Weights weights, fresh;

    // Get ready while the queries come.
    if (!has_queries_) load_queries(item, part);
    RowSoftmax softmax(params_, own_rows(item, part), item.keys, item.tile);
    cp_async_wait<0>();
    if (narrows) softmax.scale_rows(narrow_queries());
    fence_proxy_async();
    sync_warpgroup();

    // The first tile has no sums before it.
    if (awaits_handover_) named_barrier_sync(kHandoverBarrier + group_, 256);
    awaits_handover_ = false;
    if (takes_turns) await_turn();
    acquire(0, place_);
    start_scores(scores, place_);
    if (takes_turns) pass_turn();
    uint32_t present = present_keys(place_);
    if (next) prefetch_queries(*next);
    if (item.num_splits > 1)
      prefetch_to_l2(reinterpret_cast<const char*>(params_.workspace.arrivals + arrival_of(item, part)));
    const int first_key = warp_uniform(item.first_key());
    Place previous = place_;
    wgmma_wait<0>();
    fence_registers(scores);
    release(0, place_, releases);

#pragma unroll 1
    for (int tile = 0;;) {
      // Weigh the scores. With spare weights, the previous tile's sums are made meanwhile.
      softmax.prepare(scores, first_key + tile * kKeys, present);
      float rescale[2] = {};
      const bool rescales = softmax.weigh(scores, fresh, rescale, tile == 0);
      if constexpr (kHasSpareWeights) {
        wgmma_wait<0>();
        if (tile > 0) release(1, previous, releases);
      }
      fence_registers(acc);
      hand_over(fresh, weights);
      if (rarely(rescales)) {
#pragma unroll
        for (int i = 0; i < Shared::kValueDim / 2; ++i) acc[i / 4][i % 4] *= rescale[i % 4 / 2];
      }
      fence_registers(acc);
      if (++tile == num_tiles) break;

      // Start the next tile's scores, and this tile's sums.
      previous = place_;
      place_.advance();
      acquire(0, place_);
      if (takes_turns) await_turn();
      start_scores(scores, place_);
      acquire(1, previous);
      start_sums(acc, weights, previous);
      if (takes_turns) pass_turn();
      present = present_keys(place_);
      wgmma_wait<1>();
      fence_registers(scores);
      release(0, place_, releases);
      if constexpr (!kHasSpareWeights) {
        wgmma_wait<0>();
        release(1, previous, releases);
      }
    }

    // The last sums, beside which the next queries come.
    acquire(1, place_);
    start_sums(acc, weights, place_);
    if (num_parts == 1) named_barrier_arrive(kHandoverBarrier + 1 - group_, 256);
    sync_warpgroup();
    if (next) load_queries(*next, own_part(*next));
    wgmma_wait<0>();
    fence_registers(acc);
    release(1, place_, releases);
    place_.advance();
    for (int half = 0; half < 2; ++half) states[half] = softmax.states[half];
  }

  const Params& params_;
  Shared& shared_;
  const int group_;
  int takes_short_;           // 1 if the next item of up to 64 rows is this warpgroup's
  bool has_queries_ = false;  // whether the next item's are on their way
  bool awaits_handover_ = false;
  Place place_;
};

}  // namespace kv::cuda::sm90
