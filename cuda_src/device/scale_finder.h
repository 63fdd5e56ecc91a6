// ScaleRule::scale_for() without a branch or a division, for kernels. The host prepares it.
#pragma once

#include "core/scale_rule.h"

namespace kv::cuda {

class ScaleFinder {
 public:
  ScaleFinder() = default;
  ScaleFinder(const ScaleRule& rule, DType type)
      : top_(largest_of(type)),
        reciprocal_(1 / top_),
        min_scale_(rule.min_scale),
        fraction_(rule.power_of_two ? 0x7fffff : 0) {}

#ifdef __CUDACC__
  // A type's largest number is a small integer times a power of two, so the remainder is exact, and one
  // correction gives the rounded quotient.
  __device__ __forceinline__ float scale_for(float largest) const {
    const float estimate = __fmul_rn(largest, reciprocal_);
    const float quotient = __fmaf_rn(__fmaf_rn(estimate, -top_, largest), reciprocal_, estimate);
    return float_of((bits_of(fmaxf(quotient, min_scale_)) + fraction_) & ~fraction_);
  }
#endif

 private:
  float top_, reciprocal_, min_scale_;
  uint32_t fraction_;
};

}  // namespace kv::cuda
