// From 8-bit numbers to the 16-bit ones that tensor cores multiply.
#pragma once

#include "device/number.cuh"
#include "device/ptx_sm80.cuh"

namespace kv::cuda {

// Four 8-bit numbers as two pairs of float16, exactly: bytes (0, 1) and (2, 3), or if kCrossed (0, 2) and (1,
// 3).
template <DType kFormat, bool kCrossed>
__device__ __forceinline__ uint2 widen_bytes(uint32_t bytes) {
  constexpr uint32_t kOnes = 0x3c003c00;
  if constexpr (kFormat == kInt8) {
    // Under 0x64 a byte b reads as 1024 + b.
    constexpr uint32_t kMinus1152 = 0xe480e480;
    bytes ^= 0x80808080;
    return {fma_halves(__byte_perm(bytes, 0x64, kCrossed ? 0x4240 : 0x4140), kOnes, kMinus1152),
            fma_halves(__byte_perm(bytes, 0x64, kCrossed ? 0x4341 : 0x4342), kOnes, kMinus1152)};
  } else if constexpr (kFormat == kE5M2) {
    return {__byte_perm(bytes, 0, kCrossed ? 0x2404 : 0x1404),
            __byte_perm(bytes, 0, kCrossed ? 0x3414 : 0x3424)};
  } else {
#if __CUDA_ARCH__ >= 890
    return e4m3_to_halves(kCrossed ? __byte_perm(bytes, 0, 0x3120) : bytes);
#else
    // One place down, the bits read as 1/256 of the number. Only NaN carries into the exponent's top bit.
    auto convert = [](uint32_t high_bytes) {
      uint32_t magnitude = high_bytes >> 1 & 0x3f803f80, nan = (magnitude + 0x00800080) & 0x40004000;
      return fma_halves(magnitude | nan | (high_bytes & 0x80008000), 0x5c005c00, 0x80008000);
    };
    uint2 spread = widen_bytes<kE5M2, kCrossed>(bytes);
    return {convert(spread.x), convert(spread.y)};
#endif
  }
}

template <class Visit>
__device__ __forceinline__ void with_byte_format(DType type, Visit visit) {
  if (type == kE4M3)
    visit(TypeTag<kE4M3>{});
  else if (type == kE5M2)
    visit(TypeTag<kE5M2>{});
  else
    visit(TypeTag<kInt8>{});
}

// Brings a row of bfloat16 queries into the range of float16, in which 8-bit keys are cheapest to widen.
struct HalfRange {
  float unit, per_unit;  // powers of two

  __device__ __forceinline__ explicit HalfRange(float largest_magnitude) {
    const uint32_t exponent = min(max(bits_of(largest_magnitude) >> 23, 15u), 254u);
    unit = float_of((exponent - 14) << 23);
    per_unit = float_of((268 - exponent) << 23);
  }

  __device__ __forceinline__ uint32_t narrow(uint32_t pair) const {
    const float2 x = decode_pair<kBFloat16>(pair);
    return encode_pair<kFloat16>(x.x * per_unit, x.y * per_unit);
  }
};

}  // namespace kv::cuda
