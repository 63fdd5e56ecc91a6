// How a scale is computed from the numbers that will share it, on the host and in kernels.
#pragma once

#include <cmath>

#include "core/number.h"

namespace kv {

// The range of min_scale. Within it a scale is a normal float32, also after rounding up.
constexpr float kSmallestScale = 0x1p-126f, kLargestMinScale = 0x1p127f;

struct ScaleRule {
  float min_scale = kSmallestScale;
  bool power_of_two = false;

  // The scale at which `largest`, a finite magnitude, becomes at most the largest number of `type`.
  KV_HD float scale_for(float largest, DType type) const {
#ifdef __CUDA_ARCH__
    const float scale = fmaxf(__fdiv_rn(largest, largest_of(type)), min_scale);
#else
    const float scale = std::fmax(largest / largest_of(type), min_scale);
#endif
    // Any fraction carries into the exponent.
    return power_of_two ? float_of((bits_of(scale) + 0x7fffff) & kInfinityBits) : scale;
  }

  KV_HD bool is_default() const { return min_scale == kSmallestScale && !power_of_two; }
};

// A token scale is stored as float32, e8m0 or e4m3. Only the last has a static scale of its own.

KV_HD uint32_t encode_scale(float scale, DType type, float static_scale) {
  if (type == kFloat32) return bits_of(scale);
  return type == kE8M0 ? Number<kE8M0>::encode(scale) : Number<kE4M3>::encode(scale / static_scale);
}

KV_HD float decode_scale(uint32_t bits, DType type, float static_scale) {
  if (type == kFloat32) return float_of(bits);
  return type == kE8M0 ? Number<kE8M0>::decode(bits)
                       : rounded_product(Number<kE4M3>::decode(bits), static_scale);
}

// At any alignment.
KV_HD uint32_t load_scale_bits(const char* at, DType type) {
  return type == kFloat32 ? bits_of(load_number(at, kFloat32)) : uint8_t(*at);
}

}  // namespace kv
