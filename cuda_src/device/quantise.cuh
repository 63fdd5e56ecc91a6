// The arithmetic of quantising, for any kernel that writes scaled numbers of 8 or 4 bits.
//
// Threads keep their vectors in registers, and measure each as a Largest. Those that share a scale are
// joined, a ScaleRule gives the scale, and a Divider then readies each vector for Vector::encode.
#pragma once

#include "core/scale_rule.h"
#include "device/packed_vector.cuh"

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

static __device__ __noinline__ uint32_t quantise_e2m1_exactly(float x, float scale) {
  return Number<kE2M1>::encode(__fdiv_rn(x, scale));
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

  // The quotients as e2m1, the first in the low bits. The codes of 0 to 2, of 2 to 4 and of 4 to 6 each lie
  // on a line, and a magnitude's code is the least of the three. Evaluated in units of the least subnormal, a
  // line rounds itself, and its bits are that integer.
  __device__ __forceinline__ uint32_t quantise_e2m1(const float (&values)[8]) const {
    uint32_t word = 0;
    if (reciprocal_ == 0) {
#pragma unroll
      for (int index = 0; index < 8; ++index)
        word |= quantise_e2m1_exactly(values[index], scale_) << 4 * index;
      return word;
    }
    // An eighth of the quotient is below 1, so saturating it only turns NaN into 0.
    const float bound = 6 * scale_, divisor = 8 * scale_, reciprocal = reciprocal_ * 0.125f;
#pragma unroll
    for (int index = 7; index >= 0; --index) {
      const float x = limit_magnitude(values[index], bound), estimate = __fmul_rn(fabsf(x), reciprocal);
      const float eighth =
          __saturatef(__fmaf_rn(__fmaf_rn(estimate, -divisor, fabsf(x)), reciprocal, estimate));
      const uint32_t code =
          min(min(bits_of(__fmul_rn(eighth, 0x1p-145f)), bits_of(__fmaf_rn(eighth, 0x1p-146f, 0x1p-148f))),
              bits_of(__fmaf_rn(eighth, 0x1p-147f, 0x1p-147f)));
      word = __funnelshift_l(bits_of(x), word, 1) * 8 + code;
    }
    return word;
  }

 private:
  float scale_ = 1, reciprocal_ = 1;
};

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

// The same for eight e2m1. With its bits at the foot of a float's exponent, a number is 2^-126 of itself.
__device__ __forceinline__ void dequantise_e2m1(uint32_t word, float scale, float (&values)[8]) {
#pragma unroll
  for (int index = 0; index < 8; ++index) {
    const uint32_t bits = uint32_t(int32_t(word << (28 - 4 * index)) >> 6) & 0x81c00000;
    values[index] = __fmul_rn(__fmul_rn(float_of(bits), 0x1p126f), scale);
  }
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
