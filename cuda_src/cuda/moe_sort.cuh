// What the two stable counting sorts of routes by expert share.
//
// The routes are cut into tiles of consecutive routes, one for each CTA, and a tile into strips, one for each
// warp. A route's row is its expert's first row, plus that expert's routes in earlier tiles, in earlier
// strips and earlier in its own strip. Atomics only ever add, so their order decides nothing.
#pragma once

#include <algorithm>

#include "cuda/runtime.h"
#include "cuda/scan.cuh"
#include "plan/moe.h"

namespace kv::cuda {

// Up to this many routes are sorted in one launch.
constexpr int64_t kDecodeRoutes = 8192;

// Sorts a small batch with few experts, or returns false.
bool try_prepare_decode(const PrepareJob& job, Launch& launch);

// How many CTAs the rows of padding can keep busy.
inline int64_t padding_ctas(const PrepareJob& job) {
  return std::min<int64_t>((job.num_rows() - job.num_routes()) / 1024, 64);
}

struct Routes {
  IndexTable<2> ids;
  IndexTable<1> expert_map;  // its data is null without one
  Divisor topk;
  uint32_t count, id_limit, num_experts;
  FaultSink faults;

  Routes(const PrepareJob& job, const Launch& launch)
      : ids(job.topk_ids),
        expert_map(job.has_expert_map ? IndexTable<1>(job.expert_map) : IndexTable<1>()),
        topk(Divisor::of(job.num_routes() ? uint32_t(job.topk_ids.shape[1]) : 1)),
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

// The lanes whose expert is this lane's. A vote for each bit takes the same time however many experts differ.
template <int kBits>
__device__ __forceinline__ unsigned lanes_with_expert(int32_t expert) {
  if constexpr (kBits == 0) return __match_any_sync(kAllLanes, expert);
  unsigned peers = __ballot_sync(kAllLanes, expert >= 0);
#pragma unroll
  for (int bit = 0; bit < kBits; ++bit) {
    const bool set = expert & 1 << bit;
    const unsigned votes = __ballot_sync(kAllLanes, set);
    peers &= set ? votes : ~votes;
  }
  return peers;
}

// A route without an expert has row ~0. Others are in range anyway, unless the ids change under the kernel.
__device__ __forceinline__ void write_route(const Routes& routes, const RoutingWriter& writer, uint32_t route,
                                            int32_t expert, uint32_t row, uint32_t num_rows) {
  uint32_t token = route, choice = routes.topk.take_digit(token);
  writer.output_permutation.store(row < num_rows ? int32_t(row) : -1, token, choice);
  if (row < num_rows) writer.write_row(row, token, expert);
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
      for (uint32_t row = begin + thread % 32; row < end; row += 32) writer.write_row(row, -1, -1);
    }
  }
#pragma unroll 1
  for (uint32_t row = used_rows + thread; row < num_rows; row += threads) writer.write_row(row, -1, -1);
}

}  // namespace kv::cuda
