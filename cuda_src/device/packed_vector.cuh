// Eight numbers in a thread's registers, in the bits that memory holds.
#pragma once

#include <type_traits>

#include "device/number.cuh"

namespace kv::cuda {

// Addresses are computed as integers, so the compiler must be told that they are in global memory.
template <class T>
__device__ __forceinline__ T* global(const char* address) {
  __builtin_assume(__isGlobal(address));
  return reinterpret_cast<T*>(const_cast<char*>(address));
}

// The type is a run-time value among those of kBytes each.
template <int kBytes>
struct Vector {
  static constexpr int kElements = 8, kWords = 2 * kBytes;
  uint32_t words[kWords];

  // The address is a multiple of the vector's size, or of 16.
  __device__ __forceinline__ void load(const char* at) {
    if constexpr (kBytes == 1) {
      uint2 word = *global<const uint2>(at);
      words[0] = word.x;
      words[1] = word.y;
    } else {
#pragma unroll
      for (int index = 0; index < kWords; index += 4) {
        uint4 word = *global<const uint4>(at + 4 * index);
        words[index] = word.x;
        words[index + 1] = word.y;
        words[index + 2] = word.z;
        words[index + 3] = word.w;
      }
    }
  }

  __device__ __forceinline__ void store(char* at) const {
    if constexpr (kBytes == 1) {
      *global<uint2>(at) = uint2{words[0], words[1]};
    } else {
#pragma unroll
      for (int index = 0; index < kWords; index += 4) {
        const uint32_t* from = words + index;
        *global<uint4>(at + 4 * index) = uint4{from[0], from[1], from[2], from[3]};
      }
    }
  }

  // The address is a multiple of 4.
  __device__ __forceinline__ void load_words(const char* at) {
#pragma unroll
    for (int index = 0; index < kWords; ++index) words[index] = *global<const uint32_t>(at + 4 * index);
  }

  __device__ __forceinline__ void store_words(char* at) const {
#pragma unroll
    for (int index = 0; index < kWords; ++index) *global<uint32_t>(at + 4 * index) = words[index];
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

  __device__ __forceinline__ void encode(DType type, const float (&values)[kElements]) {
    if constexpr (kBytes == 4) {
#pragma unroll
      for (int index = 0; index < kElements; ++index) words[index] = bits_of(values[index]);
    } else if constexpr (kBytes == 2) {
      type == kBFloat16 ? encode_as<kBFloat16>(values) : encode_as<kFloat16>(values);
    } else {
      type == kE4M3   ? encode_as<kE4M3>(values)
      : type == kE5M2 ? encode_as<kE5M2>(values)
                      : encode_as<kInt8>(values);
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
    for (int index = 0; index < kWords; ++index) {
      const float* from = values + index * (4 / kBytes);
      if constexpr (kBytes == 2)
        words[index] = encode_pair<kType>(from[0], from[1]);
      else
        words[index] = encode_four<kType>(from[0], from[1], from[2], from[3]);
    }
  }
};

// Vectors of 8 or 16 bits whose elements lie `step` bytes apart. They are not inlined, being slow anyway.
template <int kBytes>
__device__ __noinline__ Vector<kBytes> gather(const char* at, int64_t step) {
  using Element = std::conditional_t<kBytes == 1, uint8_t, uint16_t>;
  Vector<kBytes> vector = {};
#pragma unroll
  for (int index = 0; index < 8; ++index) {
    const uint32_t bits = *global<const Element>(at + index * step);
    vector.words[index * kBytes / 4] |= bits << index * kBytes % 4 * 8;
  }
  return vector;
}

template <int kBytes>
__device__ __noinline__ void scatter(Vector<kBytes> vector, char* at, int64_t step) {
  using Element = std::conditional_t<kBytes == 1, uint8_t, uint16_t>;
#pragma unroll
  for (int index = 0; index < 8; ++index)
    *global<Element>(at + index * step) = Element(vector.words[index * kBytes / 4] >> index * kBytes % 4 * 8);
}

// Swaps element i of vector j with element j of vector i. Each round swaps the off-diagonal corners of
// squares that are twice as large as the last round's.
template <int kBytes>
__device__ __forceinline__ void transpose(Vector<kBytes> (&vectors)[8]) {
#pragma unroll
  for (int corner = 1; corner < 8; corner *= 2) {
    const int corner_bytes = corner * kBytes;
#pragma unroll
    for (int upper = 0; upper < 8; ++upper) {
#pragma unroll
      for (int word = 0; word < Vector<kBytes>::kWords; ++word) {
        const int across = corner_bytes / 4;
        if (upper & corner || word & across) continue;
        uint32_t &first = vectors[upper].words[word + across], &second = vectors[upper + corner].words[word];
        const uint32_t a = first, b = second;
        first = across ? b : __byte_perm(a, b, corner_bytes == 1 ? 0x6240 : 0x5410);
        second = across ? a : __byte_perm(a, b, corner_bytes == 1 ? 0x7351 : 0x7632);
      }
    }
  }
}

}  // namespace kv::cuda
