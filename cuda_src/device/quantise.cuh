// The arithmetic of quantising, for any kernel that writes scaled numbers of 8 or 4 bits.
//
// Threads keep their vectors in registers, and measure each as a Largest. Those that share a scale are
// joined, a ScaleRule gives the scale, and a Divider then readies each vector for Vector::encode.
#pragma once

#include "core/scale_rule.h"
#include "device/packed_vector.cuh"
#include "device/widen.cuh"

namespace kv::cuda {

// x with its magnitude limited to `bound`. NaN stays NaN.
__device__ __forceinline__ float limit_magnitude(float x, float bound) {
#if __CUDA_ARCH__ >= 860
  asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
#else
  asm("min.NaN.f32 %0, %0, %1; max.NaN.f32 %0, %0, %2;" : "+f"(x) : "f"(bound), "f"(-bound));
#endif
  return x;
}

static __device__ __noinline__ float divide_exactly(float x, float scale) { return __fdiv_rn(x, scale); }

// Packs eight e2m1 a word, the first in the low bits. `quotient(index, eighth)` returns a float of that
// number's sign, and sets an eighth of its magnitude, saturated; a NaN must be +0.
//
// The codes of 0 to 2 and of 2 to 4 each lie on a line, a third line crosses from 6 to 7 just past 5, and a
// magnitude's code is the least of the three. Added to 2^23 a line rounds itself, and leaves its low bits.
template <int kWords, class Quotient>
__device__ __forceinline__ void pack_e2m1(uint32_t (&words)[kWords], Quotient quotient) {
  constexpr float kUnits = 0x1p23f, kUnderFourFifths = 0x1.999998p-1f;
#pragma unroll
  for (int word = 0; word < kWords; ++word) {
    uint32_t bits = 0;
#pragma unroll
    for (int index = 7; index >= 0; --index) {
      float eighth;
      const float sign = quotient(8 * word + index, eighth);
      const uint32_t code =
          __vimin3_u32(bits_of(__fmaf_rn(eighth, 16, kUnits)), bits_of(__fmaf_rn(eighth, 8, kUnits + 2)),
                       bits_of(__fmaf_rn(eighth, kUnderFourFifths, kUnits + 6)));
      bits = __funnelshift_l(bits_of(sign), bits, 1) * 8 + code;
    }
    words[word] = bits - bits_of(kUnits) * 0x11111111;
  }
}

// x / scale for values about to be rounded to 8 bits, at half the cost of IEEE division and with its bits.
// A product with the rounded reciprocal, corrected once by its exact remainder, is the rounded quotient
// unless something overflows or underflows. Limiting x rules out the first, since such quotients saturate
// anyway; with a moderate scale the second only strikes quotients that round to zero.
class Divider {
 public:
  __device__ __forceinline__ void set_scale(float scale) {
    if (scale == scale_) return;
    scale_ = scale;
    reciprocal_ = scale >= 0x1p-60f && scale <= 0x1p60f ? __frcp_rn(scale) : 0;
  }

  // For numbers whose scale came from their own largest finite magnitude. If that is 0, division changes
  // none.
  __device__ __forceinline__ void set_own_scale(float scale, float largest) {
    set_scale(largest == 0 ? 1 : scale);
  }

  template <int kElements>
  __device__ __forceinline__ void divide(float (&values)[kElements]) const {
    if (scale_ == 1) return;
    if (reciprocal_ == 0) {
#pragma unroll
      for (float& value : values) value = divide_exactly(value, scale_);
      return;
    }
#pragma unroll
    for (float& value : values) {
      float x = limit_magnitude(value, scale_ * 0x1p17f), estimate = __fmul_rn(x, reciprocal_);
      // In this order of signs, a zero keeps its own.
      value = __fmaf_rn(__fmaf_rn(estimate, scale_, -x), -reciprocal_, estimate);
    }
  }

  template <int kWords>
  __device__ __forceinline__ void quantise_e2m1(float (&values)[8 * kWords],
                                                uint32_t (&words)[kWords]) const {
    divide(values);
    pack_e2m1(words, [&](int index, float& eighth) {
      const float signed_eighth = __fmul_rn(values[index], 0.125f);
      eighth = __saturatef(fabsf(signed_eighth));
      return signed_eighth;
    });
  }

 private:
  float scale_ = 1, reciprocal_ = 1;
};

// The same at half the cost again, for values that came from 16-bit numbers. The reciprocal is the sum of two
// floats of one sign, which is too large by under 2^-40. With 11 significant bits in x, only one quotient is
// that near the edge of the floats that round to a tie of 8 or 4 bits, and it lies above the edge: that of a
// power of two by the float before another.
class ShortDivider {
 public:
  __device__ __forceinline__ void set_scale(float scale) {
    unit_ = fabsf(scale) > 0x1p64f ? 0x1p-64f : fabsf(scale) < 0x1p-64f ? 0x1p64f : 1;
    const float divisor = __fmul_rn(scale, unit_);
    float estimate;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(divisor));
    const float below = float_of(bits_of(estimate) - 3), above = float_of(bits_of(estimate) + 3);
    const float remainder = __fmaf_rn(below, -divisor, 1);
    // The estimate is exact for a live scale of 0, infinity or NaN.
    high_ = remainder < 0.5f ? below : estimate;
    low_ = remainder < 0.5f ? __fmul_rn(remainder, above) : estimate;
  }

  __device__ __forceinline__ void set_own_scale(float scale, float) { set_scale(scale); }

  __device__ __forceinline__ bool is_extreme() const { return unit_ != 1; }

  template <int kElements>
  __device__ __forceinline__ void divide(float (&values)[kElements]) const {
    moderate(values);
    divide_moderate(values);
  }

  // Enough for a scale that is not extreme.
  template <int kElements>
  __device__ __forceinline__ void divide_moderate(float (&values)[kElements]) const {
#pragma unroll
    for (float& value : values) value = __fmaf_rn(value, high_, __fmul_rn(value, low_));
  }

  template <int kWords>
  __device__ __forceinline__ void quantise_e2m1(float (&values)[8 * kWords],
                                                uint32_t (&words)[kWords]) const {
    moderate(values);
    const float high = high_ * 0.125f, low = low_ * 0.125f;
    pack_e2m1(words, [&](int index, float& eighth) {
      const float rest = __fmul_rn(values[index], low);
      eighth = __saturatef(__fmaf_rn(fabsf(values[index]), fabsf(high), fabsf(rest)));
      return rest;
    });
  }

 private:
  // An extreme scale and its values are multiplied by a power of two. That spoils only the values whose
  // quotients saturate or round to zero.
  template <int kElements>
  __device__ __forceinline__ void moderate(float (&values)[kElements]) const {
    if (__builtin_expect(!is_extreme(), 1)) return;
#pragma unroll
    for (float& value : values) asm volatile("mul.rn.f32 %0, %0, %1;" : "+f"(value) : "f"(unit_));
  }

  float unit_ = 1, high_ = 1, low_ = 0x1p-60f;
};

// For the values of numbers of kBits.
template <int kBits>
using DividerOf = std::conditional_t<kBits == 16, ShortDivider, Divider>;

// Calls visit() with a type of kBits as a constant, so that several vectors share one branch.
template <int kBits, class Visit>
__device__ __forceinline__ void with_type(DType type, Visit visit) {
  if constexpr (kBits == 8)
    with_byte_format(type, visit);
  else if constexpr (kBits == 16)
    type == kBFloat16 ? visit(TypeTag<kBFloat16>{}) : visit(TypeTag<kFloat16>{});
  else
    visit(TypeTag<kBits == 4 ? kE2M1 : kFloat32>{});
}

// The numbers that a vector stands for. Only 8-bit types have a scale.
template <int kBytes>
__device__ __forceinline__ void dequantise(const Vector<kBytes>& vector, DType type, float scale,
                                           float (&values)[8]) {
  vector.decode(type, values);
  if constexpr (kBytes == 1) {
#pragma unroll
    for (float& value : values) value = __fmul_rn(value, scale);
  }
}

// The same for eight e2m1, by way of e5m2: a table has the magnitudes, and a sign is the top bit of both.
__device__ __forceinline__ void dequantise_e2m1(uint32_t word, float scale, float (&values)[8]) {
  const uint32_t magnitudes = word & 0x77777777;
  Vector<1> bytes;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t signs = __byte_perm(word << 4, word, half ? 0x7362 : 0x5140) & 0x80808080;
    bytes.words[half] = __byte_perm(0x3e3c3800, 0x46444240, magnitudes >> 16 * half) | signs;
  }
  dequantise(bytes, kE5M2, scale, values);
}

// Eight bfloat16 as e2m1, for a positive scale of up to four significant bits, two numbers to an instruction.
// A tie times such a scale is a bfloat16. So a quotient is a tie or misses it by over 2^-9 of itself, and in
// float16 it still tells which. The lines are those of pack_e2m1(), added to 2^10.
__device__ __forceinline__ uint32_t quantise_e2m1_in_halves(const Vector<2>& vector, float scale) {
  float reciprocal, values[8];
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(scale));
  vector.decode(kBFloat16, values);
  auto eighth = [&](int index) { return __saturatef(__fmul_rn(fabsf(values[index]), reciprocal * 0.125f)); };
  uint32_t codes = 0, signs[4];
#pragma unroll
  for (int index = 3; index >= 0; --index) {
    const uint32_t eighths = encode_pair<kFloat16>(eighth(index), eighth(index + 4));
    codes = codes * 16 + __vimin3_u16x2(fma_halves(eighths, 0x4c004c00, 0x64006400),
                                        fma_halves(eighths, 0x48004800, 0x64026402),
                                        fma_halves(eighths, 0x3a663a66, 0x64066406));
    // x * 1 - 0 keeps every sign but a NaN's.
    asm("fma.rn.bf16x2 %0, %1, %2, %3;"
        : "=r"(signs[index])
        : "r"(vector.words[index]), "r"(0x3f803f80), "r"(0x80008000));
  }
  const uint32_t low = __byte_perm(signs[0], signs[1], 0x7351),
                 high = __byte_perm(signs[2], signs[3], 0x7351);
  return (codes - 0x64006400u * 0x1111) | (__byte_perm(low, high, 0x5410) >> 4 & 0x08080808) |
         (__byte_perm(low, high, 0x7632) & 0x80808080);
}

// encode_scale() and decode_scale() of core/scale_rule.h, with e4m3 converted in hardware.
__device__ __forceinline__ uint32_t narrow_scale(float scale, DType type, float static_scale) {
  if (type != kE4M3) return type == kE8M0 ? Number<kE8M0>::encode(scale) : bits_of(scale);
  return encode_pair<kE4M3>(static_scale == 1 ? scale : __fdiv_rn(scale, static_scale), 0);
}

__device__ __forceinline__ float widen_scale(uint32_t bits, DType type, float static_scale) {
  if (type != kE4M3) return type == kE8M0 ? Number<kE8M0>::decode(bits) : float_of(bits);
  return __fmul_rn(decode_pair<kE4M3>(bits).x, static_scale);
}

// The largest finite magnitude, or 0.
template <int kElements>
__device__ __forceinline__ float largest_finite(const float (&values)[kElements]) {
  float largest = 0;
#pragma unroll
  for (float value : values) {
    if (fabsf(value) < float_of(kInfinityBits)) largest = fmaxf(largest, fabsf(value));
  }
  return largest;
}

// The same for vectors, in one register. Magnitudes of 16 bits are compared as integers, two at a time: a
// bias carries those that are not finite into the sign bit.
template <int kBytes>
class Largest {
 public:
  Largest() = default;

  __device__ __forceinline__ Largest(const Vector<kBytes>& vector, DType type, float scale) {
    if constexpr (kBytes == 2) {
      bits_ = bias_of(type);
#pragma unroll
      for (uint32_t word : vector.words) bits_ = __vmaxs2(bits_, (word & 0x7fff7fff) + bias_of(type));
    } else {
      float values[8];
      dequantise(vector, type, scale, values);
      bits_ = bits_of(largest_finite(values));
    }
  }

  __device__ __forceinline__ void join(Largest other) {
    bits_ = kBytes == 2 ? __vmaxs2(bits_, other.bits_) : max(bits_, other.bits_);
  }

  __device__ __forceinline__ float value(DType type) const {
    if (kBytes != 2) return float_of(bits_);
    const uint32_t code = __vmaxs2(bits_, __byte_perm(bits_, 0, 0x1032)) - bias_of(type);
    return type == kBFloat16 ? decode_pair<kBFloat16>(code).x : decode_pair<kFloat16>(code).x;
  }

 private:
  static __device__ __forceinline__ uint32_t bias_of(DType type) {
    return type == kBFloat16 ? 0x00800080 : 0x04000400;
  }

  uint32_t bits_;
};

}  // namespace kv::cuda
