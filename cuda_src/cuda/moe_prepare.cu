// A stable counting sort of routes by expert.
//
// The routes are cut into tiles of consecutive routes, one for each CTA, and a tile into strips, one for each
// warp. A route's row is its expert's first row, plus that expert's routes in earlier tiles, in earlier strips
// and earlier in its own strip. Atomics only ever count, so their order decides nothing.
//
// For a small batch each CTA counts the other tiles itself, which beats a second launch; many CTAs still pay,
// as one SM is slow at scattered stores. For a large batch count_tiles runs first.
#include <algorithm>

#include "core/knob.h"
#include "cuda/launch.cuh"
#include "cuda/memory.h"
#include "cuda/moe.h"
#include "cuda/scan.cuh"

namespace kv::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMinThreads = 256;
constexpr int64_t kOneLaunchRoutes = 8192;
constexpr int64_t kMaxTiles = 64;           // each CTA reads the counts of every tile
constexpr int64_t kMinTileRoutes = 256;
constexpr int64_t kMaxCounters = 16384;     // strips * experts, past which fewer strips are faster
constexpr int kSpilledStrips = 2;           // where the counters don't fit in shared memory
constexpr int64_t kPaddingRowsPerCta = 1024;
constexpr int kBatch = 4;                   // loads in flight in each thread

struct Routes {
  IndexTable<2> ids;
  IndexTable<1> expert_map;  // its data is null without one
  Divisor topk;
  uint32_t count, id_limit, num_experts;
  uint32_t tile_routes;
  FaultSink faults;

  __device__ __forceinline__ int64_t id_of(uint32_t route, uint32_t end) const {
    if (route >= end) return -1;
    uint32_t choice = topk.take_digit(route);
    return ids.load(route, choice);
  }

  // The local expert, or -1. Many CTAs may count a route, but only the one that places it reports it.
  template <bool kReports>
  __device__ __forceinline__ int32_t expert_of(int64_t id) const {
    int32_t expert = within<kReports>(id, id_limit);
    return expert_map.data && expert >= 0 ? within<kReports>(expert_map.load(expert), num_experts) : expert;
  }

  template <bool kReports>
  __device__ __forceinline__ int32_t within(int64_t id, uint32_t limit) const {
    if constexpr (kReports) return faults.checked(kBadExpertId, id, limit);
    return uint64_t(id) < limit ? int32_t(id) : -1;
  }

  __device__ __forceinline__ uint32_t tile_start(uint32_t tile) const {
    return uint32_t(min(uint64_t(tile) * tile_routes, uint64_t(count)));
  }

  // The CTA's threads call visit(route, expert) for each route in [begin, end) that has an expert.
  template <class Visit>
  __device__ __forceinline__ void for_each(uint32_t begin, uint32_t end, Visit visit) const {
    for (uint32_t first = begin + threadIdx.x; first < end; first += kBatch * blockDim.x) {
      int64_t batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = id_of(first + i * blockDim.x, end);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = expert_of<false>(batch[i]);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (batch[i] >= 0) visit(first + i * blockDim.x, uint32_t(batch[i]));
      }
    }
  }
};

struct Sort {
  Routes routes;
  RoutingWriter writer;
  uint32_t num_rows, num_tiles, num_strips;
  Divisor strip_routes;
  uint32_t* tile_counts;       // [tiles, experts], or null if each CTA counts for itself
  uint32_t* spilled_counters;  // [CTAs, strips + 2, experts], where shared memory is too small
  int expert_bits;
};

// One CTA for each tile; its threads stride over the tile's routes.
template <bool kShared>
__global__ void __launch_bounds__(kMaxThreads) count_tiles(const Routes routes, uint32_t* tile_counts) {
  extern __shared__ uint32_t shared_words[];
  uint32_t* result = tile_counts + size_t(blockIdx.x) * routes.num_experts;
  uint32_t* counts = kShared ? shared_words : result;
  await_inputs();
  admit_next_kernel();
  for (uint32_t expert = threadIdx.x; expert < routes.num_experts; expert += blockDim.x) counts[expert] = 0;
  __syncthreads();
  routes.for_each(routes.tile_start(blockIdx.x), routes.tile_start(blockIdx.x + 1),
                  [&](uint32_t, uint32_t expert) { atomicAdd(&counts[expert], 1); });
  if constexpr (kShared) {
    __syncthreads();
    for (uint32_t expert = threadIdx.x; expert < routes.num_experts; expert += blockDim.x) {
      result[expert] = counts[expert];
    }
  }
}

// Adds the counts of earlier and later tiles. With few experts, several threads share each expert's tiles.
__device__ __forceinline__ void add_other_tiles(const Sort& sort, uint32_t* earlier, uint32_t* later) {
  const uint32_t experts = sort.routes.num_experts, sharers = max(blockDim.x / experts, 1u);
  for (uint32_t item = threadIdx.x; item < sharers * experts; item += blockDim.x) {
    const uint32_t expert = item % experts;
    uint32_t before = 0, after = 0;
#pragma unroll 8
    for (uint32_t tile = item / experts; tile < sort.num_tiles; tile += sharers) {
      const uint32_t count = sort.tile_counts[tile * experts + expert];
      before += tile < blockIdx.x ? count : 0;
      after += tile > blockIdx.x ? count : 0;
    }
    atomicAdd(&earlier[expert], before);
    atomicAdd(&later[expert], after);
  }
}

// Turns each strip's count into the first row that it gives to the expert, and the last line of counters
// into the end of the expert's routes. One thread for each expert. Returns the rows in use.
__device__ __forceinline__ uint32_t assign_rows(const Sort& sort, uint32_t* counters) {
  __shared__ uint32_t warp_rows[32], warp_scale_rows[32];
  const RoutingWriter& writer = sort.writer;
  const uint32_t experts = sort.routes.num_experts, lines = sort.num_strips + 2, lane = threadIdx.x % 32;
  const bool writes = blockIdx.x == gridDim.x - 1;  // the last tile is the shortest
  uint32_t used_rows = 0, used_scale_rows = 0;
  for (uint32_t first = 0; first < experts; first += blockDim.x) {
    const uint32_t expert = first + threadIdx.x;
    uint32_t count = 0;
    if (expert < experts) {
#pragma unroll 4
      for (uint32_t line = 0; line < lines; ++line) count += counters[line * experts + expert];
    }
    const uint32_t rows = writer.aligned(count), scale_rows = writer.blockscaled(count);
    const uint32_t rows_end = running_sum(rows, lane), scale_rows_end = running_sum(scale_rows, lane);
    if (lane == 31) warp_rows[threadIdx.x / 32] = rows_end, warp_scale_rows[threadIdx.x / 32] = scale_rows_end;
    __syncthreads();
    const WarpOffset offset = offset_of_warp(warp_rows), scale_offset = offset_of_warp(warp_scale_rows);
    if (expert < experts) {
      const uint32_t first_row = used_rows + offset.before + rows_end - rows;
      uint32_t row = first_row;
      for (uint32_t line = 0; line + 1 < lines; line += kBatch) {
        uint32_t batch[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) batch[i] = counters[min(line + i, lines - 1) * experts + expert];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (line + i < lines) counters[(line + i) * experts + expert] = row;
          row += batch[i];
        }
      }
      counters[(lines - 1) * experts + expert] = first_row + count;
      if (writes) {
        writer.write_offsets(expert, first_row, used_scale_rows + scale_offset.before + scale_rows_end - scale_rows);
        writer.write_count(expert, count);
      }
    }
    used_rows += offset.total;
    used_scale_rows += scale_offset.total;
    __syncthreads();
  }
  if (writes && threadIdx.x == 0) writer.write_offsets(experts, used_rows, used_scale_rows);
  return used_rows;
}

// The lanes whose expert is this lane's.
__device__ __forceinline__ unsigned same_expert(int32_t expert, int bits) {
  if (bits < 0) return __match_any_sync(kAllLanes, expert);
  unsigned peers = __ballot_sync(kAllLanes, expert >= 0);
#pragma unroll 4
  for (int bit = 0; bit < bits; ++bit) {
    const bool set = expert >> bit & 1;
    peers &= __ballot_sync(kAllLanes, set) ^ (set ? 0 : kAllLanes);
  }
  return peers;
}

// One warp takes a strip's routes in order, 32 at a time. `id` is the lane's first.
__device__ __forceinline__ void place_strip(const Sort& sort, uint32_t begin, uint32_t end, int64_t id,
                                            uint32_t* next_rows) {
  const uint32_t lane = threadIdx.x % 32;
  for (uint32_t first = begin; first < end; first += 32) {
    const int32_t expert = sort.routes.expert_of<true>(id);
    id = sort.routes.id_of(first + 32 + lane, end);
    const unsigned peers = same_expert(expert, sort.expert_bits);
    const int rank = lanes_before(peers, lane);
    const uint32_t row = expert < 0 ? ~0u : next_rows[expert] + rank;
    __syncwarp();
    if (expert >= 0 && rank == 0) next_rows[expert] = row + __popc(peers);
    __syncwarp();
    if (first + lane >= end) continue;
    uint32_t token = first + lane, choice = sort.routes.topk.take_digit(token);
    // The bound holds anyway, unless the ids change under the kernel.
    const bool placed = row < sort.num_rows;
    sort.writer.output_permutation.store(placed ? int32_t(row) : -1, token, choice);
    if (placed) sort.writer.write_row(row, token, expert);
  }
}

// The grid's warps stride over the experts' padding, and its threads over the rows not in use.
__device__ __forceinline__ void mark_empty_rows(const Sort& sort, const uint32_t* ends, uint32_t used_rows) {
  const uint32_t thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  if (sort.writer.align.value > 1) {
    for (uint32_t expert = thread / 32; expert < sort.routes.num_experts; expert += threads / 32) {
      const uint32_t end = min(sort.writer.aligned(ends[expert]), sort.num_rows);
      for (uint32_t row = ends[expert] + thread % 32; row < end; row += 32) sort.writer.write_row(row, -1, -1);
    }
  }
  for (uint32_t row = used_rows + thread; row < sort.num_rows; row += threads) sort.writer.write_row(row, -1, -1);
}

// One CTA for each tile, and one warp for each strip; CTAs past the last tile only help with the padding.
// The counters are lines of one word for each expert: earlier tiles, each strip in turn, then later tiles.
template <bool kShared>
__global__ void __launch_bounds__(kMaxThreads) place_routes(const __grid_constant__ Sort sort) {
  extern __shared__ uint32_t shared_words[];
  const Routes& routes = sort.routes;
  const uint32_t experts = routes.num_experts, last_line = sort.num_strips + 1, warp = threadIdx.x / 32;
  const uint32_t num_counters = (last_line + 1) * experts;
  uint32_t* counters = kShared ? shared_words : sort.spilled_counters + size_t(blockIdx.x) * num_counters;
  const uint32_t begin = routes.tile_start(blockIdx.x), end = routes.tile_start(blockIdx.x + 1);
  const uint32_t strip_begin = min(begin + min(warp, sort.num_strips) * sort.strip_routes.value, end);
  const uint32_t strip_end = min(strip_begin + sort.strip_routes.value, end);

  if constexpr (!kShared) await_inputs();
  for (uint32_t i = threadIdx.x; i < num_counters; i += blockDim.x) counters[i] = 0;
  __syncthreads();
  if constexpr (kShared) await_inputs();
  admit_next_kernel();

  const int64_t first_id = routes.id_of(strip_begin + threadIdx.x % 32, strip_end);
  const bool counted = sort.tile_counts;
  if (counted) add_other_tiles(sort, counters, counters + last_line * experts);
  routes.for_each(counted ? begin : 0, counted ? end : routes.count, [&](uint32_t route, uint32_t expert) {
    uint32_t line = route < begin ? 0 : route >= end ? last_line : 1 + sort.strip_routes.quotient(route - begin);
    atomicAdd(&counters[line * experts + expert], 1);
  });
  __syncthreads();

  const uint32_t used_rows = assign_rows(sort, counters);
  if (warp < sort.num_strips) place_strip(sort, strip_begin, strip_end, first_id, counters + (1 + warp) * experts);
  mark_empty_rows(sort, counters + last_line * experts, used_rows);
}

}  // namespace

void moe_prepare(const PrepareJob& job, Launch& launch) {
  const int64_t routes = job.num_routes(), experts = job.num_experts;
  const bool one_launch = routes <= KV_KNOB("MOE_ONE", kOneLaunchRoutes);

  // A tile has at least as many routes as there are experts, so that the counters never outweigh the routes.
  const int64_t least_tile_routes = std::max({int64_t(KV_KNOB("MOE_TILE", kMinTileRoutes)), experts * KV_KNOB("MOE_EX", 1),
                                              ceil_div<int64_t>(routes, KV_KNOB("MOE_TILES", kMaxTiles))});
  const int64_t steps = ceil_div<int64_t>(std::clamp<int64_t>(routes, 1, least_tile_routes), 32);
  const int64_t lines_that_fit = (device_info(launch.device).max_shared_bytes - 1024) / (4 * experts);
  const bool shared = lines_that_fit >= 3;
  const int64_t strips = !shared ? kSpilledStrips
                                 : std::min({steps, int64_t(KV_KNOB("MOE_STRIPS", kMaxThreads / 32)), lines_that_fit - 2,
                                             std::max<int64_t>(kMaxCounters / experts, 4)});
  const int64_t strip_routes = 32 * ceil_div(steps, strips), tile_routes = strips * strip_routes;
  const int64_t tiles = std::max<int64_t>(ceil_div(routes, tile_routes), 1);
  const int64_t helpers = shared ? std::min((job.num_rows() - routes) / kPaddingRowsPerCta, kMaxTiles) : 0;
  const unsigned ctas = unsigned(std::max(tiles, helpers));
  const int64_t wanted_threads = std::max({32 * strips, experts, routes / kBatch});
  const unsigned threads = std::max<unsigned>(32 * strips, KV_KNOB("MOE_THREADS", 32 * ceil_div<int64_t>(std::clamp<int64_t>(wanted_threads, kMinThreads, kMaxThreads), 32)));
  const size_t counter_bytes = 4 * (strips + 2) * experts;

  Routes source{IndexTable<2>(job.topk_ids),
                job.has_expert_map ? IndexTable<1>(job.expert_map) : IndexTable<1>(),
                Divisor::of(routes ? uint32_t(job.topk_ids.shape[1]) : 1),
                uint32_t(routes),
                uint32_t(job.id_limit()),
                uint32_t(experts),
                uint32_t(tile_routes),
                fault_sink(launch)};
  Sort sort{source, RoutingWriter(job), uint32_t(job.num_rows()), uint32_t(tiles), uint32_t(strips),
            Divisor::of(uint32_t(strip_routes))};
  sort.expert_bits = KV_KNOB("MOE_MATCH", 0) ? -1 : experts > 1 ? 32 - __builtin_clz(uint32_t(experts - 1)) : 0;
  const bool overlaps = KV_KNOB("MOE_PDL", 1);
  if (!shared) sort.spilled_counters = static_cast<uint32_t*>(scratch(launch, ctas * counter_bytes));
  if (!one_launch && tiles > 1) {
    sort.tile_counts = static_cast<uint32_t*>(scratch(launch, 4 * tiles * experts));
    launch_kernel(launch, shared ? count_tiles<true> : count_tiles<false>,
                  {unsigned(tiles), threads, shared ? size_t(4 * experts) : 0, overlaps}, source, sort.tile_counts);
  }
  launch_kernel(launch, shared ? place_routes<true> : place_routes<false>,
                {ctas, threads, shared ? counter_bytes : 0, overlaps}, sort);
}

}  // namespace kv::cuda
