#include "attention/cuda/slot_table.h"

#include <algorithm>
#include <numeric>

#include "device/launch.cuh"
#include "device/warp.cuh"
#include "runtime/faults.h"

namespace kv {
namespace cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kSlotsInFlight = 4;  // of a thread

struct Listing {
  IndexArray<3> slots;    // [kv_head, query, k]
  int32_t *table, *lens;  // row-major
  FastDivmod queries, block_size;
  int k, block_pitch, token_pitch;
  int64_t num_slots;
  FaultSink faults;
};

// A CTA takes one list of slots.
__global__ void __launch_bounds__(kMaxThreads) attention_list_slots(const __grid_constant__ Listing job) {
  __shared__ int warp_ends[kMaxThreads / 32];
  grid_dependency_wait();
  launch_dependents();
  uint32_t kv_head = blockIdx.x;
  const uint32_t query = job.queries.take_digit(kv_head);
  int32_t* row = job.table + int64_t(blockIdx.x) * job.k;

  // Turn the slots into blocks, and note where the last valid one ends.
  int end = 0;
#pragma unroll 1
  for (int first = threadIdx.x; first < job.k; first += kSlotsInFlight * blockDim.x) {
    FetchedIndex fetched[kSlotsInFlight];
#pragma unroll
    for (int i = 0, column = first; i < kSlotsInFlight; ++i, column += blockDim.x) {
      if (column < job.k) job.slots.fetch(fetched[i], kv_head, query, column);
    }
#pragma unroll
    for (int i = 0, column = first; i < kSlotsInFlight; ++i, column += blockDim.x) {
      const int slot = job.faults.checked(kBadSlot, job.slots.value_of(fetched[i]), job.num_slots);
      uint32_t block = slot;
      const uint32_t token = job.block_size.take_digit(block);
      if (column < job.k)
        row[column] = slot < 0 ? -1 : int(block * job.block_pitch + token * job.token_pitch);
      if (slot >= 0) end = column + 1;
    }
  }

  // The greatest of those ends is the list's length.
  end = __reduce_max_sync(kAllLanes, end);
  if (threadIdx.x % 32 == 0) warp_ends[threadIdx.x / 32] = end;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  end = __reduce_max_sync(kAllLanes, threadIdx.x < blockDim.x / 32 ? warp_ends[threadIdx.x] : 0);
  if (threadIdx.x == 0) job.lens[blockIdx.x] = end;
}

}  // namespace
}  // namespace cuda

namespace {

// Visits the numbers, and the scales that vary with the token.
template <class AnyCache, class Visit>
void for_each_token_array(AnyCache& cache, Visit visit) {
  for (int part = 0; part < cache.num_parts; ++part) {
    visit(cache.parts[part]);
    if (cache.format.has_token_scales()) visit(cache.scales[part]);
  }
}

int64_t common_step(const Part& part) {
  return std::gcd(part.axes[kBlock].step.bytes, part.axes[kToken].step.bytes);
}

SlotTable::Pitch pitch_of(const Part& part) {
  const int64_t step = std::max<int64_t>(common_step(part), 1);
  return {part.axes[kBlock].step.bytes / step, part.axes[kToken].step.bytes / step};
}

int64_t blocks_of_one_token(const Cache& cache, SlotTable::Pitch pitch) {
  return (cache.size(kBlock) - 1) * pitch.block + (cache.size(kToken) - 1) * pitch.token + 1;
}

View int32_view(void* data, int device, const int64_t* shape, int ndim) {
  View view{static_cast<char*>(data), device, kInt32, sizeof(int32_t), ndim};
  std::copy_n(shape, ndim, view.shape);
  view.make_contiguous();
  return view;
}

}  // namespace

const char* slot_table_obstacle(const AttentionCall& call) {
  const Cache& cache = *call.cache;
  if (!cache.joined.empty()) return "a cache that is not joined";
  if (cache.num_slots() == 0) return "a cache with blocks";
  const SlotTable::Pitch pitch = pitch_of(cache.parts[0]);
  bool is_strided = true, is_alike = true;
  for_each_token_array(cache, [&](const Part& part) {
    is_strided &= part.axes[kBlock].is_strided() && part.axes[kToken].is_strided();
    is_alike &= pitch_of(part).block == pitch.block && pitch_of(part).token == pitch.token;
  });
  if (!is_strided) return "a layer in one array, with no split axis";
  if (!is_alike) return "keys, values and token scales whose block and token strides are in one ratio";
  if (pitch.block < 0 || pitch.token < 0) return "a cache with positive strides";
  if (blocks_of_one_token(cache, pitch) > kMaxIndex)
    return "a layer that spans fewer than 2**31 of the step that divides its block and token strides";
  return nullptr;
}

SlotTable::SlotTable(const AttentionCall& call, void* scratch)
    : picked_(call), pitch_(pitch_of(call.cache->parts[0])), cache_(*call.cache), paged_(call) {
  const int64_t num_blocks = blocks_of_one_token(cache_, pitch_);
  for_each_token_array(cache_, [&](Part& part) {
    part.axes[kBlock] = {num_blocks, {common_step(part), 0}};
    part.axes[kToken] = {};
  });
  const int ndim = call.slots.ndim;
  const int64_t each_head[] = {cache_.size(kHead), call.q.shape[0], call.slots.shape[ndim - 1]};
  const int64_t* shape = std::end(each_head) - ndim;
  paged_.cache = &cache_;
  paged_.has_slots = false;
  paged_.seq_lens = int32_view(scratch, call.q.device, shape, ndim - 1);
  paged_.block_table = int32_view(scratch, call.q.device, shape, ndim);
  if (scratch) paged_.block_table.data += paged_.seq_lens.size() * sizeof(int32_t);
}

size_t SlotTable::scratch_bytes() const {
  return ceil_div<size_t>((paged_.seq_lens.size() + paged_.block_table.size()) * sizeof(int32_t), 256) * 256;
}

void SlotTable::fill(Launch& launch) const {
  using namespace cuda;
  const AttentionProblem problem = describe_attention(picked_);
  const Listing job{problem.table,
                    reinterpret_cast<int32_t*>(paged_.block_table.data),
                    reinterpret_cast<int32_t*>(paged_.seq_lens.data),
                    FastDivmod::of(problem.batch),
                    problem.block_size,
                    problem.max_length,
                    int(pitch_.block),
                    int(pitch_.token),
                    problem.num_slots(),
                    fault_sink(launch)};
  const unsigned warps = std::clamp(ceil_div(job.k, 32 * kSlotsInFlight), 1, kMaxThreads / 32);
  Grid grid{unsigned(paged_.seq_lens.size()), 32 * warps};
  grid.overlaps = true;
  launch_kernel(launch, kernel<attention_list_slots>(), grid, job);
}

}  // namespace kv
