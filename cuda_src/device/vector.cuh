// Between floats in registers and 16-byte vectors of numbers.
#pragma once

#include "device/number.cuh"

namespace kv::cuda {

template <DType kType>
constexpr int kVectorNumbers = 16 / bytes_of(kType);

template <DType kType>
__device__ __forceinline__ void decode_vector(uint4 bits, float (&values)[kVectorNumbers<kType>]) {
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
  for (int i = 0; i < kVectorNumbers<kType>; i += 2) {
    float2 pair;
    if constexpr (kType == kFloat32) {
      pair = {float_of(words[i]), float_of(words[i + 1])};
    } else if constexpr (is_8bit(kType)) {
      pair = decode_pair<kType>(words[i / 4] >> (i % 4 * 8) & 0xffff);
    } else {
      pair = decode_pair<kType>(words[i / 2]);
    }
    values[i] = pair.x;
    values[i + 1] = pair.y;
  }
}

// Stores kCount numbers as a kType of 16 or 32 bits, in pieces of up to 16 bytes.
template <DType kType, int kCount>
__device__ __forceinline__ void store_vector(char* at, const float (&values)[kCount]) {
  constexpr int kWords = kCount * bytes_of(kType) / 4, kPieceWords = kWords < 4 ? kWords : 4;
  struct alignas(4 * kPieceWords) Piece {
    uint32_t words[kPieceWords];
  };
#pragma unroll
  for (int first = 0; first < kWords; first += kPieceWords) {
    Piece piece;
#pragma unroll
    for (int i = 0; i < kPieceWords; ++i) {
      const float* x = values + (first + i) * (kCount / kWords);
      if constexpr (kType == kFloat32) {
        piece.words[i] = bits_of(x[0]);
      } else {
        piece.words[i] = encode_pair<kType>(x[0], x[1]);
      }
    }
    *reinterpret_cast<Piece*>(at + 4 * first) = piece;
  }
}

}  // namespace kv::cuda
