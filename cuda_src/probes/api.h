// What the benchmark needs beside the operations: random data, samples of results, and the limits' work.
#pragma once

#include "core/number.h"

namespace kv {

// Word `index` of a random array: eight bytes of near-normal numbers of a float `type`, else of random bits.
KV_HD uint64_t random_word(uint64_t seed, int64_t index, DType type) {
  auto mix = [](uint64_t x) {  // SplitMix64's finaliser
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  };
  constexpr uint64_t kStep = 0x9e3779b97f4a7c15;
  uint64_t state = mix(mix(seed) + uint64_t(index) * kStep);
  if (!is_convertible(type) || !is_float(type)) return state;
  return with_number(type, [&](auto number) {
    constexpr int kBits = 8 * sizeof(typename decltype(number)::Bits);
    uint64_t word = 0;
    for (int shift = 0; shift < 64; shift += kBits) {
      // Four uniform 16-bit numbers add up to a bell with mean 131070 and deviation 37837.
      uint64_t bits = mix(state += kStep);
      int sum = int(bits & 0xffff) + int(bits >> 16 & 0xffff) + int(bits >> 32 & 0xffff) + int(bits >> 48);
      word |= uint64_t(number.encode(float(sum - 131070) * (1.f / 37837))) << shift;
    }
    return word;
  });
}

namespace cpu {

void fill_random(char* data, int64_t size_bytes, DType type, uint64_t seed);

// One memcpy on each of the library's threads.
void threaded_memcpy(char* dst, const char* src, int64_t size_bytes);

}  // namespace cpu

// These run on the current device. `data` is 16-byte aligned.
namespace cuda {

void fill_random(char* data, int64_t size_bytes, DType type, uint64_t seed, void* stream);

// Packs the `piece_bytes` bytes at each of `count` addresses into `dst`.
void gather(char* dst, const char* const* addresses, int64_t count, int64_t piece_bytes, void* stream);

// Loads every whole 16 bytes once.
void read_through(const char* data, int64_t size_bytes, void* stream);

void launch_empty(void* stream);

}  // namespace cuda
}  // namespace kv
