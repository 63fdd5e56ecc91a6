// Conversion of spans in vectors, with scales for groups and numbers of four bits.
//
// A CTA takes a batch of rows. First one thread locates each row of each span, and leaves its addresses in
// shared memory. Then the threads take a span's items in turns, row after row. An item is read once and stays
// in registers, and the items of a group lie in neighbouring lanes, which share its largest magnitude.
#include "copy/cuda/rows.h"
#include "device/launch.cuh"
#include "device/quantise.cuh"
#include "device/warp.cuh"

namespace kv::cuda {
namespace {

// One side of a located row. Without numbers, a source is zeros and a destination is skipped.
struct alignas(16) RowEnd {
  char *numbers, *scales;
};

// The rows of one span in shared memory.
struct LocatedRows {
  RowEnd* ends[2];
  float* static_scales[2];

  __device__ __forceinline__ LocatedRows(const VectorSpans& batch, uint32_t span) {
    extern __shared__ RowEnd all_ends[];
    const uint32_t all = batch.count * batch.rows.value, first = span * batch.rows.value;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      ends[side] = all_ends + side * all + first;
      static_scales[side] = reinterpret_cast<float*>(all_ends + 2 * all) + side * all + first;
    }
  }
};
static_assert(VectorSpans::kRowBytes == 2 * (sizeof(RowEnd) + sizeof(float)));

__device__ __forceinline__ char* address_of(const LinearRows& rows, HeadIndex row) {
  const uint32_t indices[] = {row.layer, row.block, row.token, row.head};
  int64_t bytes = rows.origin;
  int32_t entry = 0;
#pragma unroll
  for (int axis = 0; axis < kDim; ++axis) {
    bytes += indices[axis] * rows.bytes[axis];
    entry += indices[axis] * rows.entries[axis];
  }
  if (rows.table) bytes += __ldg(reinterpret_cast<const long long*>(rows.table) + entry);
  return reinterpret_cast<char*>(bytes);
}

__device__ __forceinline__ void locate_rows(const RowParams& params, const VectorSpans& batch,
                                            uint32_t first_row) {
#pragma unroll 1
  for (uint32_t number = threadIdx.x; number < batch.count * batch.rows.value; number += blockDim.x) {
    uint32_t index = number;
    const uint32_t row = batch.rows.take_digit(index);
    const VectorSpan& span = batch.spans[index];
    const LocatedRows located(batch, index);
    RowPair pair;
    const bool found = params.find(first_row + row, pair);
    RowEnd ends[2] = {};
    float static_scales[] = {1, 1};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (!found || (side == kSrc && pair.zeros)) continue;
      ends[side].numbers = address_of(span.numbers[side], pair.sides[side]);
      if (span.formats[side].has_token_scales())
        ends[side].scales = address_of(span.scales[side], pair.sides[side]);
      static_scales[side] = span.static_scales[side].of(pair.sides[side], span.formats[side]);
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      located.ends[side][row] = ends[side];
      located.static_scales[side][row] = static_scales[side];
    }
#pragma unroll 1
    for (int spare = 0; found && spare < span.spare_bytes; ++spare)
      *global<char>(ends[kDst].scales + span.spare_start + spare) = 0;
  }
}

// The bits of kVectors times eight numbers.
template <int kBits, int kVectors>
struct Item {
  static constexpr int kWords = kBits * kVectors / 4, kBytes = 4 * kWords;
  using Access = std::conditional_t<kWords == 1, uint32_t, std::conditional_t<kWords == 2, uint2, uint4>>;

  uint32_t words[kWords];

  __device__ __forceinline__ void load(const char* at) {
#pragma unroll
    for (int index = 0; index < kBytes / int(sizeof(Access)); ++index) {
      const Access access = global<const Access>(at)[index];
      memcpy(words + 4 * index, &access, sizeof access);
    }
  }

  __device__ __forceinline__ void store(char* at) const {
#pragma unroll
    for (int index = 0; index < kBytes / int(sizeof(Access)); ++index) {
      Access access;
      memcpy(&access, words + 4 * index, sizeof access);
      global<Access>(at)[index] = access;
    }
  }

  template <int kVectorBytes = kBits / 8>
  __device__ __forceinline__ Vector<kVectorBytes> vector(int index) const {
    Vector<kVectorBytes> vector;
    memcpy(vector.words, words + index * vector.kWords, sizeof vector.words);
    return vector;
  }

  __device__ __forceinline__ void dequantise(DType type, float scale, float (&values)[kVectors][8]) const {
#pragma unroll
    for (int index = 0; index < kVectors; ++index) {
      if constexpr (kBits == 4)
        dequantise_e2m1(words[index], scale, values[index]);
      else
        cuda::dequantise(vector(index), type, scale, values[index]);
    }
  }

  // The largest finite magnitude of `values`, which this item stands for.
  __device__ __forceinline__ float largest(DType type, const float (&values)[kVectors][8]) const {
    if constexpr (kBits == 16) {
      Largest<2> largest(vector(0), type, 1);
      largest.join(Largest<2>(vector(kVectors - 1), type, 1));
      return largest.value(type);
    } else {
      return fmaxf(largest_finite(values[0]), largest_finite(values[kVectors - 1]));
    }
  }

  __device__ __forceinline__ void quantise(DType type, const Divider& divider, float (&values)[kVectors][8]) {
#pragma unroll
    for (int index = 0; index < kVectors; ++index) {
      if constexpr (kBits == 4) {
        words[index] = divider.quantise_e2m1(values[index]);
      } else {
        if constexpr (kBits == 8) divider.divide(values[index]);
        Vector<kBits / 8> vector;
        vector.encode(type, values[index]);
        memcpy(words + index * vector.kWords, vector.words, sizeof vector.words);
      }
    }
  }
};

// Where a thread's item lies in the batch.
struct Place {
  uint32_t row, item, group;
  bool starts_group, exists;

  template <bool kInGroups>
  static __device__ __forceinline__ Place of(const VectorSpan& span, uint32_t num_rows, uint32_t number) {
    const uint32_t place = span.places.take_digit(number);
    const uint32_t lane = kInGroups ? place & ((1 << span.lane_bits) - 1) : 0;
    const uint32_t group = kInGroups ? place >> span.lane_bits : 0;
    return {min(number, num_rows - 1), kInGroups ? group * span.group_items + lane : place, group, lane == 0,
            number < num_rows && (!kInGroups || lane < span.group_items)};
  }
};

// All threads of the CTA make this call.
template <int kSrcBits, int kDstBits>
__device__ __forceinline__ void convert_span(const VectorSpan& span, const LocatedRows& located,
                                             uint32_t num_rows) {
  constexpr int kVectors = item_numbers(kDstBits) / 8, kTurns = row_turns(kSrcBits, kDstBits);
  constexpr bool kReadsScales = kSrcBits <= 8, kWritesScales = kDstBits <= 8;
  using Source = Item<kSrcBits, kVectors>;
  using Result = Item<kDstBits, kVectors>;
  const Format &from = span.formats[kSrc], &to = span.formats[kDst];
  const uint32_t count = num_rows * span.places.value;
#pragma unroll 1
  for (uint32_t first = 0; first < count; first += kTurns * blockDim.x) {
    auto place_of = [&](int turn) {
      return Place::of<kWritesScales>(span, num_rows, first + turn * blockDim.x + threadIdx.x);
    };

    // Ask for all the items and their scales.
    Source items[kTurns] = {};
    uint32_t scale_bits[kTurns] = {};
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const Place place = place_of(turn);
      const RowEnd src = located.ends[kSrc][place.row];
      const bool reads = place.exists && src.numbers;
      if (reads) items[turn].load(src.numbers + place.item * Source::kBytes);
      if constexpr (kReadsScales) {
        const uint32_t group = span.src_group_items.quotient(span.first_src_item + place.item);
        const bool reads_scale = reads && from.has_token_scales(), is_wide = from.scale_dtype == kFloat32;
        if (reads_scale && is_wide) scale_bits[turn] = global<const uint32_t>(src.scales)[group];
        if (reads_scale && !is_wide) scale_bits[turn] = global<const uint8_t>(src.scales)[group];
      }
    }

#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (first + turn * blockDim.x >= count) break;
      const Place place = place_of(turn);
      const RowEnd dst = located.ends[kDst][place.row];
      const bool writes = place.exists && dst.numbers;

      // Widen the item.
      float scale = kReadsScales ? located.static_scales[kSrc][place.row] : 1, values[kVectors][8];
      if (kReadsScales && from.has_token_scales())
        scale = widen_scale(scale_bits[turn], from.scale_dtype, scale);
      items[turn].dequantise(from.dtype, scale, values);

      // Find the destination's scale. The group's first lane stores one that is computed.
      Divider divider;
      bool vanishes = false;
      if constexpr (kWritesScales) {
        scale = located.static_scales[kDst][place.row];
        if (to.has_token_scales()) {
          float largest = items[turn].largest(from.dtype, values);
#pragma unroll 1
          for (uint32_t distance = 1; distance < span.group_items; distance *= 2)
            largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
          const DType type = kDstBits == 4 ? kE2M1 : to.dtype;
          const uint32_t bits = narrow_scale(to.rule.scale_for(largest, type), to.scale_dtype, scale);
          const bool stores = writes && place.starts_group, is_wide = to.scale_dtype == kFloat32;
          if (stores && is_wide) global<uint32_t>(dst.scales)[place.group] = bits;
          if (stores && !is_wide) global<uint8_t>(dst.scales)[place.group] = uint8_t(bits);
          scale = widen_scale(bits, to.scale_dtype, scale);
          vanishes = scale == 0;
          if (vanishes || largest == 0) scale = 1;
        }
        divider.set_scale(scale);
      }

      // Narrow it, and store it.
      Result result;
      result.quantise(to.dtype, divider, values);
      if (vanishes) result = {};
      if constexpr (kSrcBits == 16 && kDstBits == 16) {
        if (span.unchanged) result = items[turn];
      }
      if (writes) result.store(dst.numbers + place.item * Result::kBytes);
    }
  }
}

// A CTA takes one batch, or several if the launch is bounded.
template <int kSrcBits, int kDstBits>
__global__ void __launch_bounds__(kMaxRowThreads)
    convert_row_vectors(const __grid_constant__ RowParams params, const __grid_constant__ VectorSpans batch) {
#pragma unroll 1
  for (uint32_t number = blockIdx.x;;) {
    locate_rows(params, batch, number * batch.rows.value);
    __syncthreads();
#pragma unroll 1
    for (uint32_t index = 0; index < batch.count; ++index) {
      const VectorSpan& span = batch.spans[index];
      const LocatedRows located(batch, index);
      if (span.is_tail)
        convert_span<tail_bits(kSrcBits), tail_bits(kDstBits)>(span, located, batch.rows.value);
      else
        convert_span<kSrcBits, kDstBits>(span, located, batch.rows.value);
    }
    number += gridDim.x;
    if (number >= batch.num_batches) return;
    __syncthreads();
  }
}

template <int kSrcBits>
auto kernel_to(int dst_bits) {
  if constexpr (kSrcBits <= 8) {
    if (dst_bits == 16) return kernel<convert_row_vectors<kSrcBits, 16>>();
    if (dst_bits == 32) return kernel<convert_row_vectors<kSrcBits, 32>>();
  }
  return dst_bits == 4 ? kernel<convert_row_vectors<kSrcBits, 4>>()
                       : kernel<convert_row_vectors<kSrcBits, 8>>();
}

}  // namespace

void launch_row_vectors(const Launch& launch, CopyGrid grid, const RowParams& params,
                        const VectorSpans& spans, int src_bits, int dst_bits) {
  auto chosen = src_bits == 4    ? kernel_to<4>(dst_bits)
                : src_bits == 8  ? kernel_to<8>(dst_bits)
                : src_bits == 16 ? kernel_to<16>(dst_bits)
                                 : kernel_to<32>(dst_bits);
  const size_t shared_bytes = spans.count * spans.rows.value * VectorSpans::kRowBytes;
  launch_kernel(launch, chosen, {grid.ctas, grid.threads, shared_bytes}, params, spans);
}

}  // namespace kv::cuda
