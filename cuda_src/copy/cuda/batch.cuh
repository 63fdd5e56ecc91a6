// The device side of batch.h. All threads of a CTA make each call that moves items.
#pragma once

#include "copy/cuda/batch.h"
#include "copy/cuda/streaming.cuh"
#include "device/packed_vector.cuh"
#include "device/warp.cuh"

namespace kv::cuda {

// One side of a line.
struct alignas(Batch::kRecordBytes) LineEnd {
  char* at;
  int32_t count;
  int32_t is_tile;  // the eight lines around it lie side by side, and aligned
};

__device__ __forceinline__ LineEnd* batch_records() {
  extern __shared__ LineEnd records[];
  return records;
}

__device__ __forceinline__ LineEnd* line_ends(const Batch& batch, int side) {
  return batch_records() + side * batch.lines;
}

// All lanes of a warp make this call.
template <int kBytes>
__device__ __forceinline__ bool is_in_tile(const LineEnd& end, int32_t step_bits) {
  constexpr int kSide = kVectorElements;
  const uint64_t corner = reinterpret_cast<uint64_t>(end.at) - threadIdx.x % kSide * kBytes;
  const uint64_t first_corner = __shfl_sync(kAllLanes, corner, 0, kSide);
  const int32_t first_count = __shfl_sync(kAllLanes, end.count, 0, kSide);
  const bool fits =
      corner == first_corner && end.count == first_count && (corner | step_bits) % (kSide * kBytes) == 0;
  return uint8_t(__ballot_sync(kAllLanes, fits) >> threadIdx.x % 32 / kSide * kSide) == 0xff;
}

// Leaves the ends of the line that this thread has located, and returns the number by which the CTA knows it.
// With widths, a side may be transposed: a team's turns then get eight lines that were located in a row.
template <int kSrcBytes = 0, int kDstBytes = 0>
__device__ __forceinline__ uint32_t publish(const Batch& batch, const LocatedLine& located,
                                            const Vectors& layout = {}) {
  LineEnd src{located.at[kSrc], located.zeros ? 0 : located.count}, dst{located.at[kDst], located.count};
  uint32_t line = threadIdx.x;
  if constexpr (kSrcBytes > 0) {
    if (threadIdx.x / 32 * 32 < batch.lines && layout.transposes()) {
      src.is_tile = is_in_tile<kSrcBytes>(src, layout.step_bits[kSrc]);
      dst.is_tile = is_in_tile<kDstBytes>(dst, layout.step_bits[kDst]);
      const uint32_t in_round = batch.round_lines.take_digit(line);
      line = line * batch.round_lines.value + in_round % kVectorElements * batch.teams +
             in_round / kVectorElements;
    }
  }
  if (threadIdx.x < batch.lines) {
    line_ends(batch, kSrc)[line] = src;
    line_ends(batch, kDst)[line] = dst;
  }
  return line;
}

// A thread's place in its team's lines, for the round that starts at `round_line`.
class BatchThread {
 public:
  __device__ __forceinline__ explicit BatchThread(const Batch& batch, uint32_t round_line = 0)
      : batch_(batch) {
    uint32_t rest = threadIdx.x;
    const uint32_t low_place = batch.low_places.take_digit(rest), low_team = batch.low_teams.take_digit(rest);
    place_ = batch.high_places.take_digit(rest) * batch.low_places.value + low_place;
    const uint32_t team = rest * batch.low_teams.value + low_team;
    team_ = team < batch.teams ? team : 0;
    first_line_ = round_line + team_;

    rest = place_;
    const int32_t first = batch.short_sizes[0].take_digit(rest),
                  second = batch.short_sizes[1].take_digit(rest);
#pragma unroll
    for (int side : {kSrc, kDst}) {
      offsets_[side] = int64_t(first) * batch.short_bytes[0][side] +
                       int64_t(second) * batch.short_bytes[1][side] +
                       int64_t(int32_t(rest)) * batch.long_bytes[side];
    }
    along_ = team < batch.teams ? rest : INT32_MAX;
  }

  __device__ __forceinline__ bool has_team() const { return along_ != INT32_MAX; }
  __device__ __forceinline__ uint32_t place() const { return place_; }
  __device__ __forceinline__ uint32_t team() const { return team_; }

  // Whether a side has an item for this turn, and where.
  __device__ __forceinline__ bool find(int side, int turn, char*& at) const {
    const LineEnd* end = line_ends(batch_, side) + first_line_ + turn * batch_.teams;
    const uint4 words = *reinterpret_cast<const uint4*>(end);  // in one load
    uint64_t start;
    memcpy(&start, &words, sizeof start);
    at = reinterpret_cast<char*>(start) + offsets_[side];
    return along_ < int32_t(words.z);
  }

  // Sets back the cache lines that this warp has loaded as streaming.cuh says, and used. A lane does so for
  // the line of its item if that starts the line, a row or the warp's load.
  template <int kTurns>
  __device__ __forceinline__ void release_source(bool starts_row) const {
    const bool starts = starts_row || threadIdx.x % 32 == 0;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      char* at;
      if (find(kSrc, turn, at) && (starts || reinterpret_cast<uintptr_t>(at) % kLineBytes == 0))
        release_line(at);
    }
  }

  // Whether a transposed side has this thread's items as one tile.
  __device__ __forceinline__ bool has_tile(int side) const {
    return line_ends(batch_, side)[first_line_].is_tile;
  }

 private:
  const Batch& batch_;
  uint32_t place_, team_, first_line_;
  int32_t along_;  // the long axis; past every count for a thread that has no team
  int64_t offsets_[2];
};

// A thread loads all its items, then stores them.
template <class Word>
__device__ __forceinline__ void copy_batch(const Batch& batch, const LocatedLine& located) {
  constexpr int kTurns = batch_turns(sizeof(Word));
  publish(batch, located);
  if (batch.prefetches_ends && threadIdx.x / 32 * 32 < batch.lines)
    prefetch_ends(located.at[kDst], max(located.count, 0) * sizeof(Word));
  const BatchThread thread(batch);
  __syncthreads();
  Word words[kTurns] = {};
  char* at;
  if (batch.streams) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (thread.find(kSrc, turn, at)) words[turn] = load_held<Word>(at);
    }
  } else {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (thread.find(kSrc, turn, at)) words[turn] = *global<const Word>(at);
    }
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (thread.find(kDst, turn, at)) *global<Word>(at) = words[turn];
  }
  if (batch.streams) thread.release_source<kTurns>(thread.place() == 0);
}

template <int kBytes, int kTurns>
__device__ __forceinline__ void load_held_vectors(const BatchThread& thread,
                                                  Vector<kBytes> (&vectors)[kTurns]) {
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    char* at;
    if (!thread.find(kSrc, turn, at)) continue;
    const auto word = load_held<std::conditional_t<kBytes == 1, uint2, uint4>>(at);
    memcpy(vectors[turn].words, &word, sizeof word);
  }
}

}  // namespace kv::cuda
