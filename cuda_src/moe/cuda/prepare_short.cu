// The sort for usual sizes, whose time is the length of one thread's chain of instructions: one trip to
// memory, two barriers, and no CTA waits for another. Each CTA counts its whole span, but places only its own
// tile, since one SM is slow at scattered stores.
#include "device/launch.cuh"
#include "moe/cuda/sort.cuh"

namespace kv::cuda {
namespace {

constexpr int kExpertBits = 10;
constexpr int kMaxThreads = 1 << kExpertBits;  // one for each expert
constexpr int kBatch = 2;                      // routes that a thread counts at a time
constexpr int64_t kSpanRoutes = 2048;
static_assert(kSpanRoutes >= kMinSpanRoutes && kSpanRoutes >= kMaxThreads, "or scratch memory falls short");

// Longer tiles for a large batch, so that fewer CTAs read the spans' counts.
constexpr int kOneLaunchStrips = 4;
constexpr int kTwoLaunchStrips = 16;
constexpr uint32_t kMaxFilledRows = 4;  // by one thread

struct ShortSort {
  Routes routes;
  RoutingWriter writer;
  uint32_t num_rows;
  SpanCounts spans;
  FastDivmod span_routes;
  FastDivmod expert_threads;  // of the grid, for each expert
};

// Reads a word of each line of the constant cache, so that no parameter misses it later.
__device__ __forceinline__ void warm_parameters(const ShortSort& sort) {
  constexpr int kWords = sizeof(ShortSort) / 4, kLineWords = 16;
  [[maybe_unused]] __shared__ volatile uint32_t sink;
  const uint32_t* words = reinterpret_cast<const uint32_t*>(&sort);
  uint32_t all = words[kWords - 1];
#pragma unroll
  for (int word = 0; word < kWords; word += kLineWords) all ^= words[word];
  if (threadIdx.x == 0) sink = all;
}

// One expert's routes in each strip of a tile, a byte each.
template <int kStrips>
struct alignas(kStrips) StripCounts {
  uint32_t words[kStrips / 4];

  __device__ __forceinline__ void set(int strip, int count) {
    reinterpret_cast<uint8_t*>(words)[strip] = count;
  }

  __device__ __forceinline__ uint32_t before(int strip) const {
    uint32_t sum = 0;
#pragma unroll
    for (int i = 0; i < kStrips / 4; ++i) {
      const int bytes = min(max(strip - 4 * i, 0), 4);
      sum = __dp4a(words[i], uint32_t(uint64_t{0x01010101} >> (32 - 8 * bytes)), sum);
    }
    return sum;
  }
};

template <int kStrips>
struct Tallies {
  StripCounts<kStrips> strip_counts[kMaxThreads];
  uint32_t counts[2][kMaxThreads];  // in earlier tiles, and in the rest
  // Rows are counted back from the end of each warp's experts, which is known only after the last barrier.
  uint32_t first_rows[kMaxThreads];
  uint32_t warp_ends[32], warp_scale_ends[32];
};

// One CTA for each tile. Thread i places the tile's route i and sums expert i; all threads stride over the
// span to count it. The last CTA has no tile, and writes the experts' fields meanwhile.
template <int kStrips>
__global__ void __launch_bounds__(kMaxThreads, 1) sort_short_strips(const __grid_constant__ ShortSort sort) {
  constexpr int kTileRoutes = 32 * kStrips;
  __shared__ Tallies<kStrips> tallies;
  const Routes& routes = sort.routes;
  const RoutingWriter& writer = sort.writer;
  const uint32_t thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
  const uint32_t begin = blockIdx.x * kTileRoutes, end = min(begin + kTileRoutes, routes.count);
  const uint32_t span = min(sort.span_routes.quotient(begin), sort.spans.num_spans - 1);
  const uint32_t span_begin = span * sort.span_routes.value;
  const uint32_t span_end = min(span_begin + sort.span_routes.value, routes.count);

  // Work out the addresses and clear the tallies, while the kernel before this one ends.
  uint32_t token = begin + thread;
  const uint32_t choice = routes.topk.take_digit(token);
  char* const route_row = settled(writer.output_permutation.at(token, choice));
  const IndexArray<2> own_place = routes.from(begin + thread);
  IndexArray<2> first_places[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) first_places[i] = routes.from(span_begin + thread + i * blockDim.x);
  warm_parameters(sort);
  tallies.strip_counts[thread] = {};
  tallies.counts[0][thread] = tallies.counts[1][thread] = 0;
  if (thread < 32) tallies.warp_ends[thread] = tallies.warp_scale_ends[thread] = 0;
  __syncthreads();
  grid_dependency_wait();
  launch_dependents();

  // Count each expert's routes before this tile, and from it on.
  FetchedIndex ids[kBatch], own_id;
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (span_begin + thread + i * blockDim.x < span_end) first_places[i].fetch(ids[i], 0, 0);
  }
  if (begin + thread < end) own_place.fetch(own_id, 0, 0);
  if constexpr (kStrips == kTwoLaunchStrips) {
    sort.spans.add_others(span, tallies.counts[0], tallies.counts[1]);
  }
#pragma unroll 1
  for (uint32_t first = span_begin + thread; first < span_end;) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int32_t counted = routes.expert_of<false>(ids[i]);
      if (counted >= 0) atomicAdd(&tallies.counts[first + i * blockDim.x >= begin][counted], 1);
    }
    first += kBatch * blockDim.x;
    if (first < span_end) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) ids[i] = routes.fetch(first + i * blockDim.x, span_end);
    }
  }
  __syncwarp();  // a warp that the loop has left divided takes a microsecond longer to vote

  // Rank this thread's route among those of its expert in its strip.
  int32_t expert = -1, rank = 0;
  if (begin + 32 * warp < end) {
    expert = routes.expert_of<true>(own_id);
    const unsigned peers = lanes_with_expert<kExpertBits>(expert);
    rank = lanes_before(peers, lane);
    if (expert >= 0 && rank == 0) tallies.strip_counts[expert].set(warp, __popc(peers));
  }
  __syncthreads();

  // Sum the experts' rows: within each warp, and then over the warps.
  uint32_t count = 0, first_row = 0, first_scale_row = 0;
  if (32 * warp < routes.num_experts) {
    count = tallies.counts[0][thread] + tallies.counts[1][thread];
    const uint32_t rows = writer.aligned(count), scale_rows = writer.blockscaled(count);
    const uint32_t all_rows = __reduce_add_sync(kAllLanes, rows);
    const uint32_t all_scale_rows = __reduce_add_sync(kAllLanes, scale_rows);
    if (lane >= warp) {
      atomicAdd(&tallies.warp_ends[lane], all_rows);
      atomicAdd(&tallies.warp_scale_ends[lane], all_scale_rows);
    }
    tallies.first_rows[thread] = first_row = warp_prefix_sum(rows, lane) - rows - all_rows;
    first_scale_row = warp_prefix_sum(scale_rows, lane) - scale_rows - all_scale_rows;
  }
  __syncthreads();

  // Write the route, the experts' fields and the padding. A large batch is bound by its scattered stores, so
  // there a few threads fill in each expert's rows in order, unless it has too many for them.
  auto first_row_of = [&](uint32_t id) { return tallies.warp_ends[id / 32] + tallies.first_rows[id]; };
  auto next_row_of = [&](uint32_t id) { return first_row_of(id) + tallies.counts[0][id]; };
  auto end_of = [&](uint32_t id) { return next_row_of(id) + tallies.counts[1][id]; };
  auto is_filled = [&](uint32_t id) {
    return kStrips == kTwoLaunchStrips &&
           tallies.counts[0][id] + tallies.counts[1][id] <= kMaxFilledRows * sort.expert_threads.value;
  };
  if (begin + thread < end) {
    const uint32_t row =
        expert < 0 ? ~0u : next_row_of(expert) + tallies.strip_counts[expert].before(warp) + rank;
    *reinterpret_cast<int32_t*>(route_row) = row < sort.num_rows ? int32_t(row) : -1;
    if (row < sort.num_rows) {
      writer.write_source(row, begin + thread, token);
      if (!is_filled(expert)) writer.row_experts.store(expert, row);
    }
  }
  if (blockIdx.x == gridDim.x - 1 && thread < routes.num_experts) {
    writer.write_offsets(thread, tallies.warp_ends[warp] + first_row,
                         tallies.warp_scale_ends[warp] + first_scale_row);
    writer.write_count(thread, count);
    if (thread == 0)
      writer.write_offsets(routes.num_experts, tallies.warp_ends[31], tallies.warp_scale_ends[31]);
  }
  if constexpr (kStrips == kTwoLaunchStrips) {
    uint32_t id = blockIdx.x * blockDim.x + thread;
    const uint32_t place = sort.expert_threads.take_digit(id);
    if (id < routes.num_experts && is_filled(id)) {
      const uint32_t stop = min(end_of(id), sort.num_rows);
#pragma unroll 1
      for (uint32_t row = first_row_of(id) + place; row < stop; row += sort.expert_threads.value)
        writer.row_experts.store(id, row);
    }
  }
  mark_empty_rows(writer, tallies.warp_ends[31], sort.num_rows, end_of);
}

}  // namespace

bool try_short_sort(const PrepareJob& job, Launch& launch) {
  const int64_t routes = job.num_routes();
  if (routes > kMaxSpans * kSpanRoutes || job.num_experts > kMaxThreads) {
    explain_reason(launch, "the short sort takes up to ", kMaxSpans * kSpanRoutes, " routes and ",
                   kMaxThreads, " experts");
    return false;
  }
  const bool one_launch = routes <= kOneLaunchRoutes;
  const int64_t span_routes = one_launch ? std::max<int64_t>(routes, 1) : kSpanRoutes;
  const int64_t tile_routes = 32 * (one_launch ? kOneLaunchStrips : kTwoLaunchStrips);
  const int64_t ctas = std::max(ceil_div(routes, tile_routes) + 1, padding_ctas(job));
  const int64_t useful_threads = std::max({tile_routes, job.num_experts, span_routes / kBatch});
  const int64_t warps = ceil_div<int64_t>(std::min<int64_t>(useful_threads, kMaxThreads), 32);
  const ShortSort sort{Routes(job, launch),
                       RoutingWriter(job),
                       uint32_t(job.num_rows()),
                       SpanCounts(job, one_launch ? 1 : ceil_div(routes, span_routes)),
                       FastDivmod::of(uint32_t(span_routes)),
                       FastDivmod::of(uint32_t(ctas * 32 * warps / job.num_experts))};
  if (!one_launch) count_spans(job, launch, sort.routes, span_routes);
  launch_kernel(launch,
                one_launch ? kernel<sort_short_strips<kOneLaunchStrips>>()
                           : kernel<sort_short_strips<kTwoLaunchStrips>>(),
                {unsigned(ctas), unsigned(32 * warps), 0, true}, sort);
  return true;
}

}  // namespace kv::cuda
