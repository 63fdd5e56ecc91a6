// The arithmetic of quantising, for any kernel that writes scaled 8-bit numbers.
#pragma once

#include "device/number.cuh"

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

}  // namespace kv::cuda
