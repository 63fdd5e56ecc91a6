// A warp's two products over a tile of NVFP4, which is widened to float16 in registers.
//
// A word holds eight numbers. Numbers i and i + 4 make a pair, so a lane has eight neighbouring dims of every
// 32, and queries and sums follow that order.
#pragma once

#include "attention/cuda/sm80/tiles.cuh"

namespace kv::cuda {

// A widened number counts in this unit, since its bits are only moved into float16's lowest exponents. Its
// product with any e4m3 scale is exact there.
constexpr float kNvfp4Unit = 1 << 14;

// The top bit of each byte from `signs`, and the rest from `others`. The compiler would make it two steps.
__device__ __forceinline__ uint32_t with_signs(uint32_t signs, uint32_t others) {
  asm("lop3.b32 %0, %0, %1, 0x80808080, 0xe4;" : "+r"(signs) : "r"(others));
  return signs;
}

// Numbers i and i + 4 of a word, times a pair of scales, for each i.
__device__ __forceinline__ uint4 widen_nvfp4(uint32_t word, uint32_t scales) {
  constexpr uint32_t kNumbers = 0x8e008e00, kMinusZeros = 0x80008000;
  // Each byte gets a number's sign and, three bits lower than before, its magnitude.
  const uint32_t even = with_signs(word << 4, word << 1), odd = with_signs(word, word >> 3);
  auto scaled = [scales](uint32_t bytes) { return fma_halves(bytes & kNumbers, scales, kMinusZeros); };
  return {scaled(even << 8), scaled(odd << 8), scaled(even), scaled(odd)};
}

// The four scales of one key's 64 numbers from `64 * word` on.
template <class Tile>
__device__ __forceinline__ uint32_t scale_word(const Tile& tile, int part, int key, int word) {
  return bits_of(tile.scales[part][key * Tile::kScaleWords + word]);
}

template <class Tile, class Query, int kStrips>
__device__ __forceinline__ void multiply_nvfp4_keys(const Tile& tile, Query query,
                                                    float (&scores)[kStrips][Tile::kKeys / 8][4]) {
  const int lane = threadIdx.x % 32;
  const uint32_t base = Tile::address(shared_address(tile.rows[0]), lane % 8 + lane / 16 * 8, lane / 8 % 2);
  const uint32_t own_scales = lane & 2 ? 0x3311 : 0x2200;
#pragma unroll
  for (int word = 0; word < Tile::kScaleWords; ++word) {
#pragma unroll
    for (int keys = 0; keys < Tile::kKeys / 16; ++keys) {
      auto multiply = [&](int eighth, uint32_t low, uint32_t high) {
        const uint32_t bytes = scale_word(tile, 0, 8 * eighth + lane / 4, word);
        const uint2 scales = widen_bytes<kE4M3, false>(__byte_perm(bytes, 0, own_scales));
        const uint4 a = widen_nvfp4(low, scales.x), b = widen_nvfp4(high, scales.y);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          mma_m16n8k16<kFloat16>(scores[strip][eighth], query(strip, 4 * word), a.x, a.y);
          mma_m16n8k16<kFloat16>(scores[strip][eighth], query(strip, 4 * word + 1), a.z, a.w);
          mma_m16n8k16<kFloat16>(scores[strip][eighth], query(strip, 4 * word + 2), b.x, b.y);
          mma_m16n8k16<kFloat16>(scores[strip][eighth], query(strip, 4 * word + 3), b.z, b.w);
        }
      };
      const uint4 k = ldmatrix_x4<false>(Tile::advance(base, 2 * word) + keys * 16 * Tile::kPitch);
      multiply(2 * keys, k.x, k.y);
      multiply(2 * keys + 1, k.z, k.w);
    }
  }
}

// For the 16 keys from `16 * keys` on. A transposed word holds four dims of two keys: each makes a product.
template <class Tile, int kStrips, int kEighths>
__device__ __forceinline__ void multiply_nvfp4_values(const Tile& tile, int keys,
                                                      const uint4 (&weights)[kStrips],
                                                      float (&acc)[kStrips][kEighths][4]) {
  const int lane = threadIdx.x % 32;
  const uint32_t base = Tile::address(shared_address(tile.rows[1]), lane % 16, lane / 16);
  const uint32_t own_scales = lane & 16 ? 0x7351 : 0x6240;
#pragma unroll
  for (int word = 0; word < Tile::kScaleWords; ++word) {
    auto scales_of_two = [&](int key) {
      return widen_bytes<kE4M3, false>(
          __byte_perm(scale_word(tile, 1, key, word), scale_word(tile, 1, key + 1, word), own_scales));
    };
    auto multiply = [&](int eighth, uint4 a, uint4 b) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        mma_m16n8k16<kFloat16>(acc[strip][eighth], weights[strip], a.x, b.x);
        mma_m16n8k16<kFloat16>(acc[strip][eighth + 1], weights[strip], a.y, b.y);
        mma_m16n8k16<kFloat16>(acc[strip][eighth + 2], weights[strip], a.z, b.z);
        mma_m16n8k16<kFloat16>(acc[strip][eighth + 3], weights[strip], a.w, b.w);
      }
    };
    const int own_key = 16 * keys + lane % 4 * 2;
    const uint2 early = scales_of_two(own_key), late = scales_of_two(own_key + 8);
    const uint4 v = ldmatrix_x4<true>(Tile::advance(base, 2 * word) + keys * 16 * Tile::kPitch);
    multiply(8 * word, widen_nvfp4(v.x, early.x), widen_nvfp4(v.y, late.x));
    multiply(8 * word + 4, widen_nvfp4(v.z, early.y), widen_nvfp4(v.w, late.y));
  }
}

}  // namespace kv::cuda
