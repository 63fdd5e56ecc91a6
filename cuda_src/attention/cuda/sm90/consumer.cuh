// A consumer warpgroup: 64 rows of each item, multiplied with wgmma.
//
// It starts one tile's scores and the previous tile's sums together, and weighs the scores while the sums are
// made. Where both warpgroups have rows they take turns at starting products, so that one weighs while the
// other multiplies. Items of up to 64 rows go to each in turn, so that one ends an item while the other has
// begun the next.
#pragma once

#include "attention/cuda/sm90/epilogue.cuh"
#include "attention/cuda/sm90/softmax.cuh"
#include "device/widen.cuh"

namespace kv::cuda::sm90 {

template <DType kCache, class Shared>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Params& params, Shared& shared, int group)
      : params_(params), shared_(shared), group_(group), takes_short_(group == 0) {
    if (group == 1) pass_turn();
  }

  // Starts the copy of an item's queries. Two lanes take a row; missing rows and dims are zeros.
  __device__ __forceinline__ void load_queries(const Item& item) const {
    const AttentionProblem& problem = params_.problem;
    const RowTile rows = own_rows(item, own_half(item));
    if (rows.num_rows == 0 || item.keys.size() <= 0) return;
    const int row = threadIdx.x % 128 / 2, odd = threadIdx.x % 2;
    const char* from = problem.q.at(problem.index_of(rows, min(row, rows.num_rows - 1))) + odd * 16;
    const int dims = row < rows.num_rows ? problem.head_dim - 8 * odd : 0;
#pragma unroll
    for (int step = 0; step < Shared::kKeyDim / 16; ++step)
      cp_async_16(shared_address(own_query_chunk(step)), from + step * 32, step * 16 < dims);
    cp_async_commit();
  }

  // The item's queries must be on their way. Starts those of `next`, unless it is null.
  __device__ __forceinline__ void run(const Item& item, const Item* next) {
    const int num_tiles = warp_uniform(item.num_tiles(kKeys)), half = own_half(item);
    const bool is_full = warp_uniform(item.tile.num_rows) > kWarpgroupRows;
    if (!is_full && num_tiles > 0) takes_short_ ^= 1;
    if (!is_full && half == 1) {
      if (next) load_queries(*next);
      return skip(num_tiles);
    }
    if (next) prefetch_queries(*next);
    if (item.num_splits > 1)
      prefetch_to_l2(
          reinterpret_cast<const char*>(params_.workspace.arrivals + item.base_partial * kConsumerWarps));
    RowSoftmax softmax(params_, own_rows(item, half), item.keys, item.tile);
    Sums acc = {};
    if (num_tiles > 0)
      attend(softmax, acc, warp_uniform(item.first_key()), num_tiles, is_full, next);
    else if (next)
      load_queries(*next);
    Epilogue<kCache, Shared::kValueDim>(params_, own_rows(item, half), softmax.states, acc)
        .run(item, half, shared_.arrival_tag);
  }

 private:
  static constexpr int kKeys = Shared::kKeys, kQueryPanelBytes = kWarpgroupRows * kSwizzleBytes;
  static constexpr DType kType = is_8bit(kCache) ? kFloat16 : kCache;  // of the products
  // A second set of weights lets the next be made while products still read the last.
  static constexpr bool kHasSpareWeights = Shared::kValueDim <= 128;
  using RowSoftmax = Softmax<kType, kKeys>;
  using Scores = typename RowSoftmax::Scores;
  using Weights = typename RowSoftmax::Weights;
  using Sums = float[Shared::kValueDim / 8][4];
  using Place = RingPlace<Shared::kStages>;

  // Which 64 rows of the next item are this warpgroup's.
  __device__ __forceinline__ int own_half(const Item& item) const {
    return warp_uniform(item.tile.num_rows) > kWarpgroupRows ? group_ : 1 - takes_short_;
  }

  static __device__ __forceinline__ RowTile own_rows(const Item& item, int half) {
    return AttentionProblem::narrow(item.tile, half * kWarpgroupRows, kWarpgroupRows);
  }

  __device__ __forceinline__ void prefetch_queries(const Item& item) const {
    const AttentionProblem& problem = params_.problem;
    const RowTile rows = own_rows(item, own_half(item));
    const int row = threadIdx.x % 128 / 2;
    if (row >= rows.num_rows) return;
    const char* query = problem.q.at(problem.index_of(rows, row));
#pragma unroll
    for (int lines = 0; lines < Shared::kKeyPanels; lines += 2)
      prefetch_to_l2(query + min(int(lines + threadIdx.x % 2) * kLineBytes, 2 * problem.head_dim - 1));
  }

  // The eight dims of this thread's query that it loads, of the `step`-th 16.
  __device__ __forceinline__ uint4* own_query_chunk(int step) const {
    const int row = threadIdx.x % 128 / 2, chunk = (threadIdx.x % 2 ^ row % 8) ^ step % 4 * 2;
    return reinterpret_cast<uint4*>(shared_.queries[group_][step / 4] + row * kSwizzleBytes) + chunk;
  }

  // Turns bfloat16 queries into float16, each row scaled by the power of two that keeps it in range.
  __device__ __forceinline__ void narrow_queries(RowSoftmax& softmax) const {
    uint4 chunks[Shared::kKeyDim / 16];
    uint32_t largest = 0;
#pragma unroll
    for (int step = 0; step < Shared::kKeyDim / 16; ++step) {
      const uint4 pairs = chunks[step] = *own_query_chunk(step);
      for (uint32_t pair : {pairs.x, pairs.y, pairs.z, pairs.w})
        largest = __vmaxu2(largest, pair & 0x7fff7fff);
    }
    largest = __vmaxu2(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    const HalfRange range(float_of(max(largest << 16, largest & 0xffff0000)));
#pragma unroll
    for (int step = 0; step < Shared::kKeyDim / 16; ++step) {
      const uint4 pairs = chunks[step];
      *own_query_chunk(step) = {range.narrow(pairs.x), range.narrow(pairs.y), range.narrow(pairs.z),
                                range.narrow(pairs.w)};
    }
    const int first_row = threadIdx.x % 32 / 4;
    softmax.scale_rows({__shfl_sync(kAllLanes, range.unit, 2 * first_row),
                        __shfl_sync(kAllLanes, range.unit, 2 * first_row + 16)});
  }

  __device__ __forceinline__ void await_turn() const { named_barrier_sync(kTurnBarrier + group_, 256); }
  __device__ __forceinline__ void pass_turn() const { named_barrier_arrive(kTurnBarrier + 1 - group_, 256); }
  __device__ __forceinline__ void sync_warpgroup() const {
    named_barrier_sync(kQueriesBarrier + group_, 128);
  }

  __device__ __forceinline__ void acquire(int part, Place place) const {
    shared_.barriers[part][place.stage].full.wait(place.parity);
  }

  // A warpgroup that has an item to itself also releases for the other.
  __device__ __forceinline__ void release(int part, Place place, bool is_shared) const {
    if (threadIdx.x % 32 == 0) shared_.barriers[part][place.stage].empty.arrive(is_shared ? 1 : 2);
  }

  // Passes over the other warpgroup's tiles once it has got the last. A barrier's parity can't tell laps
  // apart.
  __device__ __forceinline__ void skip(int num_tiles) {
    if (num_tiles == 0) return;
    place_.advance(num_tiles);
    named_barrier_sync(kHandoverBarrier + group_, 256);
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

  // With kCopies it adds blockIdx.y, which is 0. Otherwise ptxas would give both sets the same registers, and
  // then wait for each product.
  template <bool kCopies>
  static __device__ __forceinline__ void hand_over(const Weights& fresh, Weights& weights) {
    const uint32_t zero = kCopies ? blockIdx.y : 0;
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      const uint4 from = fresh[step];
      uint4& to = weights[step] = {from.x + zero, from.y + zero, from.z + zero, from.w + zero};
      asm volatile("" : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w));
    }
  }

  __device__ __forceinline__ void attend(RowSoftmax& softmax, Sums& acc, int key, int num_tiles,
                                         bool takes_turns, const Item* next) {
    Scores scores;
    Weights weights, fresh;
    cp_async_wait<0>();
    if (is_8bit(kCache) && params_.problem.dtype == kBFloat16) narrow_queries(softmax);
    fence_proxy_async();
    sync_warpgroup();

    // The first tile has no sums before it.
    acquire(0, place_);
    if (takes_turns) await_turn();
    start_scores(scores, place_);
    if (takes_turns) pass_turn();
    uint32_t present = shared_.present[place_.stage];
    wgmma_wait<0>();
    fence_registers(scores);
    release(0, place_, takes_turns);
    softmax.prepare(scores, key, present);
    softmax.weigh_first(scores, fresh);
    hand_over<false>(fresh, weights);
    fence_registers(acc);

#pragma unroll 1
    for (int tile = 1; tile < num_tiles; ++tile) {
      const Place previous = place_;
      place_.advance();
      key += kKeys;

      // Start this tile's scores, and the previous tile's sums.
      acquire(0, place_);
      if (takes_turns) await_turn();
      start_scores(scores, place_);
      acquire(1, previous);
      start_sums(acc, weights, previous);
      if (takes_turns) pass_turn();
      present = shared_.present[place_.stage];

      // Weigh the scores while the sums are made.
      wgmma_wait<1>();
      fence_registers(scores);
      release(0, place_, takes_turns);
      softmax.prepare(scores, key, present);
      if constexpr (!kHasSpareWeights) {
        wgmma_wait<0>();
        release(1, previous, takes_turns);
      }
      float rescale[2];
      const bool rescales = softmax.weigh(scores, fresh, rescale);
      if constexpr (kHasSpareWeights) {
        wgmma_wait<0>();
        release(1, previous, takes_turns);
      }
      fence_registers(acc);
      hand_over<kHasSpareWeights>(fresh, weights);
      if (__builtin_expect(rescales, 0)) {
#pragma unroll
        for (int i = 0; i < Shared::kValueDim / 2; ++i) acc[i / 4][i % 4] *= rescale[i % 4 / 2];
      }
      fence_registers(acc);
    }

    // The last sums, beside which the next queries come.
    acquire(1, place_);
    start_sums(acc, weights, place_);
    if (!takes_turns) named_barrier_arrive(kHandoverBarrier + 1 - group_, 256);
    sync_warpgroup();
    if (next) load_queries(*next);
    wgmma_wait<0>();
    fence_registers(acc);
    release(1, place_, takes_turns);
    place_.advance();
  }

  const Params& params_;
  Shared& shared_;
  const int group_;
  int takes_short_;  // 1 if the next item of up to 64 rows is this warpgroup's
  Place place_;
};

}  // namespace kv::cuda::sm90
