// Conversion of spans in vectors, with scales for groups and numbers of four bits.
//
// A CTA takes a batch of lines of one span. First one thread locates each line, and leaves its addresses in
// shared memory. Then the threads form teams as in batch.h. An item is read once and stays in registers, and
// the items of a group lie in neighbouring lanes, which share its largest magnitude.
#include "copy/cuda/rows.h"
#include "device/launch.cuh"
#include "device/quantise.cuh"
#include "device/warp.cuh"

namespace kv::cuda {
namespace {

// One side of a located line. Without numbers, a source is zeros and a destination is skipped.
struct alignas(16) RowEnd {
  char *numbers, *scales;
};

struct RowLine {
  RowEnd ends[2];
  float static_scales[2];
};
static_assert(VectorSpans::kLineBytes == sizeof(RowLine));

// The batch's lines, and then one that is skipped.
extern __shared__ RowLine row_lines[];

// The address of the array that holds a row, if it is `wanted` and there is a table.
__device__ __forceinline__ int64_t array_of(const LinearRows& rows, HeadIndex row, bool wanted) {
  const int32_t entry = row.layer * rows.entries[kLayer] + row.block * rows.entries[kBlock] +
                        row.token * rows.entries[kToken] + row.head * rows.entries[kHead];
  return wanted && rows.table ? __ldg(reinterpret_cast<const long long*>(rows.table) + entry) : 0;
}

__device__ __forceinline__ char* address_of(const LinearRows& rows, HeadIndex row, int64_t array) {
  return reinterpret_cast<char*>(rows.origin + row.layer * rows.bytes[kLayer] + row.block * rows.bytes[kBlock] +
                                 row.token * rows.bytes[kToken] + row.head * rows.bytes[kHead] + array);
}

__device__ __forceinline__ RowLine locate_line(const RowParams& params, const VectorSpan& span, uint32_t row) {
  RowLine line{{}, {1, 1}};
  RowPair pair;
  if (!params.find(row, pair)) return line;

  // The arrays' addresses are all asked for before any is used.
  const bool exists[] = {!pair.zeros, true};
  int64_t numbers[2], scales[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    numbers[side] = array_of(span.numbers[side], pair.sides[side], exists[side]);
    scales[side] = array_of(span.scales[side], pair.sides[side], exists[side]);
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    if (!exists[side]) continue;
    line.static_scales[side] = span.static_scales[side].of(pair.sides[side], span.formats[side]);
    line.ends[side].numbers = address_of(span.numbers[side], pair.sides[side], numbers[side]);
    if (span.formats[side].has_token_scales())
      line.ends[side].scales = address_of(span.scales[side], pair.sides[side], scales[side]);
  }
#pragma unroll 1
  for (int spare = 0; spare < span.spare_bytes; ++spare)
    *global<volatile char>(line.ends[kDst].scales + span.spare_start + spare) = 0;
  return line;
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

  __device__ __forceinline__ void dequantise(int index, DType type, float scale, float (&values)[8]) const {
    if constexpr (kBits == 4)
      dequantise_e2m1(words[index], scale, values);
    else
      cuda::dequantise(vector(index), type, scale, values);
  }

  // The largest finite magnitude of the numbers that this item stands for.
  __device__ __forceinline__ float largest(DType type, float scale) const {
    if constexpr (kBits == 16) {
      Largest<2> largest(vector(0), type, 1);
      largest.join(Largest<2>(vector(kVectors - 1), type, 1));
      return largest.value(type);
    } else {
      float largest = 0, values[8];
#pragma unroll
      for (int index = 0; index < kVectors; ++index) {
        dequantise(index, type, scale, values);
        largest = fmaxf(largest, largest_finite(values));
      }
      return largest;
    }
  }

  template <class Divider>
  __device__ __forceinline__ void quantise(int index, DType type, const Divider& divider, float (&values)[8]) {
    if constexpr (kBits == 4) {
      words[index] = divider.quantise_e2m1(values);
    } else {
      if constexpr (kBits == 8) divider.divide(values);
      Vector<kBits / 8> vector;
      vector.encode(type, values);
      memcpy(words + index * vector.kWords, vector.words, sizeof vector.words);
    }
  }
};

// Calls visit() with a scale's type as a constant, so that all turns share one branch.
template <class Visit>
__device__ __forceinline__ void with_scale_type(DType type, Visit visit) {
  if (type == kFloat32)
    visit(TypeTag<kFloat32>{});
  else if (type == kE8M0)
    visit(TypeTag<kE8M0>{});
  else
    visit(TypeTag<kE4M3>{});
}

// A thread's items at one place of its team's lines. All threads of the CTA make each call.
template <int kSrcBits, int kDstBits, int kShift>
class Items {
 public:
  static constexpr int kVectors = item_numbers(kDstBits) / 8, kTurns = row_turns(kSrcBits, kDstBits) >> kShift;
  static constexpr bool kReadsScales = kSrcBits <= 8, kWritesScales = kDstBits <= 8;
  using Source = Item<kSrcBits, kVectors>;
  using Result = Item<kDstBits, kVectors>;

  __device__ __forceinline__ Items(const VectorSpan& span, uint32_t first_place, uint32_t first_line,
                                   uint32_t num_lines)
      : span_(span), from_(span.formats[kSrc]), to_(span.formats[kDst]), num_lines_(num_lines) {
    uint32_t team = threadIdx.x;
    const uint32_t in_line = first_place + span.team_threads.take_digit(team);
    uint32_t row = in_line, item = span.row_places.take_digit(row);
    bool exists = team < span.teams && in_line < span.line_places;
    if constexpr (kWritesScales) {
      const uint32_t lane = item & ((1 << span.lane_bits) - 1), group = item >> span.lane_bits;
      item = group * span.group_items + lane;
      exists = exists && lane < span.group_items;
      starts_group_ = lane == 0;
      scale_offsets_[kDst] = row * span.row_scale_bytes[kDst] + group * (to_.scale_dtype == kFloat32 ? 4 : 1);
    }
    if constexpr (kReadsScales) {
      const uint32_t group = span.src_group_items.quotient(span.first_src_item + item);
      scale_offsets_[kSrc] = row * span.row_scale_bytes[kSrc] + group * (from_.scale_dtype == kFloat32 ? 4 : 1);
    }
    offsets_[kSrc] = row * span.row_bytes[kSrc] + item * Source::kBytes;
    offsets_[kDst] = row * span.row_bytes[kDst] + item * Result::kBytes;
    first_line_ = exists ? first_line + team : num_lines;
  }

  // Asks for all the items and their scales, and then widens the scales.
  __device__ __forceinline__ void load() {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const char* numbers = line(turn).ends[kSrc].numbers;
      if (numbers) items_[turn].load(numbers + offsets_[kSrc]);
      src_scales_[turn] = kReadsScales ? line(turn).static_scales[kSrc] : 1;
    }
    if (!kReadsScales || !from_.has_token_scales()) return;
    with_scale_type(from_.scale_dtype, [&](auto type) {
      uint32_t bits[kTurns] = {};
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const char* scales = line(turn).ends[kSrc].scales;
        if (scales) bits[turn] = *global<const ScaleBits<type.value>>(scales + scale_offsets_[kSrc]);
      }
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn)
        src_scales_[turn] = widen_scale(bits[turn], type.value, src_scales_[turn]);
    });
  }

  // Finds the destination's scales. A group's first lane stores one that is computed.
  __device__ __forceinline__ void find_scales() {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) dst_scales_[turn] = line(turn).static_scales[kDst];
    if (!to_.has_token_scales()) return;
    float largest[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) largest[turn] = items_[turn].largest(from_.dtype, src_scales_[turn]);
#pragma unroll 1
    for (uint32_t distance = 1; distance < span_.group_items; distance *= 2) {
#pragma unroll
      for (float& own : largest) own = fmaxf(own, __shfl_xor_sync(kAllLanes, own, distance));
    }
    const ScaleFinder finder(to_.rule, kDstBits == 4 ? kE2M1 : to_.dtype);
    with_scale_type(to_.scale_dtype, [&](auto type) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const uint32_t bits = narrow_scale(finder.scale_for(largest[turn]), type.value, dst_scales_[turn]);
        char* scales = line(turn).ends[kDst].scales;
        if (scales && starts_group_) *global<ScaleBits<type.value>>(scales + scale_offsets_[kDst]) = bits;
        dst_scales_[turn] = widen_scale(bits, type.value, dst_scales_[turn]);
        // Division changes none of these numbers, and a tiny scale would send Divider its slow way.
        if (kSrcBits != 16 && largest[turn] == 0 && dst_scales_[turn] != 0) dst_scales_[turn] = 1;
      }
    });
  }

  // Converts the items of the first `num_lines` lines, and stores them.
  __device__ __forceinline__ void store(uint32_t num_lines) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (turn && turn * span_.teams >= num_lines) break;
      DividerOf<kSrcBits> divider;
      bool vanishes = false;
      if constexpr (kWritesScales) {
        vanishes = dst_scales_[turn] == 0 && to_.has_token_scales();
        divider.set_scale(vanishes ? 1 : dst_scales_[turn]);
      }
      Result result;
#pragma unroll
      for (int index = 0; index < kVectors; ++index) {
        float values[8];
        items_[turn].dequantise(index, from_.dtype, src_scales_[turn], values);
        result.quantise(index, to_.dtype, divider, values);
      }
      if (vanishes) result = {};
      if constexpr (kSrcBits == 16 && kDstBits == 16) {
        if (span_.unchanged) result = items_[turn];
      }
      char* numbers = line(turn).ends[kDst].numbers;
      if (numbers) result.store(numbers + offsets_[kDst]);
    }
  }

 private:
  template <DType kType>
  using ScaleBits = std::conditional_t<kType == kFloat32, uint32_t, uint8_t>;

  __device__ __forceinline__ const RowLine& line(int turn) const {
    return row_lines[min(first_line_ + turn * span_.teams, num_lines_)];
  }

  const VectorSpan& span_;
  const Format &from_, &to_;
  uint32_t first_line_, num_lines_;
  int32_t offsets_[2], scale_offsets_[2];
  bool starts_group_;
  Source items_[kTurns] = {};
  float src_scales_[kTurns], dst_scales_[kTurns];
};

template <int kSrcBits, int kDstBits, int kShift>
__device__ __forceinline__ void convert_lines(const VectorSpan& span, uint32_t num_lines) {
  using Round = Items<kSrcBits, kDstBits, kShift>;
#pragma unroll 1
  for (uint32_t line = 0, place = 0; line < num_lines;) {
    Round items(span, place, line, num_lines);
    items.load();
    if constexpr (Round::kWritesScales) items.find_scales();
    items.store(num_lines - line);
    place += span.team_threads.value;
    if (place < span.line_places) continue;
    place = 0;
    line += Round::kTurns * span.teams;
  }
}

// A CTA takes one batch, or several if the launch is bounded.
template <int kSrcBits, int kDstBits, int kShift = 0, int kRegs = 64>
__global__ void __maxnreg__(kRegs)
    convert_row_vectors(const __grid_constant__ RowParams params, const __grid_constant__ VectorSpans spans) {
#pragma unroll 1
  for (uint32_t number = blockIdx.x;;) {
    // Find the batch's span and lines.
    uint32_t stripe = number, index = 0;
    const uint32_t cta = spans.stripe_ctas.take_digit(stripe);
#pragma unroll
    for (int next = 1; next < VectorSpans::kMaxSpans; ++next) index += cta >= spans.spans[next].first_cta;
    const VectorSpan& span = spans.spans[index];
    const uint32_t first = (cta - span.first_cta) * span.cta_lines;
    const uint32_t num_lines = min(span.cta_lines, spans.stripe_lines - first);

    // Locate them, and convert them.
#pragma unroll 1
    for (uint32_t line = threadIdx.x; line < num_lines; line += blockDim.x)
      row_lines[line] = locate_line(params, span, (stripe * spans.stripe_lines + first + line) * spans.line_rows);
    if (threadIdx.x == blockDim.x - 1) row_lines[num_lines] = {{}, {1, 1}};
    __syncthreads();
    if (span.is_tail)
      convert_lines<tail_bits(kSrcBits), tail_bits(kDstBits), 0>(span, num_lines);
    else
      convert_lines<kSrcBits, kDstBits, kShift>(span, num_lines);
    number += gridDim.x;
    if (number >= spans.num_batches) return;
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
#define V(S, D) if (src_bits == S && dst_bits == D && knob("KV_RV", 0) == 1) chosen = kernel<convert_row_vectors<S, D, 1, (S == 16 ? 48 : 40)>>();
  V(16, 4) V(16, 8) V(8, 16) V(4, 16)
  const size_t shared_bytes = (spans.stripe_lines + 1) * VectorSpans::kLineBytes;
  launch_kernel(launch, chosen, {grid.ctas, grid.threads, shared_bytes}, params, spans);
}

}  // namespace kv::cuda
