// The sort for any number of routes and experts: count_routes, then place_routes. A span is one tile here.
#include <algorithm>

#include "device/launch.cuh"
#include "moe/cuda/launch.h"
#include "moe/cuda/sort.cuh"
#include "runtime/memory.h"

namespace kv::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int64_t kMaxCounters = 16384;  // strips * experts, past which fewer strips are used
constexpr int64_t kMinStrips = 4;        // as long as they fit
constexpr int64_t kSpilledStrips = 2;    // where not even one fits in shared memory
constexpr int kBatch = 8;                // counters that a thread loads at a time

constexpr int kExpertBits = 20;
static_assert(kMaxExperts <= 1 << kExpertBits);

struct Tiles {
  Routes routes;
  uint32_t tile_routes;

  __device__ __forceinline__ uint32_t start_of(uint32_t tile) const {
    return uint32_t(min(uint64_t(tile) * tile_routes, uint64_t(routes.count)));
  }

  // The CTA's threads call visit(route, expert) for each route of a tile that has an expert.
  template <class Visit>
  __device__ __forceinline__ void for_each_route(uint32_t tile, Visit visit) const {
    const uint32_t end = start_of(tile + 1);
    for (uint32_t route = start_of(tile) + threadIdx.x; route < end; route += 2 * kThreads) {
      const FetchedIndex ids[] = {routes.fetch(route, end), routes.fetch(route + kThreads, end)};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int32_t expert = routes.expert_of<false>(ids[i]);
        if (expert >= 0) visit(route + i * kThreads, expert);
      }
    }
  }
};

struct Sort {
  Tiles tiles;
  RoutingWriter writer;
  uint32_t num_rows, num_strips;
  FastDivmod strip_routes;
  SpanCounts spans;
  uint32_t* spilled_counters;  // [CTAs, strips + 2, experts], where shared memory is too small
};

// One CTA for each tile; its threads stride over the tile's routes.
template <bool kShared>
__global__ void __launch_bounds__(kThreads, 1) count_routes(const Tiles tiles, uint32_t* tile_counts) {
  extern __shared__ uint32_t shared_words[];
  const Routes& routes = tiles.routes;
  uint32_t* result = tile_counts + size_t(blockIdx.x) * routes.num_experts;
  uint32_t* counts = kShared ? shared_words : result;
  if constexpr (!kShared) grid_dependency_wait();
  for (uint32_t expert = threadIdx.x; expert < routes.num_experts; expert += kThreads) counts[expert] = 0;
  __syncthreads();
  if constexpr (kShared) grid_dependency_wait();
  launch_dependents();
  tiles.for_each_route(blockIdx.x, [&](uint32_t, uint32_t expert) { atomicAdd(&counts[expert], 1); });
  if constexpr (kShared) {
    __syncthreads();
    for (uint32_t expert = threadIdx.x; expert < routes.num_experts; expert += kThreads) {
      result[expert] = counts[expert];
    }
  }
}

// Turns each strip's count into the first row that it gives to the expert, and the last line of counters
// into the end of the expert's routes. One thread for each expert. Returns the rows in use.
__device__ __forceinline__ uint32_t assign_rows(const Sort& sort, uint32_t* counters) {
  __shared__ uint32_t warp_rows[32], warp_scale_rows[32];
  const RoutingWriter& writer = sort.writer;
  const uint32_t experts = sort.tiles.routes.num_experts, lines = sort.num_strips + 2,
                 lane = threadIdx.x % 32;
  const bool writes = blockIdx.x == gridDim.x - 1;  // the last tile is the shortest
  uint32_t used_rows = 0, used_scale_rows = 0;
  for (uint32_t first = 0; first < experts; first += kThreads) {
    const uint32_t expert = first + threadIdx.x;
    uint32_t count = 0;
    if (expert < experts) {
#pragma unroll kBatch
      for (uint32_t line = 0; line < lines; ++line) count += counters[line * experts + expert];
    }
    const uint32_t rows = writer.aligned(count), scale_rows = writer.blockscaled(count);
    const uint32_t rows_end = warp_prefix_sum(rows, lane), scale_rows_end = warp_prefix_sum(scale_rows, lane);
    if (lane == 31) {
      warp_rows[threadIdx.x / 32] = rows_end;
      warp_scale_rows[threadIdx.x / 32] = scale_rows_end;
    }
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
        writer.write_offsets(expert, first_row,
                             used_scale_rows + scale_offset.before + scale_rows_end - scale_rows);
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

// A route without an expert has row ~0. Others are in range anyway, unless the ids change under the kernel.
__device__ __forceinline__ void write_route(const Routes& routes, const RoutingWriter& writer, uint32_t route,
                                            int32_t expert, uint32_t row, uint32_t num_rows) {
  uint32_t token = route, choice = routes.topk.take_digit(token);
  writer.output_permutation.store(row < num_rows ? int32_t(row) : -1, token, choice);
  if (row < num_rows) writer.write_row(row, route, token, expert);
}

// One warp takes a strip's routes in order, 32 at a time. `id` is the lane's first.
__device__ __forceinline__ void place_strip(const Sort& sort, uint32_t begin, uint32_t end, FetchedIndex id,
                                            uint32_t* next_rows) {
  const uint32_t lane = threadIdx.x % 32;
  for (uint32_t first = begin; first < end; first += 32) {
    const int32_t expert = sort.tiles.routes.expert_of<true>(id);
    id = sort.tiles.routes.fetch(first + 32 + lane, end);
    const unsigned peers = lanes_with_expert<kExpertBits>(expert);
    const int rank = lanes_before(peers, lane);
    const uint32_t row = expert < 0 ? ~0u : next_rows[expert] + rank;
    __syncwarp();
    if (expert >= 0 && rank == 0) next_rows[expert] = row + __popc(peers);
    __syncwarp();
    if (first + lane >= end) continue;
    write_route(sort.tiles.routes, sort.writer, first + lane, expert, row, sort.num_rows);
  }
}

// One CTA for each tile, and one warp for each strip; CTAs past the last tile only help with the padding.
// The counters are lines of one word for each expert: earlier tiles, each strip in turn, then later tiles.
template <bool kShared>
__global__ void __launch_bounds__(kThreads, 1) place_routes(const __grid_constant__ Sort sort) {
  extern __shared__ uint32_t shared_words[];
  const Routes& routes = sort.tiles.routes;
  const uint32_t experts = routes.num_experts, last_line = sort.num_strips + 1, warp = threadIdx.x / 32;
  const uint32_t num_counters = (last_line + 1) * experts;
  uint32_t* counters = kShared ? shared_words : sort.spilled_counters + size_t(blockIdx.x) * num_counters;
  const uint32_t begin = sort.tiles.start_of(blockIdx.x), end = sort.tiles.start_of(blockIdx.x + 1);
  const uint32_t strip_begin = min(begin + min(warp, sort.num_strips) * sort.strip_routes.value, end);
  const uint32_t strip_end = min(strip_begin + sort.strip_routes.value, end);

  if constexpr (!kShared) grid_dependency_wait();
  for (uint32_t i = threadIdx.x; i < num_counters; i += kThreads) counters[i] = 0;
  __syncthreads();
  if constexpr (kShared) grid_dependency_wait();
  launch_dependents();

  // Count each expert's routes in the earlier tiles, in each strip of this one, and in the later tiles.
  const FetchedIndex first_id = routes.fetch(strip_begin + threadIdx.x % 32, strip_end);
  if (sort.spans.counts) sort.spans.add_others(blockIdx.x, counters, counters + last_line * experts);
  // A single tile has no table of counts, so the CTAs that help with its padding count it too.
  sort.tiles.for_each_route(sort.spans.counts ? blockIdx.x : 0, [&](uint32_t route, uint32_t expert) {
    const uint32_t line = route < begin ? 0 : 1 + sort.strip_routes.quotient(route - begin);
    atomicAdd(&counters[line * experts + expert], 1);
  });
  __syncthreads();

  // Turn the counts into rows, place this tile's routes, and mark the padding.
  const uint32_t used_rows = assign_rows(sort, counters);
  if (warp < sort.num_strips)
    place_strip(sort, strip_begin, strip_end, first_id, counters + (1 + warp) * experts);
  mark_empty_rows(sort.writer, used_rows, sort.num_rows,
                  [&](uint32_t expert) { return counters[last_line * experts + expert]; });
}

// How many lines of counters fit in a CTA's shared memory, beside its static kilobyte.
int64_t lines_that_fit(const PrepareJob& job, const Launch& launch) {
  return (device_info(launch.device).max_shared_bytes - 1024) / (4 * job.num_experts);
}

// A span has at least as many routes as there are experts, so that the counters never outweigh the routes.
int64_t least_span_routes(const PrepareJob& job) {
  const int64_t routes = job.num_routes();
  if (routes <= kOneLaunchRoutes) return std::max<int64_t>(routes, 1);
  return std::min(routes, std::max({kMinSpanRoutes, job.num_experts, ceil_div(routes, kMaxSpans)}));
}

}  // namespace

size_t moe_prepare_scratch_bytes(const PrepareJob& job) {
  const int64_t most_spans = ceil_div(job.num_routes(), least_span_routes(job));
  return most_spans > 1 ? 4 * most_spans * job.num_experts : 0;
}

void count_spans(const PrepareJob& job, Launch& launch, const Routes& routes, int64_t span_routes) {
  const bool shared = lines_that_fit(job, launch) > 0;
  const unsigned spans = unsigned(ceil_div(job.num_routes(), span_routes));
  launch_kernel(launch, shared ? kernel<count_routes<true>>() : kernel<count_routes<false>>(),
                {spans, kThreads, shared ? size_t(4 * job.num_experts) : 0, true},
                Tiles{routes, uint32_t(span_routes)}, static_cast<uint32_t*>(job.scratch));
}

void moe_prepare(const PrepareJob& job, Launch& launch) {
  if (try_short_sort(job, launch)) return;
  const int64_t steps = ceil_div<int64_t>(least_span_routes(job), 32);
  const int64_t strips_that_fit = lines_that_fit(job, launch) - 2;
  const int64_t useful_strips =
      std::clamp<int64_t>(kMaxCounters / job.num_experts, kMinStrips, kThreads / 32);
  const bool shared = strips_that_fit > 0;
  if (!shared)
    explain_reason(launch, "the counters of ", job.num_experts, " experts don't fit in shared memory");
  const int64_t strips = shared ? std::min({steps, strips_that_fit, useful_strips}) : kSpilledStrips;
  const int64_t strip_routes = 32 * ceil_div(steps, strips), tile_routes = strips * strip_routes;
  const int64_t tiles = std::max<int64_t>(ceil_div(job.num_routes(), tile_routes), 1);
  const unsigned ctas = unsigned(std::max(tiles, shared ? padding_ctas(job) : 0));
  const size_t counter_bytes = 4 * (strips + 2) * job.num_experts;

  const Sort sort{{Routes(job, launch), uint32_t(tile_routes)},
                  RoutingWriter(job),
                  uint32_t(job.num_rows()),
                  uint32_t(strips),
                  FastDivmod::of(uint32_t(strip_routes)),
                  SpanCounts(job, tiles),
                  shared ? nullptr : static_cast<uint32_t*>(scratch(launch, ctas * counter_bytes))};
  if (tiles > 1) count_spans(job, launch, sort.tiles.routes, tile_routes);
  launch_kernel(launch, shared ? kernel<place_routes<true>>() : kernel<place_routes<false>>(),
                {ctas, kThreads, shared ? counter_bytes : 0, true}, sort);
}

}  // namespace kv::cuda
