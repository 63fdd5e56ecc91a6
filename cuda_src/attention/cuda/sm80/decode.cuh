// Attention for sequences of few rows, where reading the cache is all the work.
//
// A CTA is one worker for a few KV heads, with a team of warps for each. Every warp holds all of a sequence's
// rows, and streams its turn of the key tiles through a ring of its own. The CTAs that share a sequence leave
// partials, and then join them together.
#pragma once

#include "attention/cuda/head_start.cuh"
#include "attention/cuda/sm80/join.cuh"
#include "attention/cuda/sm80/meeting.cuh"
#include "attention/cuda/sm80/queries.cuh"
#include "attention/cuda/sm80/shares.cuh"
#include "attention/cuda/sm80/warp_attention.cuh"

namespace kv::cuda {

// One warp's part in a piece of an entry.
template <DType kCache, int kDim, int kRows>
class DecodeWarp {
  static constexpr int kBits = kCache == kE2M1 ? 4 : 8 * bytes_of(kCache);
  static constexpr int kKeys = decode_ring(kDim, kRows, kBits).tile_keys;
  static constexpr int kStages = decode_ring(kDim, kRows, kBits).stages;
  using Attention = WarpAttention<kBits == 16 ? kCache : kFloat16, kDim, kRows, kKeys, kBits>;
  using Queries = TeamQueries<kDim, kRows, kBits>;

 public:
  union Shared {
    struct {
      typename Attention::Tile tiles[kStages];
      TableEntries entries[kStages];  // for the tile that each stage takes next
    } ring;
    PartialRows<kRows, kDim> acc;
  };
  static_assert(sizeof(Shared) == decode_ring(kDim, kRows, kBits).bytes);
  static_assert(sizeof(Shared::acc) == kRows * decode_row_floats(kDim) * sizeof(float));

  // Asks for the first table entries and the queries.
  __device__ __forceinline__ DecodeWarp(const TensorParams& params, const Entry& piece, Shared* team,
                                        int member, int team_warps)
      : params_(params),
        rows_(piece.rows),
        end_(piece.keys.end),
        offset_(member * kKeys),
        begin_(piece.keys.begin + offset_),
        stride_(team_warps * kKeys),
        shared_(team[member]),
        queries_address_(shared_address(&team->ring.tiles[1])),
        loader_(params, piece.rows, piece.keys.end) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage)
      loader_.look_up(shared_.ring.entries[stage], begin_ + stage * stride_);
    cp_async_commit();
    Queries::copy(params.problem, rows_, queries_address_, member, team_warps);
    cp_async_commit();
  }

  // The whole CTA calls this. It leaves the sums in the warp's `acc`, and calls the two visitors before and
  // after the team's last turn of tiles.
  template <class Before, class After>
  __device__ __forceinline__ void run(Before before_last, After after_last) {
    // Nothing that the first keys don't need comes before them.
    typename Attention::Queries queries;
    fill_ring(queries);
    Attention attention(params_, rows_);
    if (kBits != 4) attention.match_queries(queries);

    int stage = 0;
#pragma unroll 1
    for (int key = begin_; key - offset_ < end_; key += stride_) {
      // Warps that keep in step read neighbouring memory together. Four bits are bound by arithmetic instead.
      if (kBits != 4 && stage == 0 && key != begin_) __syncthreads();
      if (key - offset_ + stride_ >= end_) before_last();
      if (key < end_) {
        // Before the loop, ptxas would spill for this.
        if (kBits == 4 && key == begin_) attention.match_queries(queries);
        cp_async_wait<kStages - 1>();
        __syncwarp();
        attention.attend(shared_.ring.tiles[stage], key, rows_,
                         [&](int strip, int step) { return queries[strip][step]; });
        __syncwarp();
      }
      fill_stage(stage, key + kStages * stride_, attention.common);
      stage = stage == kStages - 1 ? 0 : stage + 1;
    }
    after_last();
    attention.stash(rows_, shared_.acc);
  }

 private:
  // `common` are the keys that all rows see. They count only with masks.
  __device__ __forceinline__ void fill_stage(int stage, int key, KeyRange common) {
    if (key < end_) {
      TableEntries& entries = shared_.ring.entries[stage];
      if (rarely(params_.problem.has_masks) && !common.covers(key, kKeys))
        loader_.drop_unseen(params_.problem, rows_, key, entries);
      loader_.template load<kDim, kBits>(shared_.ring.tiles[stage], 0, key, entries,
                                         params_.config.evicts_first);
      loader_.look_up(entries, key + kStages * stride_);
    }
    cp_async_commit();
  }

  // The queries pass through the later stages of the team's first ring.
  __device__ __forceinline__ void fill_ring(typename Attention::Queries& queries) {
    static_assert(Queries::kBytes <= (kStages - 1) * sizeof(typename Attention::Tile));
    const KeyRange common =
        rarely(params_.problem.has_masks) ? Attention::common_keys(params_.problem, rows_) : KeyRange{};
    cp_async_wait<1>();
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      if (stage == 1) {
        cp_async_wait<1>();
        __syncthreads();
        Queries::read(rows_, queries_address_, queries);
        __syncthreads();
      }
      fill_stage(stage, begin_ + stage * stride_, common);
    }
  }

  const TensorParams& params_;
  const RowTile rows_;
  const int end_;
  const int offset_, begin_, stride_;  // of every `stride_` keys, it takes the tile that starts `offset_` in
  Shared& shared_;
  const uint32_t queries_address_;
  const TileLoader<kKeys> loader_;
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
  int kv_head = (column * config.warps + warp) >> config.team_shift, thread = member * 32 + threadIdx.x % 32;
  auto* team = dynamic_shared<typename Warp::Shared>() + (warp - member);
  __shared__ Slices slices;

  // Start what is sure to be read on its way, and find this worker's share.
  FirstKey first_key(params);
  prefetch_indices(params, worker, kv_head);
  const uint64_t ticket = threadIdx.x == blockDim.x - 32 ? take_ticket(workspace) : 0;
  prefetch_query(params);
  first_key.prefetch();
  Entries<kRows> entries(params);
  for (Share share = find_share(params, entries, worker, kv_head); share.has_more();) {
    // Find its piece of the next entry.
    Entry entry = entries.template at<true>(share.entry, kv_head, params.faults);
    const RowTile& rows = entry.rows;
    KeyRange& keys = entry.keys;
    int granules = granules_in(config, keys);
    Piece piece = share.take(config, granules, rows.num_rows);
    if (rows.num_rows == 0 || (piece.skip > 0 && piece.skip >= granules)) continue;
    int granules_after = max(granules - piece.skip - piece.take, 0);
    if (granules_after) keys.end = keys.begin + ((piece.skip + piece.take) << config.granule_shift);
    keys.begin += piece.skip << config.granule_shift;

    // Attend to it. If others have pieces too, the last warp meets them meanwhile.
    Warp own(params, entry, team, member, team_warps);
    const bool is_shared = piece.skip || granules_after, meets = is_shared && warp == config.warps - 1;
    SharedEntry shared;
    Meeting meeting(workspace);
    if (is_shared) {
      shared.find(params, piece, granules_after, worker, kv_head);
      if (meets) meeting.open(column * params.workers + shared.first_worker);
      blank_partial<kDim>(workspace, shared.own_partial, rows.num_rows, thread, team_warps * 32);
    }
    auto arrive = [&] {
      if (meets) meeting.arrive(launch_tag(workspace, ticket));
    };
    auto look = [&] {
      if (meets) meeting.look();
    };
    own.run(arrive, look);

    // Join the team's warps, into the results or a partial.
    const Joiners joiners(config, shared, share.is_even);
    if (meets)
      slices = meeting.slices(shared.num_splits, joiners.has_slice(),
                              piece.quota * (config.warps >> config.team_shift));
    __syncthreads();
    join_team<kDim>(params, rows, team, team_warps, shared.own_partial, thread);

    // Join some slices of the partials. The last warps have had the least to do, and come first.
    const Slices taken = is_shared ? Slices(warp_uniform(int(slices))) : Slices::kNone;
    if (taken != Slices::kNone) {
      const int ctas = taken == Slices::kAll ? 1 : joiners.count,
                slice = taken == Slices::kAll ? 0 : joiners.slice;
      __syncwarp();
      join_partials<kDim>(
          params, rows,
          {shared.first_partial, shared.base_partial, shared.num_splits, joiners.most * team_warps,
           (team_warps - 1 - member) * ctas + slice, team_warps * ctas});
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
