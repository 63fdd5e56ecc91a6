#include <algorithm>

#include "attention/sparse_table/cuda.h"
#include "device/launch.cuh"
#include "device/warp.cuh"
#include "runtime/memory.h"

namespace kv::cuda {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kLongBatch = 4;  // picks or blocks in flight in each thread, where one each is not enough
constexpr size_t kMaxSharedBitmapBytes = 32 * 1024;  // 262,144 blocks; a wider table's bitmaps go to scratch

// A set of cells. Neighbours lie in different words, so that sorted picks don't queue for one atomic.
struct Bitmap {
  uint32_t* words;

  static KV_HD uint32_t words_for(uint32_t cells) { return ceil_div(cells, 1024u) * 32; }

  __device__ __forceinline__ uint32_t* word_of(uint32_t cell) const {
    return words + cell / 1024 * 32 + cell % 32;
  }
  __device__ __forceinline__ void mark(uint32_t cell) const { atomicOr(word_of(cell), 1u << cell / 32 % 32); }
  __device__ __forceinline__ bool has(uint32_t cell) const { return *word_of(cell) >> cell / 32 % 32 & 1; }
};

struct Shorten {
  SparsePlan plan;
  FastDivmod batch, threads;
  uint32_t* spilled_bitmaps;
  FaultSink faults;
};

// One CTA for each head and sequence. Its threads stride over the picks and mark them. Then each warp takes a
// strip of consecutive blocks, a lane to a block: it counts the picked ones, and once the earlier warps'
// counts are known, copies their entries.
template <int kBatch, bool kShared>
__global__ void __launch_bounds__(kMaxThreads, 2) shorten_tables(const __grid_constant__ Shorten job) {
  extern __shared__ uint32_t shared_words[];
  __shared__ uint32_t warp_counts[32];
  const SparsePlan& plan = job.plan;
  const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32, num_words = Bitmap::words_for(plan.width);
  const Bitmap bitmap{kShared ? shared_words : job.spilled_bitmaps + size_t(blockIdx.x) * num_words};
  uint32_t head = blockIdx.x;
  const uint32_t sequence = job.batch.take_digit(head);

  if constexpr (!kShared) grid_dependency_wait();
  for (uint32_t i = threadIdx.x; i < num_words; i += blockDim.x) bitmap.words[i] = 0;
  __syncthreads();
  if constexpr (kShared) grid_dependency_wait();
  launch_dependents();

  // Ask for the length, the first picks and the first table entries together.
  FetchedIndex given_length, given_begin, given_end;
  plan.seq_lens.fetch(given_length, sequence);
  uint32_t begin = 0, end = plan.num_picks;
  if (plan.offsets.data) {
    plan.offsets.fetch(given_begin, sequence);
    plan.offsets.fetch(given_end, sequence + 1);
    begin = uint32_t(job.faults.clamped(kBadOffset, plan.offsets.value_of(given_begin), 0, end));
    end = uint32_t(job.faults.clamped(kBadOffset, plan.offsets.value_of(given_end), begin, end));
  }
  FetchedIndex picks[kBatch];
  auto fetch_picks = [&](uint32_t first) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t pick = first + i * blockDim.x;
      picks[i] = {};
      if (pick < end) plan.indices.fetch(picks[i], head, sequence, pick);
    }
  };
  fetch_picks(begin + threadIdx.x);

  const int64_t any_length = plan.seq_lens.value_of(given_length);
  const uint32_t length = uint32_t(job.faults.clamped(kBadLength, any_length, 0, plan.max_length));
  const uint32_t units = plan.pieces(length, plan.granularity), blocks = plan.pieces(length, plan.block_size);
  const uint32_t strip_blocks = plan.pieces(blocks, job.threads) * 32;
  const uint32_t strip_begin = warp * strip_blocks, strip_end = min(strip_begin + strip_blocks, blocks);
  // Entries are fetched whether or not they are picked, so that they travel at the same time as the picks.
  FetchedIndex entries[kBatch][2];
  auto fetch_entries = [&](uint32_t first) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t block = first + 32 * i + lane;
      if (block < strip_end) plan.block_table.fetch(entries[i][0], sequence, 0, block);
      if (block < strip_end && plan.planes == 2) plan.block_table.fetch(entries[i][1], sequence, 1, block);
    }
  };
  fetch_entries(strip_begin);

  // Mark the picked cells.
  for (uint32_t first = begin + threadIdx.x; first < end; fetch_picks(first += kBatch * blockDim.x)) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t index = plan.indices.value_of(picks[i]);
      if (index < -1) job.faults.report(kBadIndex, index);
      if (uint64_t(index) >= units) continue;
      const CellRange cells = plan.cells_of(uint32_t(index), plan.granularity, length);
      bitmap.mark(cells.first);
      if (cells.last != cells.first) bitmap.mark(cells.last);
    }
  }
  __syncthreads();

  // Count the picked blocks of each warp's strip.
  auto is_picked = [&](uint32_t block, uint32_t limit) {
    if (block >= limit) return false;
    if (plan.cell_size.value == plan.block_size.value) return bitmap.has(block);
    const CellRange cells = plan.cells_of(block, plan.block_size, length);
    return bitmap.has(cells.first) || bitmap.has(cells.last);
  };
  uint32_t count = 0;
#pragma unroll 1
  for (uint32_t block = strip_begin + lane; block < strip_end; block += 32)
    count += is_picked(block, strip_end);
  count = __reduce_add_sync(kAllLanes, count);
  if (lane == 0) warp_counts[warp] = count;
  __syncthreads();

  // Copy their entries, then fill the rest of the row with -1.
  const WarpOffset offset = offset_of_warp(warp_counts);
  uint32_t next_place = offset.before;
  for (uint32_t first = strip_begin; first < strip_end; fetch_entries(first += 32 * kBatch)) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool picked = is_picked(first + 32 * i + lane, strip_end);
      const unsigned lanes = __ballot_sync(kAllLanes, picked);
      const uint32_t place = next_place + lanes_before(lanes, lane);
      next_place += __popc(lanes);
#pragma unroll
      for (int plane = 0; plane < 2; ++plane) {
        if (!picked || plane >= plan.planes) continue;
        const int64_t entry = plan.block_table.value_of(entries[i][plane]);
        plan.table.store(job.faults.checked(kBadBlockId, entry, kMaxIndex + 1), head, sequence, plane, place);
      }
    }
  }
#pragma unroll kBatch
  for (uint32_t place = offset.total + threadIdx.x; place < plan.width; place += blockDim.x) {
    plan.table.store(-1, head, sequence, 0, place);
    if (plan.planes == 2) plan.table.store(-1, head, sequence, 1, place);
  }
  if (threadIdx.x == blockDim.x - 1) {
    plan.lens.store(plan.picked_length(offset.total, is_picked(blocks - 1, blocks), length), head, sequence);
  }
}

}  // namespace

void sparse_block_table(const SparseJob& job, Launch& launch) {
  const int64_t ctas = job.lens.size(), most_items = std::max(job.width(), job.indices.size() / ctas);
  const unsigned threads =
      unsigned(32 * std::clamp<int64_t>(ceil_div<int64_t>(most_items, 32), 1, kMaxThreads / 32));
  Shorten shorten{SparsePlan(job), FastDivmod::of(uint32_t(job.batch())), FastDivmod::of(threads), nullptr,
                  fault_sink(launch)};
  const size_t bitmap_bytes = size_t{4} * Bitmap::words_for(shorten.plan.width);
  const bool shared = bitmap_bytes <= kMaxSharedBitmapBytes;
  auto chosen =
      most_items <= threads ? kernel<shorten_tables<1, true>>() : kernel<shorten_tables<kLongBatch, true>>();
  if (!shared) {
    explain_reason(launch, "a bitmap of ", shorten.plan.width, " blocks doesn't fit in shared memory");
    shorten.spilled_bitmaps = static_cast<uint32_t*>(scratch(launch, ctas * bitmap_bytes));
    chosen = kernel<shorten_tables<kLongBatch, false>>();
  }
  launch_kernel(launch, chosen, {unsigned(ctas), threads, shared ? bitmap_bytes : 0, true}, shorten);
}

}  // namespace kv::cuda
