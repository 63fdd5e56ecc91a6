// What the two stable counting sorts of routes by expert share.
//
// The routes are cut into tiles of consecutive routes, one for each CTA, and a tile into strips, one for each
// warp. A route's row is its expert's first row, plus that expert's routes in earlier tiles, in earlier
// strips and earlier in its own strip. Atomics only ever add, so their order decides nothing.
#pragma once

#include <algorithm>

#include "device/launch.cuh"
#include "device/warp.cuh"
#include "moe/plan.h"
#include "runtime/device.h"

namespace kv::cuda {

// Up to this many routes are sorted in one launch.
constexpr int64_t kOneLaunchRoutes = 8192;

// A larger batch is first counted in spans of consecutive routes, a span being one tile or several. Each CTA
// of the second launch reads the counts of every span.
constexpr int64_t kMaxSpans = 64;
constexpr int64_t kMinSpanRoutes = 1024;

// Sorts a batch that has few enough routes and experts for strips of 32 routes, or returns false.
bool try_short_sort(const PrepareJob& job, Launch& launch);

// How many CTAs the rows of padding can keep busy.
inline int64_t padding_ctas(const PrepareJob& job) {
  return std::min<int64_t>((job.num_rows() - job.num_routes()) / 1024, 64);
}

struct Routes {
  IndexArray<2> ids;
  IndexArray<1> expert_map;  // its data is null without one
  FastDivmod topk;
  uint32_t count, id_limit, num_experts;
  FaultSink faults;

  Routes(const PrepareJob& job, const Launch& launch)
      : ids(job.topk_ids),
        expert_map(job.has_expert_map ? IndexArray<1>(job.expert_map) : IndexArray<1>()),
        topk(FastDivmod::of(job.num_routes() ? uint32_t(job.topk_ids.shape[1]) : 1)),
        count(uint32_t(job.num_routes())),
        id_limit(uint32_t(job.id_limit())),
        num_experts(uint32_t(job.num_experts)),
        faults(fault_sink(launch)) {}

  __device__ __forceinline__ FetchedIndex fetch(uint32_t route, uint32_t end) const {
    FetchedIndex id;
    uint32_t token = route, choice = topk.take_digit(token);
    if (route < end) ids.fetch(id, token, choice);
    return id;
  }

  // The ids from a route on, with that address worked out now.
  __device__ __forceinline__ IndexArray<2> from(uint32_t route) const {
    const uint32_t choice = topk.take_digit(route);
    IndexArray<2> rest = ids;
    rest.data = settled(ids.at(route, choice));
    return rest;
  }

  // The local expert, or -1. Several threads may count a route, but only the one that places it reports it.
  template <bool kReports>
  __device__ __forceinline__ int32_t expert_of(FetchedIndex id) const {
    const int32_t expert = within<kReports>(ids.value_of(id), id_limit);
    return expert_map.data && expert >= 0 ? within<kReports>(expert_map.load(expert), num_experts) : expert;
  }

  template <bool kReports>
  __device__ __forceinline__ int32_t within(int64_t id, uint32_t limit) const {
    if constexpr (kReports) return faults.checked(kBadExpertId, id, limit);
    return uint64_t(id) < limit ? int32_t(id) : -1;
  }
};

// Launches the count of a batch into the job's scratch memory, as [spans, experts].
void count_spans(const PrepareJob& job, Launch& launch, const Routes& routes, int64_t span_routes);

struct SpanCounts {
  const uint32_t* counts;  // null where the batch is a single span
  uint32_t num_spans;
  FastDivmod experts;

  SpanCounts(const PrepareJob& job, int64_t spans)
      : counts(spans > 1 ? static_cast<const uint32_t*>(job.scratch) : nullptr),
        num_spans(uint32_t(spans)),
        experts(FastDivmod::of(uint32_t(job.num_experts))) {}

  // Adds up the spans before and after `own`. With few experts, several threads share each expert's spans.
  __device__ __forceinline__ void add_others(uint32_t own, uint32_t* earlier, uint32_t* later) const {
    constexpr int kLoads = 8;
    const uint32_t sharers = max(experts.quotient(blockDim.x), 1u);
    for (uint32_t item = threadIdx.x; item < sharers * experts.value; item += blockDim.x) {
      uint32_t first = item, expert = experts.take_digit(first), before = 0, all = 0;
      for (; first < num_spans; first += kLoads * sharers) {
        uint32_t batch[kLoads];
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const uint32_t span = first + i * sharers;
          batch[i] = span < num_spans && span != own ? counts[span * experts.value + expert] : 0;
        }
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          all += batch[i];
          if (first + i * sharers < own) before += batch[i];
        }
      }
      atomicAdd(&earlier[expert], before);
      atomicAdd(&later[expert], all - before);
    }
  }
};

// The lanes whose expert is this lane's. A vote for each bit is faster than match_any on many distinct
// values.
template <int kBits>
__device__ __forceinline__ unsigned lanes_with_expert(int32_t expert) {
  unsigned peers = __ballot_sync(kAllLanes, expert >= 0);
#pragma unroll
  for (int bit = 0; bit < kBits; ++bit) {
    const bool set = expert & 1 << bit;
    const unsigned votes = __ballot_sync(kAllLanes, set);
    peers &= set ? votes : ~votes;
  }
  return peers;
}

// The grid's warps stride over the experts' padding, and its threads over the rows not in use.
// end_of(expert) is the row after the expert's last route.
template <class EndOf>
__device__ __forceinline__ void mark_empty_rows(const RoutingWriter& writer, uint32_t used_rows,
                                                uint32_t num_rows, EndOf end_of) {
  const uint32_t thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  if (writer.align.value > 1) {
    for (uint32_t expert = thread / 32; expert < writer.num_experts; expert += threads / 32) {
      const uint32_t begin = end_of(expert), end = min(writer.aligned(begin), num_rows);
#pragma unroll 1
      for (uint32_t row = begin + thread % 32; row < end; row += 32) writer.write_empty_row(row);
    }
  }
#pragma unroll 1
  for (uint32_t row = used_rows + thread; row < num_rows; row += threads) writer.write_empty_row(row);
}

}  // namespace kv::cuda
