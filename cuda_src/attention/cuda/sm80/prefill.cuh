// Attention for sequences of many rows, where the matrix products are the work.
//
// A CTA takes one tile of packed rows of one KV head. Each warp has its own rows, and loads its share of
// every key tile, which all of them then read: on Hopper as one warpgroup, elsewhere each for itself. Queries
// wait in shared memory. An 8-bit cache is widened to the queries' type once for the whole CTA.
#pragma once

#include "attention/cuda/sm80/warp_attention.cuh"

namespace kv::cuda {

template <DType kType, int kDim>
struct PrefillCta {
  static constexpr int kWarpRows = max_warp_rows(kDim), kKeys = prefill_tile_keys(kDim);
  using Attention = WarpAttention<kType, kDim, kWarpRows, kKeys, 16>;

  using QueryPanels = Panels<2 * kDim, kPrefillWarps * kWarpRows>;

  // A warpgroup's products swizzle by the address, in runs of eight rows.
  struct alignas(8 * kPanelRowBytes) Stage {
    typename Attention::Tile tile;
  };
  union Shared {
    struct {
      Stage ring[kPrefillStages];
      char queries[kPrefillWarps * kWarpRows * 2 * kDim];
      TableEntries entries[kPrefillWarps];
    } inputs;
    PartialRows<kWarpRows, kDim> acc[kPrefillWarps];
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
  launch_dependents();
  TileWork work = find_tile(params, kPrefillWarps * kWarpRows, kKeys, params.config.warp_rows);
  if (work.tile.num_rows == 0) return;

  auto& shared = *dynamic_shared<typename Cta::Shared>();
  int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0),
      first_row = warp * kWarpKeys;
  RowTile rows = problem.narrow(work.tile, warp * kWarpRows, kWarpRows);
  TileLoader<kWarpKeys> loader(params, rows, work.keys.end);
  TableEntries& entries = shared.inputs.entries[warp];
  loader.look_up(entries, work.keys.begin + first_row);
  cp_async_commit();

  // Put the queries in shared memory, while the first table entries arrive.
  Attention attention(params, rows);
  auto query_address = [&](int strip, int step) {
    uint32_t first =
        Cta::QueryPanels::address(shared_address(shared.inputs.queries), 16 * warp + lane % 16, lane / 16);
    return Cta::QueryPanels::advance(first, 2 * step) + strip * 64 * kPanelRowBytes;
  };
  {
    typename Attention::Queries queries;
    attention.load_queries(rows, queries);
#pragma unroll
    for (int i = 0; i < Attention::kStrips * Attention::kSteps; ++i) {
      int strip = i / Attention::kSteps, step = i % Attention::kSteps;
      uint4 q = queries[strip][step];
      auto pair = [&](int half, int chunk) -> uint32_t& {
        int row = 64 * strip + 16 * warp + 8 * half + lane / 4;
        return reinterpret_cast<uint32_t*>(shared.inputs.queries +
                                           Cta::QueryPanels::address(0, row, 2 * step + chunk))[lane % 4];
      };
      pair(0, 0) = q.x;
      pair(1, 0) = q.y;
      pair(0, 1) = q.z;
      pair(1, 1) = q.w;
    }
  }

  const KeyRange sure = rarely(problem.has_masks) ? surely_seen(problem, work.tile) : KeyRange{};
  cp_async_wait<0>();
  bool widens = is_8bit(params.format.dtype);
  int stage = 0;
  // The first round only loads.
#pragma unroll 1
  for (int key = work.keys.begin - kKeys; key < work.keys.end; key += kKeys, stage ^= 1) {
    auto &tile = shared.inputs.ring[stage].tile, &next_tile = shared.inputs.ring[stage ^ 1].tile;
    int ahead = key + kKeys;
    if (ahead < work.keys.end) {
      if (rarely(problem.has_masks) && !sure.covers(ahead + first_row, kWarpKeys))
        loader.drop_unseen(problem, work.tile, ahead + first_row, entries);
      if (widens)
        loader.template load<kDim, 8>(next_tile, first_row, ahead + first_row, entries);
      else
        loader.template load<kDim, 16>(next_tile, first_row, ahead + first_row, entries);
      loader.look_up(entries, ahead + kKeys + first_row);
    }
    cp_async_commit();
    if constexpr (kHasWgmma) {
      if (key >= work.keys.begin)
        attention.attend_as_warpgroup(tile, key, rows, shared_address(shared.inputs.queries));
    } else if (key >= work.keys.begin && key < problem.keys_of(rows).end) {
      attention.attend(tile, key, rows,
                       [&](int strip, int step) { return ldmatrix_x4<false>(query_address(strip, step)); });
    }
    cp_async_wait<0>();
    if (widens && ahead < work.keys.end) {
      __syncwarp();
      widen_rows<kType, kWarpKeys>(params, next_tile, first_row);
    }
    fence_proxy_async();
    __syncthreads();
  }

  // Pass the fragments through shared memory, so that rows are stored whole.
  attention.stash(rows, shared.acc[warp]);
  __syncwarp();
  Splits own = Splits::of_warps<decltype(shared.acc[0])>(shared.acc[warp], 1);
  store_rows<kDim, 1>(params, rows, own, {work.partial, warp * kWarpRows}, lane, 32);
}

template <DType kType, int kDim>
void launch_prefill_shape(const Launch& launch, const TensorParams& params) {
  static_assert(sizeof(typename PrefillCta<kType, kDim>::Shared) <= kLeastSharedBytes);
  Grid grid{unsigned(params.workers * params.problem.num_kv_heads), kPrefillWarps * 32,
            sizeof(typename PrefillCta<kType, kDim>::Shared)};
  launch_kernel(launch, kernel<attention_prefill<kType, kDim>>(), grid, params);
}

template <DType kType>
void launch_prefill(const Launch& launch, const TensorParams& params, int dim) {
  if (dim == 256) return launch_prefill_shape<kType, 256>(launch, params);
  if (dim == 128) return launch_prefill_shape<kType, 128>(launch, params);
  launch_prefill_shape<kType, 64>(launch, params);
}

}  // namespace kv::cuda
