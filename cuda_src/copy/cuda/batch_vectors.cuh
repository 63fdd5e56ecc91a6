// How a batch's thread loads and stores its vectors. All threads of a CTA make each call.
#pragma once

#include "copy/cuda/batch.cuh"
#include "device/launch.cuh"

namespace kv::cuda {

// The tiles of a round in shared memory, from where a warp reaches a transposed side in that side's order. A
// team's vector d holds element d of its eight lines.
template <int kBytes>
class TileExchange {
  static constexpr int kSide = kVectorElements;

 public:
  __device__ __forceinline__ explicit TileExchange(const Batch& batch) : batch_(batch) {}

  // These two reach a thread's own tile.
  __device__ __forceinline__ void get(const BatchThread& thread, Vector<kBytes> (&vectors)[kSide]) const {
    const Word* tile = own_tile(thread);
#pragma unroll
    for (int turn = 0; turn < kSide; ++turn) {
      const Word word = tile[turn];
      memcpy(vectors[turn].words, &word, sizeof word);
    }
  }

  __device__ __forceinline__ void put(const BatchThread& thread,
                                      const Vector<kBytes> (&vectors)[kSide]) const {
    Word* tile = own_tile(thread);
#pragma unroll
    for (int turn = 0; turn < kSide; ++turn) {
      Word word;
      memcpy(&word, vectors[turn].words, sizeof word);
      tile[turn] = word;
    }
  }

  // These two move all tiles between here and global memory.
  __device__ __forceinline__ void load(const BatchThread& thread, int64_t step) const {
    Share share{};
    if (!find_share(thread, kSrc, step, share)) return;
    Word words[kSide];
#pragma unroll
    for (int turn = 0; turn < kSide; ++turn, share.at += share.turn_bytes)
      words[turn] = *global<const Word>(share.at);
#pragma unroll
    for (int turn = 0; turn < kSide; ++turn) slot(share, turn) = words[turn];
  }

  __device__ __forceinline__ void store(const BatchThread& thread, int64_t step) const {
    Share share{};
    if (!find_share(thread, kDst, step, share)) return;
#pragma unroll
    for (int turn = 0; turn < kSide; ++turn, share.at += share.turn_bytes)
      *global<Word>(share.at) = slot(share, turn);
  }

 private:
  using Word = std::conditional_t<kBytes == 1, uint2, uint4>;

  // A thread's vectors in memory order: those of one team from `first` on, a line's places apart.
  struct Share {
    Word* team;
    uint32_t first;
    char* at;
    int64_t turn_bytes;
  };

  __device__ __forceinline__ bool find_share(const BatchThread& thread, int side, int64_t step,
                                             Share& share) const {
    uint32_t rest = threadIdx.x;
    const uint32_t low_team = batch_.tile_teams.take_digit(rest), first = batch_.places.take_digit(rest);
    const uint32_t team = rest * batch_.tile_teams.value + low_team;
    if (team >= batch_.teams) return false;
    const LineEnd end = line_ends(batch_, side)[thread.round_line() + team];
    share = {vectors_of(team), first, end.at + first * step, batch_.places.value * step};
    return end.is_tile && end.count > 0;
  }

  __device__ __forceinline__ Word* vectors_of(uint32_t team) const {
    char* start = reinterpret_cast<char*>(batch_records()) + batch_.exchange_start;
    return reinterpret_cast<Word*>(start) + team * batch_.team_vectors;
  }

  // A gap follows each tile, which spreads them over the banks.
  __device__ __forceinline__ Word* own_tile(const BatchThread& thread) const {
    return vectors_of(thread.team()) + thread.place() * (kSide + 1);
  }

  __device__ __forceinline__ Word& slot(const Share& share, int turn) const {
    const uint32_t vector = share.first + turn * batch_.places.value;
    return share.team[vector + vector / kSide];
  }

  const Batch& batch_;
};

template <int kBytes>
__device__ __forceinline__ void load_transposed(const BatchThread& thread, int64_t step, bool exchanged,
                                                Vector<kBytes> (&vectors)[kVectorElements]) {
  const TileExchange<kBytes> exchange(thread.batch());
  if (exchanged) {
    exchange.load(thread, step);
    __syncthreads();
  }
  char* at;
  if (!thread.has_tile(kSrc)) {
#pragma unroll
    for (int turn = 0; turn < kVectorElements; ++turn) {
      if (thread.find(kSrc, turn, at)) vectors[turn] = gather<kBytes>(at, step);
    }
  } else if (thread.find(kSrc, 0, at)) {
    if (exchanged) {
      exchange.get(thread, vectors);
    } else {
#pragma unroll
      for (int turn = 0; turn < kVectorElements; ++turn, at = settled(at + step)) vectors[turn].load(at);
    }
    transpose(vectors);
  }
}

template <bool kTransposes, int kBytes, int kTurns>
__device__ __forceinline__ void load_vectors(const BatchThread& thread, const Vectors& layout,
                                             Vector<kBytes> (&vectors)[kTurns]) {
  if constexpr (kTransposes) {
    if (layout.transposed[kSrc])
      return load_transposed(thread, layout.element_steps[kSrc], layout.exchanged[kSrc], vectors);
  }
  char* at;
  if (kBytes == 1 && layout.in_words[kSrc]) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (thread.find(kSrc, turn, at)) vectors[turn].load_words(at);
    }
    return;
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (thread.find(kSrc, turn, at)) vectors[turn].load(at);
  }
}

// For a destination that is not transposed.
template <bool kInWords, int kBytes>
__device__ __forceinline__ void store_turn(const BatchThread& thread, int turn,
                                           const Vector<kBytes>& vector) {
  char* at;
  if (thread.find(kDst, turn, at)) kInWords ? vector.store_words(at) : vector.store(at);
}

template <int kBytes>
__device__ __forceinline__ void store_transposed(const BatchThread& thread, int64_t step, bool exchanged,
                                                 Vector<kBytes> (&vectors)[kVectorElements]) {
  const TileExchange<kBytes> exchange(thread.batch());
  char* at;
  if (!thread.has_tile(kDst)) {
#pragma unroll
    for (int turn = 0; turn < kVectorElements; ++turn) {
      if (thread.find(kDst, turn, at)) scatter(vectors[turn], at, step);
    }
  } else if (thread.find(kDst, 0, at)) {
    transpose(vectors);
    if (exchanged) {
      exchange.put(thread, vectors);
    } else {
#pragma unroll
      for (int turn = 0; turn < kVectorElements; ++turn, at = settled(at + step)) vectors[turn].store(at);
    }
  }
  if (!exchanged) return;
  __syncthreads();
  exchange.store(thread, step);
}

template <bool kTransposes, int kBytes, int kTurns>
__device__ __forceinline__ void store_vectors(const BatchThread& thread, const Vectors& layout,
                                              Vector<kBytes> (&vectors)[kTurns]) {
  if constexpr (kTransposes) {
    if (layout.transposed[kDst])
      return store_transposed(thread, layout.element_steps[kDst], layout.exchanged[kDst], vectors);
  }
  if (kBytes == 1 && layout.in_words[kDst]) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) store_turn<true>(thread, turn, vectors[turn]);
  } else {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) store_turn<false>(thread, turn, vectors[turn]);
  }
}

}  // namespace kv::cuda
