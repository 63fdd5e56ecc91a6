// The sort for a decode batch, whose time is the length of one thread's chain of instructions: one trip to
// memory, two barriers, and no CTA waits for another. Each CTA counts all the routes itself, but places only
// its own tile, since one SM is slow at scattered stores.
#include "core/knob.h"
#include "cuda/launch.cuh"
#include "cuda/moe_sort.cuh"

namespace kv::cuda {
namespace {

constexpr int kExpertBits = 10;
constexpr int kMaxThreads = 1 << kExpertBits;  // one for each expert
constexpr int kTileRoutes = 256;               // eight strips, whose counts are the bytes of one word
constexpr int kBatch = 2;                      // routes that a thread counts at a time

struct DecodeSort {
  Routes routes;
  RoutingWriter writer;
  uint32_t num_rows;
};

struct Tallies {
  uint64_t strip_counts[kMaxThreads];
  uint32_t counts[2][kMaxThreads];  // in earlier tiles, and in the rest
  // Rows are counted back from the end of each warp's experts, which is known only after the last barrier.
  uint32_t first_rows[kMaxThreads];
  uint32_t warp_ends[32], warp_scale_ends[32];
};

__device__ __forceinline__ uint32_t sum_of_bytes(uint64_t bytes) {
  return __dp4a(uint32_t(bytes), 0x01010101u, __dp4a(uint32_t(bytes >> 32), 0x01010101u, 0u));
}

// One CTA for each tile. Thread i places the tile's route i and sums expert i; all threads stride over the
// batch to count it. The last CTA has no tile, and writes the experts' fields meanwhile.
template <int kBits>
__global__ void __launch_bounds__(kMaxThreads, 1) sort_decode_batch(const __grid_constant__ DecodeSort sort) {
  __shared__ Tallies tallies;
  const Routes& routes = sort.routes;
  const RoutingWriter& writer = sort.writer;
  const uint32_t thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
  const uint32_t begin = blockIdx.x * kTileRoutes, end = min(begin + kTileRoutes, routes.count);
  tallies.strip_counts[thread] = tallies.counts[0][thread] = tallies.counts[1][thread] = 0;
  if (thread < 32) tallies.warp_ends[thread] = tallies.warp_scale_ends[thread] = 0;
  __syncthreads();
  await_inputs();
  admit_next_kernel();

  const FetchedIndex own_id = routes.fetch(begin + thread, end);
#pragma unroll 1
  for (uint32_t first = thread; first < routes.count; first += kBatch * blockDim.x) {
    FetchedIndex ids[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) ids[i] = routes.fetch(first + i * blockDim.x, routes.count);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int32_t counted = routes.expert_of<false>(ids[i]);
      if (counted >= 0) atomicAdd(&tallies.counts[first + i * blockDim.x >= begin][counted], 1);
    }
  }
  int32_t expert = -1, rank = 0;
  if (begin + 32 * warp < end) {
    expert = routes.expert_of<true>(own_id);
    const unsigned peers = lanes_with_expert<kBits>(expert);
    rank = lanes_before(peers, lane);
    if (expert >= 0 && rank == 0) reinterpret_cast<uint8_t*>(&tallies.strip_counts[expert])[warp] = __popc(peers);
  }
  __syncthreads();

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
    tallies.first_rows[thread] = first_row = running_sum(rows, lane) - rows - all_rows;
    first_scale_row = running_sum(scale_rows, lane) - scale_rows - all_scale_rows;
  }
  __syncthreads();

  auto next_row_of = [&](uint32_t id) {
    return tallies.warp_ends[id / 32] + tallies.first_rows[id] + tallies.counts[0][id];
  };
  if (begin + thread < end) {
    uint32_t row = ~0u;
    if (expert >= 0) {
      row = next_row_of(expert) + sum_of_bytes(tallies.strip_counts[expert] & ~(~0ull << 8 * warp)) + rank;
    }
    write_route(routes, writer, begin + thread, expert, row, sort.num_rows);
  }
  if (blockIdx.x == gridDim.x - 1 && thread < routes.num_experts) {
    writer.write_offsets(thread, tallies.warp_ends[warp] + first_row, tallies.warp_scale_ends[warp] + first_scale_row);
    writer.write_count(thread, count);
    if (thread == 0) writer.write_offsets(routes.num_experts, tallies.warp_ends[31], tallies.warp_scale_ends[31]);
  }
  mark_empty_rows(writer, tallies.warp_ends[31], sort.num_rows,
                  [&](uint32_t id) { return next_row_of(id) + tallies.counts[1][id]; });
}

}  // namespace

bool try_prepare_decode(const PrepareJob& job, Launch& launch) {
  const int64_t routes = job.num_routes();
  if (routes > KV_KNOB("MOE_ONE", kDecodeRoutes) || job.num_experts > kMaxThreads) return false;
  const int64_t ctas = std::max(ceil_div<int64_t>(routes, kTileRoutes) + 1, padding_ctas(job));
  const int64_t threads =
      KV_KNOB("MOE_THREADS", std::clamp<int64_t>(std::max(job.num_experts, routes / kBatch), kTileRoutes, kMaxThreads));
  launch_kernel(launch, KV_KNOB("MOE_MATCH", 0) ? sort_decode_batch<0> : sort_decode_batch<kExpertBits>,
                {unsigned(ctas), unsigned(32 * ceil_div<int64_t>(threads, 32)), 0, bool(KV_KNOB("MOE_PDL", 1))},
                DecodeSort{Routes(job, launch), RoutingWriter(job), uint32_t(job.num_rows())});
  return true;
}

}  // namespace kv::cuda
