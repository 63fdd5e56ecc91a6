// The device side of batch.h. All threads of a CTA make each call.
#pragma once

#include "copy/cuda/batch.h"
#include "device/quantise.cuh"

namespace kv::cuda {

// One side of a line.
struct alignas(Batch::kRecordBytes) LineEnd {
  char* at;
  int32_t count;
};

struct alignas(Batch::kRecordBytes) LineScales {
  Divider divider;
  float src_scale;
};

// A thread's place in its lines, and what the CTA knows about them.
class BatchThread {
 public:
  __device__ __forceinline__ explicit BatchThread(const Batch& batch) : batch_(batch) {
    uint32_t rest = threadIdx.x;
    const uint32_t low_row = batch.low_rows.take_digit(rest);
    place_ = batch.places.take_digit(rest);
    const uint32_t row = rest * batch.low_rows.value + low_row;
    first_line_ = row < batch.rows ? row * batch.row_lines : 0;

    rest = place_;
    const int32_t first = batch.short_sizes[0].take_digit(rest),
                  second = batch.short_sizes[1].take_digit(rest);
#pragma unroll
    for (int side : {kSrc, kDst}) {
      offsets_[side] = int64_t(first) * batch.short_bytes[0][side] +
                       int64_t(second) * batch.short_bytes[1][side] +
                       int64_t(int32_t(rest)) * batch.long_bytes[side];
    }
    along_ = row < batch.rows ? rest : INT32_MAX;
  }

  // Tells the CTA where this thread's line lies.
  __device__ __forceinline__ void publish(const LocatedLine& located) const {
    if (has_own_line()) {
      ends(kSrc)[threadIdx.x] = {located.at[kSrc], located.zeros ? 0 : located.count};
      ends(kDst)[threadIdx.x] = {located.at[kDst], located.count};
    }
    __syncthreads();
  }

  __device__ __forceinline__ bool has_own_line() const { return threadIdx.x < batch_.lines; }
  __device__ __forceinline__ uint32_t line(int turn) const { return first_line_ + turn * batch_.turn_lines; }

  // Whether a side has an item for this turn, and where.
  __device__ __forceinline__ bool find(int side, int turn, char*& at) const {
    const LineEnd end = ends(side)[line(turn)];
    at = end.at + offsets_[side];
    return along_ < end.count;
  }

  __device__ __forceinline__ LineScales& scales(uint32_t line) const {
    return reinterpret_cast<LineScales*>(ends(2))[line];
  }

  // A line's largest magnitudes, one for each place.
  __device__ __forceinline__ float* largest(uint32_t line) const {
    return reinterpret_cast<float*>(ends(3)) + line * batch_.odd_places();
  }

  __device__ __forceinline__ void post_largest(int turn, float magnitude) const {
    if (along_ != INT32_MAX) largest(line(turn))[place_] = magnitude;
  }

 private:
  __device__ __forceinline__ LineEnd* ends(int side) const {
    extern __shared__ LineEnd line_records[];
    return line_records + side * batch_.lines;
  }

  const Batch& batch_;
  uint32_t place_, first_line_;
  int32_t along_;  // the long axis; past every count for a thread that has no row
  int64_t offsets_[2];
};

// A thread loads all its items, then stores them.
template <class Word>
__device__ __forceinline__ void copy_batch(const Batch& batch, const LocatedLine& located) {
  constexpr int kTurns = batch_turns(sizeof(Word));
  const BatchThread thread(batch);
  thread.publish(located);
  Word words[kTurns] = {};
  char* at;
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (thread.find(kSrc, turn, at)) words[turn] = *global<const Word>(at);
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (thread.find(kDst, turn, at)) *global<Word>(at) = words[turn];
  }
}

template <bool kTransposes, int kBytes, int kTurns>
__device__ __forceinline__ void load_vectors(const BatchThread& thread, const Vectors& layout,
                                             Vector<kBytes> (&vectors)[kTurns]) {
  const bool transposed = kTransposes && layout.transposed[kSrc];
  auto load_each = [&](auto load) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      char* at;
      if (thread.find(kSrc, transposed ? 0 : turn, at))
        load(vectors[turn], transposed ? at + int64_t(turn) * layout.element_steps[kSrc] : at);
    }
  };
  if (kBytes == 1 && layout.in_words[kSrc])
    load_each([](Vector<kBytes>& vector, const char* at) { vector.load_words(at); });
  else
    load_each([](Vector<kBytes>& vector, const char* at) { vector.load(at); });
  if constexpr (kTransposes) {
    if (transposed) transpose(vectors);
  }
}

template <bool kTransposes, int kBytes>
__device__ __forceinline__ void store_vector(const BatchThread& thread, const Vectors& layout, int turn,
                                             const Vector<kBytes>& vector) {
  const bool transposed = kTransposes && layout.transposed[kDst];
  char* at;
  if (!thread.find(kDst, transposed ? 0 : turn, at)) return;
  if (transposed) at += int64_t(turn) * layout.element_steps[kDst];
  if (kBytes == 1 && layout.in_words[kDst])
    vector.store_words(at);
  else
    vector.store(at);
}

// Computes and stores the scale of this thread's line, which is a whole row, and readies its divider.
template <int kBytes, int kTurns>
__device__ __forceinline__ void measure_rows(const Batch& batch, const BatchThread& thread,
                                             const Conversion& conversion, const LocatedLine& located,
                                             const Vector<kBytes> (&vectors)[kTurns], Divider& divider) {
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const float src_scale = kBytes == 1 ? thread.scales(thread.line(turn)).src_scale : 1;
    thread.post_largest(turn, largest_finite(vectors[turn], conversion.formats[kSrc].dtype, src_scale));
  }
  __syncthreads();
  if (located.count <= 0) return;
  const float* magnitudes = thread.largest(threadIdx.x);
  float largest = 0;
#pragma unroll 4
  for (uint32_t place = 0; place < batch.places.value; ++place) largest = fmaxf(largest, magnitudes[place]);
  const float scale = scale_for(largest, conversion.formats[kDst].dtype);
  *global<float>(located.at[kDstScale]) = scale;
  divider.set_own_scale(scale, largest);
}

// An item is a vector, which is read once and stays in registers until its line's scales are known.
// `uniform_scale` is the destination's, where the conversion has no array of them.
template <int kSrcBytes, int kDstBytes, bool kTransposes>
__device__ __forceinline__ void convert_batch(const Batch& batch, const Conversion& conversion,
                                              const LocatedLine& located, float uniform_scale) {
  constexpr int kTurns = batch_turns(sizeof(Vector<kSrcBytes>));
  const DType src_type = conversion.formats[kSrc].dtype, dst_type = conversion.formats[kDst].dtype;
  const bool computes = kDstBytes == 1 && conversion.computes_scales();
  const BatchThread thread(batch);

  // Ask for the given scales and for the vectors together.
  float given[] = {conversion.formats[kSrc].scale, uniform_scale};
  if (located.count > 0 && !located.zeros) {
    if (kSrcBytes == 1 && conversion.has_scales[kSrc])
      given[kSrc] = *global<const float>(located.at[kSrcScale]);
    if (kDstBytes == 1 && conversion.has_scales[kDst] && !computes)
      given[kDst] = *global<const float>(located.at[kDstScale]);
  }
  thread.publish(located);
  Vector<kSrcBytes> vectors[kTurns] = {};
  load_vectors<kTransposes>(thread, conversion.vectors, vectors);

  // Each line's thread works out its scales for all the others.
  if constexpr (kSrcBytes == 1) {
    if (thread.has_own_line()) thread.scales(threadIdx.x).src_scale = given[kSrc];
    __syncthreads();
  }
  if constexpr (kDstBytes == 1) {
    Divider divider;
    if (computes)
      measure_rows(batch, thread, conversion, located, vectors, divider);
    else if (located.count > 0)
      divider.set_scale(given[kDst]);
    if (conversion.work == Work::kScalesOnly) return;
    if (thread.has_own_line()) thread.scales(threadIdx.x).divider = divider;
    __syncthreads();
  }

  // Convert each vector, and store it at once unless it is to be transposed.
  Vector<kDstBytes> results[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const LineScales scales = thread.scales(thread.line(turn));
    float values[kVectorElements];
    dequantise(vectors[turn], src_type, scales.src_scale, values);
    if constexpr (kDstBytes == 1) scales.divider.divide(values);
    results[turn].encode(dst_type, values);
    if constexpr (!kTransposes) store_vector<false>(thread, conversion.vectors, turn, results[turn]);
  }
  if constexpr (kTransposes) {
    if (conversion.vectors.transposed[kDst]) transpose(results);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn)
      store_vector<true>(thread, conversion.vectors, turn, results[turn]);
  }
}

}  // namespace kv::cuda
