// How a batch's thread loads and stores its vectors.
#pragma once

#include "copy/cuda/batch.cuh"
#include "device/launch.cuh"

namespace kv::cuda {

template <int kBytes>
__device__ __forceinline__ void load_transposed(const BatchThread& thread, int64_t step,
                                                Vector<kBytes> (&vectors)[kVectorElements]) {
  char* at;
  if (!thread.has_tile(kSrc)) {
#pragma unroll
    for (int turn = 0; turn < kVectorElements; ++turn) {
      if (thread.find(kSrc, turn, at)) vectors[turn] = gather<kBytes>(at, step);
    }
  } else if (thread.find(kSrc, 0, at)) {
#pragma unroll
    for (int turn = 0; turn < kVectorElements; ++turn, at = settled(at + step)) vectors[turn].load(at);
    transpose(vectors);
  }
}

template <bool kTransposes, int kBytes, int kTurns>
__device__ __forceinline__ void load_vectors(const BatchThread& thread, const Vectors& layout,
                                             Vector<kBytes> (&vectors)[kTurns]) {
  if constexpr (kTransposes) {
    if (layout.transposed[kSrc]) return load_transposed(thread, layout.element_steps[kSrc], vectors);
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
__device__ __forceinline__ void store_transposed(const BatchThread& thread, int64_t step,
                                                 Vector<kBytes> (&vectors)[kVectorElements]) {
  char* at;
  if (!thread.has_tile(kDst)) {
#pragma unroll
    for (int turn = 0; turn < kVectorElements; ++turn) {
      if (thread.find(kDst, turn, at)) scatter(vectors[turn], at, step);
    }
  } else if (thread.find(kDst, 0, at)) {
    transpose(vectors);
#pragma unroll
    for (int turn = 0; turn < kVectorElements; ++turn, at = settled(at + step)) vectors[turn].store(at);
  }
}

template <bool kTransposes, int kBytes, int kTurns>
__device__ __forceinline__ void store_vectors(const BatchThread& thread, const Vectors& layout,
                                              Vector<kBytes> (&vectors)[kTurns]) {
  if constexpr (kTransposes) {
    if (layout.transposed[kDst]) return store_transposed(thread, layout.element_steps[kDst], vectors);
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
