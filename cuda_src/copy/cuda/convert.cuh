// Conversion of a batch through float32. Each vector is read once, and stays in registers until its row's
// scales are known.
#pragma once

#include "copy/cuda/batch_vectors.cuh"
#include "device/quantise.cuh"

namespace kv::cuda {

// Where a line's first scales lie.
struct alignas(Batch::kRecordBytes) ScalePlaces {
  char* at[2];
};

__device__ __forceinline__ ScalePlaces* scale_places(const Batch& batch) {
  return reinterpret_cast<ScalePlaces*>(batch_records() + 2 * batch.lines);
}

// What a CTA knows about a round's rows.
template <int kSrcBytes>
class BatchRows {
 public:
  struct alignas(Batch::kRecordBytes) Scales {
    DividerOf<8 * kSrcBytes> divider;
    float src_scale;
  };

  __device__ __forceinline__ BatchRows(const Batch& batch, const BatchThread& thread) : batch_(batch) {
    first_row_ = thread.place();
    place_in_row_ = batch.row_places.take_digit(first_row_);
    first_row_ += thread.team() * batch.line_rows.value;
  }

  __device__ __forceinline__ Scales* scales() const {
    return reinterpret_cast<Scales*>(batch_records() + 3 * batch_.lines);
  }
  // Of each vector of a row.
  __device__ __forceinline__ Largest<kSrcBytes>* largest(uint32_t row) const {
    return reinterpret_cast<Largest<kSrcBytes>*>(scales() + batch_.rows) + row * batch_.odd_row_places();
  }

  // The row of this thread's vector, and its place there.
  __device__ __forceinline__ uint32_t row(int turn) const {
    return first_row_ + turn * (batch_.teams * batch_.line_rows.value);
  }
  __device__ __forceinline__ uint32_t place_in_row() const { return place_in_row_; }

 private:
  const Batch& batch_;
  uint32_t first_row_, place_in_row_;
};

// Where the scales lie of the row that has this thread's number. False if there is none, or it has no source.
__device__ __forceinline__ bool find_own_row(const Batch& batch, uint32_t round_line, char* (&scales_at)[2]) {
  if (threadIdx.x >= batch.rows) return false;
  uint32_t line = threadIdx.x;
  const int32_t row_in_line = batch.line_rows.take_digit(line);
  line += round_line;
#pragma unroll
  for (int side : {kSrc, kDst})
    scales_at[side] = scale_places(batch)[line].at[side] + int64_t(row_in_line) * batch.row_scale_bytes[side];
  return row_in_line < line_ends(batch, kSrc)[line].count;
}

// Leaves each vector's largest magnitude for its row's thread.
template <int kBytes, int kTurns>
__device__ __forceinline__ void measure(const BatchThread& thread, const BatchRows<kBytes>& rows, DType type,
                                        const Vector<kBytes> (&vectors)[kTurns]) {
  if (thread.has_team()) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const float scale = kBytes == 1 ? rows.scales()[rows.row(turn)].src_scale : 1;
      rows.largest(rows.row(turn))[rows.place_in_row()] = Largest<kBytes>(vectors[turn], type, scale);
    }
  }
  __syncthreads();
}

// Computes and stores a row's scale, from the largest magnitudes of its vectors.
template <int kBytes>
__device__ __forceinline__ DividerOf<8 * kBytes> compute_scale(const Largest<kBytes>* of_vectors,
                                                               uint32_t count, const Conversion& conversion,
                                                               char* at) {
  Largest<kBytes> of_row = of_vectors[0];
#pragma unroll 4
  for (uint32_t place = 0; place < count; ++place) of_row.join(of_vectors[place]);
  const float largest = of_row.value(conversion.formats[kSrc].dtype);
  const float scale = conversion.finder.scale_for(largest);
  *global<float>(at) = scale;
  DividerOf<8 * kBytes> divider;
  divider.set_own_scale(scale, largest);
  return divider;
}

// `dst_scale` is that of this thread's own row, where the conversion has no array of them.
template <int kSrcBytes, int kDstBytes, bool kTransposes>
__device__ __forceinline__ void convert_round(const Batch& batch, const Conversion& conversion,
                                              uint32_t round_line, float dst_scale) {
  constexpr int kTurns = batch_turns(sizeof(Vector<kSrcBytes>));
  const DType src_type = conversion.formats[kSrc].dtype, dst_type = conversion.formats[kDst].dtype;
  const bool computes = kDstBytes == 1 && conversion.computes_scales();
  const BatchThread thread(batch, round_line);
  const BatchRows<kSrcBytes> rows(batch, thread);
  const bool streams = !kTransposes && kSrcBytes <= 2 && batch.streams;

  // Ask for the given scales and for the vectors together.
  float given[] = {conversion.formats[kSrc].scale, dst_scale};
  const bool reads[] = {kSrcBytes == 1 && conversion.has_scales[kSrc],
                        kDstBytes == 1 && conversion.has_scales[kDst] && !computes};
  char* scales_at[2] = {};
  if ((reads[kSrc] || reads[kDst]) && find_own_row(batch, round_line, scales_at)) {
    if (reads[kSrc]) given[kSrc] = *global<const float>(scales_at[kSrc]);
    if (reads[kDst]) given[kDst] = *global<const float>(scales_at[kDst]);
  }
  Vector<kSrcBytes> vectors[kTurns] = {};
  if (streams)
    load_held_vectors(thread, vectors);
  else
    load_vectors<kTransposes>(thread, conversion.vectors, vectors);

  // Each row's thread works out its scales for all the others.
  if constexpr (kSrcBytes == 1) {
    if (threadIdx.x < batch.rows) rows.scales()[threadIdx.x].src_scale = given[kSrc];
    __syncthreads();
  }
  if constexpr (kDstBytes == 1) {
    DividerOf<8 * kSrcBytes> divider{};
    if (computes) {
      measure(thread, rows, src_type, vectors);
      if (find_own_row(batch, round_line, scales_at))
        divider =
            compute_scale(rows.largest(threadIdx.x), batch.row_places.value, conversion, scales_at[kDst]);
      if (conversion.work == Work::kScalesOnly) return;
    } else if (threadIdx.x < batch.rows) {
      divider.set_scale(given[kDst]);
    }
    if (threadIdx.x < batch.rows) rows.scales()[threadIdx.x].divider = divider;
    __syncthreads();
  }

  // Convert the vectors, and store them. Narrow ones take fewer instructions if they are stored together, but
  // single words would then crowd each other.
  constexpr bool kIsWide = kDstBytes > 1;
  const bool stores_at_once = !kTransposes && (kIsWide || conversion.vectors.in_words[kDst]);
  Vector<kDstBytes> results[kTurns];
  auto convert_turns = [&](DType from, DType to) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const auto scales = rows.scales()[rows.row(turn)];
      float values[kVectorElements];
      dequantise(vectors[turn], from, scales.src_scale, values);
      if constexpr (kDstBytes == 1) scales.divider.divide(values);
      results[turn].encode(to, values);
      if (stores_at_once) store_turn<!kIsWide>(thread, turn, results[turn]);
    }
  };
  // One branch for all turns pays for its longer code only in a kernel that also transposes.
  if constexpr (kTransposes) {
    with_type<8 * kSrcBytes>(src_type, [&](auto from) {
      with_type<8 * kDstBytes>(dst_type, [&](auto to) { convert_turns(from.value, to.value); });
    });
  } else {
    convert_turns(src_type, dst_type);
  }
  if (!stores_at_once) store_vectors<kTransposes>(thread, conversion.vectors, results);
  if (streams) thread.release_source<kTurns>(rows.place_in_row() == 0);
}

template <int kSrcBytes, int kDstBytes, bool kTransposes>
__device__ __forceinline__ void convert_batch(const Batch& batch, const Conversion& conversion,
                                              const LocatedLine& located, uint32_t num_lines,
                                              float dst_scale) {
  const uint32_t line =
      publish<kTransposes * kSrcBytes, kTransposes * kDstBytes>(batch, located, conversion.vectors);
  if (threadIdx.x < batch.lines) scale_places(batch)[line] = {located.at[kSrcScale], located.at[kDstScale]};
#pragma unroll 1
  for (uint32_t round_line = 0; round_line < num_lines; round_line += batch.round_lines.value) {
    __syncthreads();
    convert_round<kSrcBytes, kDstBytes, kTransposes>(batch, conversion, round_line, dst_scale);
  }
}

}  // namespace kv::cuda
