// The items of the converting kernels: eight aligned elements, or one at any alignment.
#pragma once

#include "copy/cuda/cursor.cuh"
#include "copy/plan/plan.h"
#include "device/quantise.cuh"

namespace kv::cuda {

// Eight elements of kBytes each; kBytes == 0 stands for a single element of any type.
template <int kBytes>
struct Item {
  static constexpr int kElements = kVectorElements;
  uint32_t words[2 * kBytes];

  static __device__ __forceinline__ float load_scale(const char* at) { return *global<const float>(at); }
  static __device__ __forceinline__ void store_scale(char* at, float scale) { *global<float>(at) = scale; }

  __device__ __forceinline__ void load(const char* at, DType) {
    if constexpr (kBytes == 1) {
      uint2 word = *global<const uint2>(at);
      words[0] = word.x;
      words[1] = word.y;
    } else {
#pragma unroll
      for (int index = 0; index < 2 * kBytes; index += 4) {
        uint4 word = *global<const uint4>(at + 4 * index);
        words[index] = word.x;
        words[index + 1] = word.y;
        words[index + 2] = word.z;
        words[index + 3] = word.w;
      }
    }
  }

  __device__ __forceinline__ void decode(DType type, float (&values)[kElements]) const {
    if constexpr (kBytes == 4) {
#pragma unroll
      for (int index = 0; index < kElements; ++index) values[index] = float_of(words[index]);
    } else if constexpr (kBytes == 2) {
      type == kBFloat16 ? decode_as<kBFloat16>(values) : decode_as<kFloat16>(values);
    } else {
      type == kE4M3   ? decode_as<kE4M3>(values)
      : type == kE5M2 ? decode_as<kE5M2>(values)
                      : decode_as<kInt8>(values);
    }
  }

  static __device__ __forceinline__ void store(char* at, DType type, const float (&values)[kElements]) {
    Item item;
    if constexpr (kBytes == 4) {
#pragma unroll
      for (int index = 0; index < kElements; ++index) item.words[index] = bits_of(values[index]);
    } else if constexpr (kBytes == 2) {
      type == kBFloat16 ? item.encode_as<kBFloat16>(values) : item.encode_as<kFloat16>(values);
    } else {
      type == kE4M3   ? item.encode_as<kE4M3>(values)
      : type == kE5M2 ? item.encode_as<kE5M2>(values)
                      : item.encode_as<kInt8>(values);
    }
    if constexpr (kBytes == 1) {
      *global<uint2>(at) = uint2{item.words[0], item.words[1]};
    } else {
#pragma unroll
      for (int index = 0; index < 2 * kBytes; index += 4) {
        const uint32_t* from = item.words + index;
        *global<uint4>(at + 4 * index) = uint4{from[0], from[1], from[2], from[3]};
      }
    }
  }

 private:
  template <DType kType>
  __device__ __forceinline__ void decode_as(float (&values)[kElements]) const {
#pragma unroll
    for (int pair = 0; pair < kElements / 2; ++pair) {
      float2 both = decode_pair<kType>(kBytes == 2 ? words[pair] : words[pair / 2] >> (pair % 2 * 16));
      values[2 * pair] = both.x;
      values[2 * pair + 1] = both.y;
    }
  }

  template <DType kType>
  __device__ __forceinline__ void encode_as(const float (&values)[kElements]) {
#pragma unroll
    for (int pair = 0; pair < kElements / 2; ++pair) {
      uint32_t bits = encode_pair<kType>(values[2 * pair], values[2 * pair + 1]);
      if constexpr (kBytes == 2)
        words[pair] = bits;
      else
        words[pair / 2] = pair % 2 ? __byte_perm(words[pair / 2], bits, 0x5410) : bits;
    }
  }
};

template <>
struct Item<0> {
  static constexpr int kElements = 1;
  float value;

  static __device__ __forceinline__ float load_scale(const char* at) { return load_number(at, kFloat32); }
  static __device__ __forceinline__ void store_scale(char* at, float scale) {
    store_number(at, kFloat32, scale);
  }
  __device__ __forceinline__ void load(const char* at, DType type) { value = load_number(at, type); }
  __device__ __forceinline__ void decode(DType, float (&values)[1]) const { values[0] = value; }
  static __device__ __forceinline__ void store(char* at, DType type, const float (&values)[1]) {
    store_number(at, type, values[0]);
  }
};

template <int kBytes, int kElements>
__device__ __forceinline__ void dequantise(const Item<kBytes>& item, DType type, float scale,
                                           float (&values)[kElements]) {
  item.decode(type, values);
  if constexpr (kBytes <= 1) {
#pragma unroll
    for (int index = 0; index < kElements; ++index) values[index] = __fmul_rn(values[index], scale);
  }
}

}  // namespace kv::cuda
