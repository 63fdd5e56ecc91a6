// Attention for sequences of many rows, where the matrix products are the work.
//
// A CTA takes one tile of packed rows of one KV head. Each warp has its own rows, and loads its share of
// every key tile, which all of them then read. Queries wait in shared memory, each fragment in its lane's own
// place. An 8-bit cache is widened to the queries' type once for the whole CTA.
#pragma once

#include "cuda/attention_warp.cuh"

namespace kv::cuda {

template <DType kType, int kDim>
struct PrefillCta {
  static constexpr int kWarpRows = max_warp_rows(kDim), kKeys = prefill_tile_keys(kDim);
  using Attention = WarpAttention<kType, kDim, kWarpRows, kKeys, false>;

  union Shared {
    struct {
      typename Attention::Tile ring[kPrefillStages];
      uint4 queries[kPrefillWarps][Attention::kStrips][Attention::kSteps][32];
    } inputs;
    RowSums<kWarpRows, kDim> sums[kPrefillWarps];
  };
};

template <DType kType, int kDim>
__global__ void __launch_bounds__(kPrefillWarps * 32, 2)
    attention_prefill(const __grid_constant__ TensorParams params) {
  using Cta = PrefillCta<kType, kDim>;
  using Attention = typename Cta::Attention;
  constexpr int kKeys = Cta::kKeys, kWarpKeys = kKeys / kPrefillWarps, kWarpRows = Cta::kWarpRows;
  static_assert(kPrefillStages == 2);
  const AttentionProblem& problem = params.problem;
  admit_next_kernel();
  TileWork work = find_tile(params, kPrefillWarps * kWarpRows, kKeys, params.config.warp_rows);
  if (work.tile.num_rows == 0) return;

  auto& shared = *dynamic_shared<typename Cta::Shared>();
  int lane = threadIdx.x % 32, warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0),
      first_row = warp * kWarpKeys;
  RowTile rows = problem.narrow(work.tile, warp * kWarpRows, kWarpRows);
  TileLoader<kWarpKeys> loader(params, rows, work.keys.end);
  TableEntry entry = loader.look_up(work.keys.begin + first_row);
  Attention attention(params, rows);
  auto& own_queries = shared.inputs.queries[warp];
  {
    typename Attention::Queries queries;
    attention.load_queries(rows, queries);
#pragma unroll
    for (int i = 0; i < Attention::kStrips * Attention::kSteps; ++i) {
      int strip = i / Attention::kSteps, step = i % Attention::kSteps;
      own_queries[strip][step][lane] = queries[strip][step];
    }
  }

  bool widens = is_8bit(params.cache_dtype);
  int own_end = problem.keys_of(rows).end, stage = 0;
  // The first round only loads.
#pragma unroll 1
  for (int key = work.keys.begin - kKeys; key < work.keys.end; key += kKeys, stage ^= 1) {
    auto &tile = shared.inputs.ring[stage], &next_tile = shared.inputs.ring[stage ^ 1];
    int ahead = key + kKeys;
    if (ahead < work.keys.end) {
      if (widens)
        loader.template load<kDim, 1>(next_tile, first_row, ahead + first_row, entry);
      else
        loader.template load<kDim, 2>(next_tile, first_row, ahead + first_row, entry);
      entry = loader.look_up(ahead + kKeys + first_row);
    }
    commit_copies();
    if (key >= work.keys.begin && key < own_end) {
      attention.attend(tile, key, rows, [&](int strip, int step) { return own_queries[strip][step][lane]; });
    }
    await_copies<0>();
    if (widens && ahead < work.keys.end) {
      __syncwarp();
      widen_rows<kType, kWarpKeys>(params, next_tile, first_row);
    }
    __syncthreads();
  }

  attention.stash(rows, shared.sums[warp]);
  __syncwarp();
  auto sums_of = [&](int) -> const auto& { return shared.sums[warp]; };
  store_rows<kDim>(params, rows, work.slot, warp * kWarpRows, sums_of, 1, lane, 32);
}

template <DType kType, int kDim>
void launch_prefill_shape(const Launch& launch, const TensorParams& params) {
  Grid grid{unsigned(params.workers * params.problem.num_kv_heads), kPrefillWarps * 32,
            sizeof(typename PrefillCta<kType, kDim>::Shared)};
  launch_kernel(launch, attention_prefill<kType, kDim>, grid, params);
}

template <DType kType>
void launch_prefill(const Launch& launch, const TensorParams& params, int dim) {
  if (dim == 256) return launch_prefill_shape<kType, 256>(launch, params);
  if (dim == 128) return launch_prefill_shape<kType, 128>(launch, params);
  launch_prefill_shape<kType, 64>(launch, params);
}

}  // namespace kv::cuda
