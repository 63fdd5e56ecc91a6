// Attention for sequences of few rows, where reading the cache is all the work.
//
// A CTA is one worker for a few KV heads, with a team of warps for each. Every warp holds all of a sequence's
// rows, and streams its turn of the key tiles through a ring of its own. Of the CTAs that share a sequence,
// the last to finish merges their splits.
#pragma once

#include "attention/cuda/arrivals.cuh"
#include "attention/cuda/sm80/shares.cuh"
#include "attention/cuda/sm80/warp_attention.cuh"

namespace kv::cuda {

template <DType kCache, int kDim, int kRows>
struct DecodeWarp {
  static constexpr int kBits = kCache == kE2M1 ? 4 : 8 * bytes_of(kCache);
  static constexpr int kKeys = decode_ring(kDim, kRows, kBits).tile_keys;
  static constexpr int kStages = decode_ring(kDim, kRows, kBits).stages;
  using Attention = WarpAttention<kBits == 16 ? kCache : kFloat16, kDim, kRows, kKeys, kBits>;

  union Shared {
    struct {
      typename Attention::Tile tiles[kStages];
      TableEntries entries[kStages];  // for the tile that each stage takes next
    } ring;
    PartialRows<kRows, kDim> acc;
  };
  static_assert(sizeof(Shared) == decode_ring(kDim, kRows, kBits).bytes);

  // Of every `stride` keys, takes the tile that starts `offset` keys in. Leaves the sums in `shared`.
  static __device__ __forceinline__ void run(const TensorParams& params, const RowTile& rows, KeyRange keys,
                                             int offset, int stride, Shared& shared) {
    TileLoader<kKeys> loader(params, rows, keys.end);
    int begin = keys.begin + offset, lap = kStages * stride;
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage)
      loader.look_up(shared.ring.entries[stage], begin + stage * stride);
    cp_async_commit();
    Attention attention(params, rows);
    typename Attention::Queries queries;
    attention.load_queries(rows, queries);
    cp_async_wait<0>();

    // The first lap only fills the ring. One loop for both keeps the code, and so a cold start, short.
    int stage = 0;
#pragma unroll 1
    for (int key = begin - lap; key - offset < keys.end; key += stride) {
      // Warps that keep in step read neighbouring memory together.
      if (stage == 0) __syncthreads();
      auto& tile = shared.ring.tiles[stage];
      if (key >= begin && key < keys.end) {
        if (key == begin) attention.match_queries(queries);
        cp_async_wait<kStages - 1>();
        __syncwarp();
        attention.attend(tile, key, rows, [&](int strip, int step) { return queries[strip][step]; });
        __syncwarp();
      }
      if (key + lap < keys.end) {
        TableEntries& entries = shared.ring.entries[stage];
        if (rarely(params.problem.has_masks) && !attention.common.covers(key + lap, kKeys))
          loader.drop_unseen(params.problem, rows, key + lap, entries);
        loader.template load<kDim, kBits>(tile, 0, key + lap, entries, params.config.evicts_first);
        loader.look_up(entries, key + 2 * lap);
      }
      cp_async_commit();
      stage = stage == kStages - 1 ? 0 : stage + 1;
    }
    attention.stash(rows, shared.acc);
  }
};

template <DType kCache>
using DecodeParams = std::conditional_t<kCache == kE2M1, Nvfp4Params, TensorParams>;

template <DType kCache, int kDim, int kRows>
__global__ void __launch_bounds__(kMaxDecodeWarps * 32, 1)
    attention_decode(const __grid_constant__ DecodeParams<kCache> params) {
  using Warp = DecodeWarp<kCache, kDim, kRows>;
  const DecodeConfig& config = params.config;
  const Workspace& workspace = params.workspace;
  int warp = warp_uniform(threadIdx.x / 32), team_warps = 1 << config.team_shift,
      member = warp & (team_warps - 1);
  uint32_t worker = blockIdx.x, column = config.columns.take_digit(worker);
  int kv_head = (column * config.warps + warp) >> config.team_shift;
  int thread = member * 32 + threadIdx.x % 32, num_threads = team_warps * 32;
  auto* team = dynamic_shared<typename Warp::Shared>() + (warp - member);

  prefetch_indices(params, worker, kv_head);
  const uint64_t ticket = threadIdx.x == 0 ? take_ticket(workspace) : 0;
  const Entries entries(params);
  for (Share share = find_share(params, entries, worker, kv_head); share.has_more();) {
    // Attend to this worker's piece of the next entry.
    RowTile rows = entries.rows<true>(share.entry, kv_head, params.faults);
    KeyRange keys = entries.keys<true>(rows);
    int granules = granules_in(config, keys);
    Piece piece = share.take(config, granules, cost_of(config, rows, granules));
    if (rows.num_rows == 0 || (piece.skip > 0 && piece.skip >= granules)) continue;
    int granules_after = max(granules - piece.skip - piece.take, 0);
    if (granules_after) keys.end = keys.begin + ((piece.skip + piece.take) << config.granule_shift);
    keys.begin += piece.skip << config.granule_shift;
    Warp::run(params, rows, keys, member * Warp::kKeys, team_warps * Warp::kKeys, team[member]);

    // Join the team's warps, into the result or a partial.
    const SharedEntry shared(params, piece, granules_after, worker, kv_head);
    Arrival arrival;
    if (shared.num_splits > 1 && threadIdx.x == 0)
      arrival.open(workspace, column * params.workers + shared.first_worker);
    __syncthreads();
    Splits of_team = Splits::of_warps<typename Warp::Shared>(team->acc, team_warps);
    store_rows<kDim, kMaxDecodeWarps>(params, rows, of_team, {shared.own_partial}, thread, num_threads);

    // The last worker to arrive joins all the partials.
    if (shared.num_splits > 1) {
      arrival.claim(launch_tag(workspace, ticket));
      __syncthreads();
      if (__syncthreads_or(threadIdx.x == 0 && arrival.is_last(shared.num_splits))) {
        Splits of_workers =
            Splits::of_partials(workspace, shared.first_partial, shared.base_partial, shared.num_splits);
        store_rows<kDim, kMostRunsInFlight>(params, rows, of_workers, {}, thread, num_threads);
      }
    }
    __syncthreads();
  }
  if (entries.are_row_tiles() && blockIdx.x == 0) report_bad_offsets(params, threadIdx.x, blockDim.x);
}

template <DType kCache, int kDim, int kRows>
void launch_decode_shape(const Launch& launch, const DecodeParams<kCache>& params) {
  const DecodeConfig& config = params.config;
  size_t shared_bytes = config.warps * sizeof(typename DecodeWarp<kCache, kDim, kRows>::Shared);
  Grid grid{params.workers * config.columns.value, config.warps * 32u, shared_bytes};
  launch_kernel(launch, kernel<attention_decode<kCache, kDim, kRows>>(), grid, params);
}

template <DType kCache>
void launch_decode(const Launch& launch, const TensorParams& params, int dim) {
  bool one_strip = params.config.warp_rows == 16;
  if (dim == 256) return launch_decode_shape<kCache, 256, 16>(launch, params);
  if (dim == 128 && one_strip) return launch_decode_shape<kCache, 128, 16>(launch, params);
  if (dim == 128) return launch_decode_shape<kCache, 128, 32>(launch, params);
  if (one_strip) return launch_decode_shape<kCache, 64, 16>(launch, params);
  launch_decode_shape<kCache, 64, 32>(launch, params);
}

}  // namespace kv::cuda
