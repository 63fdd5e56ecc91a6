// The arithmetic of quantising, for any kernel that writes scaled 8-bit numbers.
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
