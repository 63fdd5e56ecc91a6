// Conversions of two elements at a time, in hardware where the GPU has it. They give the bits of
// core/number.h, NaN payloads aside.
#pragma once

#include <cuda_fp16.h>

#include "core/number.h"

namespace kv::cuda {

// A type as an argument of a generic lambda.
template <DType kValue>
struct TypeTag {
  static constexpr DType value = kValue;
};

// Two elements of a 16-bit or 8-bit type, the first in the low bits.
template <DType kType>
__device__ __forceinline__ float2 decode_pair(uint32_t bits) {
  if constexpr (kType == kBFloat16) {
    return {float_of(bits << 16), float_of(bits & 0xffff0000)};
  } else if constexpr (kType == kFloat16) {
    return __half22float2(*reinterpret_cast<const __half2*>(&bits));
  } else if constexpr (kType == kE5M2) {
    return decode_pair<kFloat16>(__byte_perm(bits, 0, 0x1404));
#if __CUDA_ARCH__ >= 890
  } else if constexpr (kType == kE4M3) {
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(bits)));
    return decode_pair<kFloat16>(halves);
#endif
  } else {
    return {Number<kType>::decode(uint8_t(bits)), Number<kType>::decode(uint8_t(bits >> 8))};
  }
}

template <DType kType>
__device__ __forceinline__ uint32_t encode_pair(float first, float second) {
  if constexpr (kType == kBFloat16 || kType == kFloat16) {
    uint32_t bits;
    if constexpr (kType == kBFloat16)
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
    else
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
    return bits;
#if __CUDA_ARCH__ >= 890
  } else if constexpr (kType == kE4M3 || kType == kE5M2) {
    uint16_t bits;
    if constexpr (kType == kE4M3)
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(second), "f"(first));
    else
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(second), "f"(first));
    return bits;
#endif
  } else {
    return Number<kType>::encode(first) | uint32_t(Number<kType>::encode(second)) << 8;
  }
}

// Four elements of an 8-bit type, the first in the low bits.
template <DType kType>
__device__ __forceinline__ uint32_t encode_four(float a, float b, float c, float d) {
  if constexpr (kType == kInt8) {
    // Rounding to an integer saturates, and turns NaN into 0. Each packing shifts its last operand up.
    uint32_t upper, bits;
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;"
        : "=r"(upper)
        : "r"(__float2int_rn(d)), "r"(__float2int_rn(c)));
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;"
        : "=r"(bits)
        : "r"(__float2int_rn(b)), "r"(__float2int_rn(a)), "r"(upper));
    return bits;
  } else {
    // Joined like this, the second conversion does the packing too.
    uint32_t bits;
    asm("mov.b32 %0, {%1, %2};"
        : "=r"(bits)
        : "h"(uint16_t(encode_pair<kType>(a, b))), "h"(uint16_t(encode_pair<kType>(c, d))));
    return bits;
  }
}

}  // namespace kv::cuda
