// Conversion of spans in vectors, with scales for groups and numbers of four bits.
//
// A CTA takes a batch of lines of one span. First one thread locates each line, and leaves its addresses in
// shared memory. Then the threads form teams as in batch.h. An item is read once and stays in registers, and
// the items of a group lie in neighbouring lanes, which share its largest magnitude.
#include "copy/cuda/row_lines.cuh"
#include "device/launch.cuh"
#include "device/quantise.cuh"
#include "device/warp.cuh"
#include "device/widen.cuh"

namespace kv::cuda {
namespace {

// The batch's lines, and then one that is skipped.
extern __shared__ RowLine row_lines[];

// Calls visit() with a type of kBits as a constant, so that all of an item's vectors share one branch.
template <int kBits, class Visit>
__device__ __forceinline__ void with_type(DType type, Visit visit) {
  if constexpr (kBits == 8)
    with_byte_format(type, visit);
  else if constexpr (kBits == 16)
    type == kBFloat16 ? visit(TypeTag<kBFloat16>{}) : visit(TypeTag<kFloat16>{});
  else
    visit(TypeTag<kBits == 4 ? kE2M1 : kFloat32>{});
}

// The bits of kVectors times eight numbers.
template <int kBits, int kVectors>
struct Item {
  static constexpr int kWords = kBits * kVectors / 4, kBytes = 4 * kWords, kNumbers = 8 * kVectors;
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

  __device__ __forceinline__ void dequantise(DType type, float scale, float (&values)[kNumbers]) const {
    with_type<kBits>(type, [&](auto tag) {
#pragma unroll
      for (int index = 0; index < kVectors; ++index) {
        if constexpr (kBits == 4)
          dequantise_e2m1(words[index], scale, eight(values, index));
        else
          cuda::dequantise(vector(index), tag.value, scale, eight(values, index));
      }
    });
  }

  // The largest finite magnitude of the numbers that this item stands for.
  __device__ __forceinline__ float largest(DType type, float scale) const {
    if constexpr (kBits == 16) {
      Largest<2> largest(vector(0), type, 1);
      largest.join(Largest<2>(vector(kVectors - 1), type, 1));
      return largest.value(type);
    } else {
      float values[kNumbers];
      dequantise(type, scale, values);
      return largest_finite(values);
    }
  }

  template <class Divider>
  __device__ __forceinline__ void quantise(DType type, const Divider& divider, float (&values)[kNumbers]) {
    if constexpr (kBits == 4) {
      divider.quantise_e2m1(values, words);
    } else {
      if constexpr (kBits == 8) divider.divide(values);
      with_type<kBits>(type, [&](auto tag) {
#pragma unroll
        for (int index = 0; index < kVectors; ++index) {
          Vector<kBits / 8> vector;
          vector.encode(tag.value, eight(values, index));
          memcpy(words + index * vector.kWords, vector.words, sizeof vector.words);
        }
      });
    }
  }

  static __device__ __forceinline__ auto& eight(float (&values)[kNumbers], int index) {
    return reinterpret_cast<float (&)[8]>(values[8 * index]);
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

// A thread's place in its team's lines. All threads of the CTA make each call.
template <int kSrcBits, int kDstBits>
class RowThread {
 public:
  static constexpr int kVectors = item_numbers(kDstBits) / 8, kTurns = row_turns(kSrcBits, kDstBits);
  static constexpr bool kReadsScales = kSrcBits <= 8, kWritesScales = kDstBits <= 8;
  using Source = Item<kSrcBits, kVectors>;
  using Result = Item<kDstBits, kVectors>;

  struct Round {
    Source items[kTurns];
    uint32_t scale_bits[kTurns];
  };

  __device__ __forceinline__ RowThread(const VectorSpan& span, uint32_t first_place, uint32_t num_lines)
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
      scale_offsets_[kSrc] =
          row * span.row_scale_bytes[kSrc] + group * (from_.scale_dtype == kFloat32 ? 4 : 1);
    }
    offsets_[kSrc] = row * span.row_bytes[kSrc] + item * Source::kBytes;
    offsets_[kDst] = row * span.row_bytes[kDst] + item * Result::kBytes;
    team_ = exists ? team : num_lines;
  }

  // Asks for the items of the round that starts at this line, and for their scales.
  __device__ __forceinline__ Round load(uint32_t round_line) const {
    Round round = {};
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const RowEnd src = line(round_line, turn).ends[kSrc];
      if (src.numbers) round.items[turn].load(src.numbers + offsets_[kSrc]);
      if constexpr (kReadsScales) {
        const char* at = src.scales + scale_offsets_[kSrc];
        const bool is_wide = from_.scale_dtype == kFloat32;
        if (src.scales && is_wide) round.scale_bits[turn] = *global<const uint32_t>(at);
        if (src.scales && !is_wide) round.scale_bits[turn] = *global<const uint8_t>(at);
      }
    }
    return round;
  }

  __device__ __forceinline__ void convert(uint32_t round_line, const Round& round) const {
    // Widen the source's scales.
    const RowLine* lines[kTurns];
    float src_scales[kTurns], dst_scales[kTurns];
    uint32_t kept_bits[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      lines[turn] = &line(round_line, turn);
      src_scales[turn] = kReadsScales ? lines[turn]->static_scales[kSrc] : 1;
      dst_scales[turn] = lines[turn]->static_scales[kDst];
      kept_bits[turn] = UINT32_MAX;
    }
    if (kReadsScales && from_.has_token_scales()) {
      with_scale_type(from_.scale_dtype, [&](auto type) {
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn)
          src_scales[turn] = widen_scale(round.scale_bits[turn], type.value, src_scales[turn]);
      });
    }

    // Compute the destination's. A group's first lane stores it, and a scale of 0 makes the group zeros.
    if (kWritesScales && to_.has_token_scales()) {
      float largest[kTurns];
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn)
        largest[turn] = round.items[turn].largest(from_.dtype, src_scales[turn]);
#pragma unroll 1
      for (uint32_t distance = 1; distance < span_.group_items; distance *= 2) {
#pragma unroll
        for (float& own : largest) own = fmaxf(own, __shfl_xor_sync(kAllLanes, own, distance));
      }
      with_scale_type(to_.scale_dtype, [&](auto type) {
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) {
          const uint32_t bits =
              narrow_scale(span_.finder.scale_for(largest[turn]), type.value, dst_scales[turn]);
          char* scales = lines[turn]->ends[kDst].scales;
          if (scales && starts_group_) *global<ScaleBits<type.value>>(scales + scale_offsets_[kDst]) = bits;
          // A computed power of two is normal.
          dst_scales[turn] =
              type.value == kE8M0 ? float_of(bits << 23) : widen_scale(bits, type.value, dst_scales[turn]);
          if (type.value == kE4M3 && dst_scales[turn] == 0) kept_bits[turn] = 0;
          // Division changes none of such numbers, and would be slow.
          if (kSrcBits != 16 && (largest[turn] == 0 || !kept_bits[turn])) dst_scales[turn] = 1;
        }
      });
    }

    // Convert the items, and store them.
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      DividerOf<kSrcBits> divider;
      if constexpr (kWritesScales) divider.set_scale(dst_scales[turn]);
      float values[Source::kNumbers];
      round.items[turn].dequantise(from_.dtype, src_scales[turn], values);
      Result result;
      result.quantise(to_.dtype, divider, values);
#pragma unroll
      for (uint32_t& word : result.words) word &= kept_bits[turn];
      if constexpr (kSrcBits == 16 && kDstBits == 16) {
        if (span_.unchanged) result = round.items[turn];
      }
      char* numbers = lines[turn]->ends[kDst].numbers;
      if (numbers) result.store(numbers + offsets_[kDst]);
    }
  }

 private:
  template <DType kType>
  using ScaleBits = std::conditional_t<kType == kFloat32, uint32_t, uint8_t>;

  __device__ __forceinline__ const RowLine& line(uint32_t round_line, int turn) const {
    return row_lines[min(round_line + turn * span_.teams + team_, num_lines_)];
  }

  const VectorSpan& span_;
  const Format &from_, &to_;
  uint32_t team_, num_lines_;
  int32_t offsets_[2], scale_offsets_[2];
  bool starts_group_;
};

template <int kSrcBits, int kDstBits>
__device__ __forceinline__ void convert_lines(const VectorSpan& span, uint32_t num_lines) {
#pragma unroll 1
  for (uint32_t place = 0; place < span.line_places; place += span.team_threads.value) {
    const RowThread<kSrcBits, kDstBits> thread(span, place, num_lines);
#pragma unroll 1
    for (uint32_t line = 0; line < num_lines; line += thread.kTurns * span.teams)
      thread.convert(line, thread.load(line));
  }
}

// A CTA takes one batch, or several if the launch is bounded.
template <int kSrcBits, int kDstBits>
__global__ void __maxnreg__(row_registers(kSrcBits, kDstBits))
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
    for (uint32_t line = threadIdx.x; line < num_lines; line += blockDim.x) {
      const uint32_t row = (stripe * spans.stripe_lines + first + line) * spans.line_rows;
      const RowLine located = spans.slot_side >= 0 ? locate_token(params, span, spans.slot_side, row)
                                                   : locate_line(params, span, row);
      row_lines[line] = located;
#pragma unroll 1
      for (int spare = 0; spare < span.spare_bytes && located.ends[kDst].scales; ++spare)
        *global<char>(located.ends[kDst].scales + span.spare_start + spare) = 0;
    }
    if (threadIdx.x == blockDim.x - 1) row_lines[num_lines] = {{}, {1, 1}};
    __syncthreads();
    if (span.is_tail)
      convert_lines<tail_bits(kSrcBits), tail_bits(kDstBits)>(span, num_lines);
    else
      convert_lines<kSrcBits, kDstBits>(span, num_lines);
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
  const size_t shared_bytes = (spans.stripe_lines + 1) * VectorSpans::kLineBytes;
  launch_kernel(launch, chosen, {grid.ctas, grid.threads, shared_bytes}, params, spans);
}

}  // namespace kv::cuda
