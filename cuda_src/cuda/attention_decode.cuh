// Attention for sequences of few rows, where reading the cache is all the work.
//
// The sequences' keys are laid end to end, and each worker takes an equal stretch, so that any mix of lengths
// keeps all SMs busy. A CTA is one worker for a few KV heads, with a team of warps for each. Every warp holds
// all of a sequence's rows, and streams its turn of the key tiles through a ring of its own: warps meet only
// at the end of a sequence.
#pragma once

#include "cuda/attention_warp.cuh"

namespace kv::cuda {

// Where a worker's stretch starts, and its length, in granules.
struct Stretch {
  int index, skip, quota;
};

// A sequence with too many rows is the prefill kernel's, and has none here.
__device__ __forceinline__ RowTile decode_rows(const TensorParams& params, int index, int kv_head) {
  RowTile rows = params.problem.rows_of(index, kv_head, params.faults);
  if (rows.num_rows > params.config.warp_rows) rows.num_rows = 0;
  return rows;
}

__device__ __forceinline__ int granules_in(const TensorParams& params, KeyRange keys) {
  int granule_keys = params.config.granule_keys;
  return (keys.size() + granule_keys - 1) >> (__ffs(granule_keys) - 1);
}

// Every warp works this out for itself, 32 sequences at a time: that is quicker than a launch or a barrier.
__device__ __forceinline__ Stretch find_stretch(const TensorParams& params, int worker, int kv_head) {
  int lane = threadIdx.x % 32, count = params.problem.num_sequences();
  auto cost_of = [&](int index) {
    if (index >= count) return 0;
    return granules_in(params, params.problem.keys_of(decode_rows(params, index, kv_head))) +
           params.config.start_cost;
  };
  // Lane i adds up a run of sequences; the run that holds the start is then divided in the same way.
  Stretch stretch = {0, 0, 0};
  for (int span = count; span > 1 || stretch.quota == 0;) {
    int run = ceil_div(span, 32), own = 0;
#pragma unroll 1
    for (int i = lane * run; i < min(span, (lane + 1) * run); ++i) own += cost_of(stretch.index + i);
    int through = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      int earlier = __shfl_up_sync(kWholeWarp, through, distance);
      if (lane >= distance) through += earlier;
    }
    if (stretch.quota == 0) {
      int total = __shfl_sync(kWholeWarp, through, 31);
      stretch.quota = max(ceil_div(total, params.workers), params.config.min_quota);
      stretch.skip = worker * stretch.quota;
    }
    int passed = __popc(__ballot_sync(kWholeWarp, through <= stretch.skip));
    if (passed == 32) return {count, 0, stretch.quota};
    stretch.skip -= __shfl_sync(kWholeWarp, through - own, passed);
    stretch.index += passed * run;
    span = min(run, span - passed * run);
  }
  return stretch;
}

template <DType kCache, int kDim, int kRows>
struct DecodeWarp {
  static constexpr bool kBytes = is_8bit(kCache);
  static constexpr int kItemsize = bytes_of(kCache);
  static constexpr int kKeys = decode_ring(kDim, kRows, kItemsize).tile_keys;
  static constexpr int kStages = decode_ring(kDim, kRows, kItemsize).stages;
  using Attention = WarpAttention<kBytes ? kFloat16 : kCache, kDim, kRows, kKeys, kBytes>;

  union Shared {
    typename Attention::Tile ring[kStages];
    RowSums<kRows, kDim> sums;
  };
  static_assert(sizeof(Shared) == decode_ring(kDim, kRows, kItemsize).bytes);

  // Takes the tiles of `keys` that start `stride` apart, and leaves the sums in `shared`.
  static __device__ __forceinline__ void run(const TensorParams& params, const RowTile& rows, KeyRange keys,
                                             int stride, Shared& shared) {
    TileLoader<kKeys> loader(params, rows, keys.end);
    TableEntry entry = loader.look_up(keys.begin), next_entry = loader.look_up(keys.begin + stride);
    Attention attention(params, rows);
    typename Attention::Queries queries;
    attention.load_queries(rows, queries);

    // The first rounds only fill the ring. One loop for both keeps the code, and so a cold start, short.
    int stage = 0;
#pragma unroll 1
    for (int key = keys.begin - (kStages - 1) * stride; key < keys.end; key += stride) {
      int ahead = key + (kStages - 1) * stride;
      if (ahead < keys.end) {
        loader.template load<kDim, kItemsize>(shared.ring[stage], 0, ahead, entry,
                                              params.config.evicts_first);
        entry = next_entry;
        next_entry = loader.look_up(ahead + 2 * stride);
      }
      commit_copies();
      stage = stage == kStages - 1 ? 0 : stage + 1;
      if (key < keys.begin) continue;
      if (kBytes && key == keys.begin && params.problem.dtype == kBFloat16) attention.narrow_queries(queries);
      await_copies<kStages - 1>();
      __syncwarp();
      attention.attend(shared.ring[stage], key, rows,
                       [&](int strip, int step) { return queries[strip][step]; });
      __syncwarp();
    }
    attention.stash(rows, shared.sums);
  }
};

template <DType kCache, int kDim, int kRows>
__global__ void __launch_bounds__(kMaxDecodeWarps * 32, 1)
    attention_decode(const __grid_constant__ TensorParams params) {
  using Warp = DecodeWarp<kCache, kDim, kRows>;
  const AttentionProblem& problem = params.problem;
  const DecodeConfig& config = params.config;
  admit_next_kernel();

  // The shuffle tells the compiler that all that follows from it is the same across the warp.
  int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  int team_warps = 1 << config.team_shift, member = warp & (team_warps - 1);
  int cta_heads = config.warps >> config.team_shift, columns = problem.num_kv_heads / cta_heads;
  int worker = blockIdx.x / columns, kv_head = blockIdx.x % columns * cta_heads + (warp >> config.team_shift);
  int thread = member * 32 + threadIdx.x % 32, record = kv_head * params.workers + worker;
  auto* team = dynamic_shared<typename Warp::Shared>() + (warp - member);
  auto meet = [&] { team_warps > 1 ? __syncthreads() : __syncwarp(); };
  if (params.partials.records && thread == 0) params.partials.records[record].num_parts = 0;

  Stretch stretch =
      params.splits ? Stretch{worker / params.splits, 0, 1} : find_stretch(params, worker, kv_head);
  for (int left = stretch.quota; left > 0 && stretch.index < problem.num_sequences(); ++stretch.index) {
    RowTile rows = decode_rows(params, stretch.index, kv_head);
    KeyRange keys = problem.keys_of(rows);
    int cost = granules_in(params, keys) + config.start_cost;
    if (params.splits) {
      left = stretch.quota = max(ceil_div(cost - config.start_cost, params.splits), 1);
      cost = left * params.splits;
      stretch.skip = worker % params.splits * left;
    }
    int skip = stretch.skip, take = min(cost - skip, left);
    left -= take;
    stretch.skip = 0;
    if (rows.num_rows == 0) continue;

    int slot = take == cost ? kNoSlot : record;
    if (take < cost && skip == 0) {
      if (!params.splits) slot += problem.num_kv_heads * params.workers;
      if (thread == 0)
        params.partials.records[record] = {rows, 1 + ceil_div(cost - take, stretch.quota), slot};
    }
    keys = keys.slice(int64_t(skip) * config.granule_keys, int64_t(take) * config.granule_keys);
    Warp::run(params, rows, {keys.begin + member * Warp::kKeys, keys.end}, team_warps * Warp::kKeys,
              team[member]);
    meet();
    auto sums_of = [&](int part) -> const auto& { return team[part].sums; };
    store_rows<kDim>(params, rows, slot, 0, sums_of, team_warps, thread, team_warps * 32);
    meet();
  }
}

template <DType kCache, int kDim, int kRows>
void launch_decode_shape(const Launch& launch, const TensorParams& params) {
  const DecodeConfig& config = params.config;
  unsigned columns = params.problem.num_kv_heads / (config.warps >> config.team_shift);
  size_t shared_bytes = config.warps * sizeof(typename DecodeWarp<kCache, kDim, kRows>::Shared);
  Grid grid{params.workers * columns, config.warps * 32u, shared_bytes};
  launch_kernel(launch, attention_decode<kCache, kDim, kRows>, grid, params);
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
