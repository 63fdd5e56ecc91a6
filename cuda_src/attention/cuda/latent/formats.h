// The caches of latents that tensor cores read.
//
// A key is a body, which starts with its values, and a tail of up to 64 numbers. They may lie apart, and have
// different types. A narrower key is padded with zeros in shared memory.
#pragma once

#include "core/dtype.h"

namespace kv {

constexpr int kLatentValueDim = 512;
constexpr int kLatentTailDim = 64;

// The records' bodies are e4m3, and their tails bfloat16.
enum LatentFormat : int {
  kFloat16Latents,
  kBFloat16Latents,
  kE4M3Latents,
  kE5M2Latents,
  kV32Records,  // 512 numbers with 4 float32 scales
  kV4Records,   // 448 numbers with 7 e8m0 scales; the tail holds values too
};

struct LatentLayout {
  DType body_dtype, tail_dtype;
  int body_dim;
  int scale_bytes;  // of a key

  constexpr int body_bytes() const { return body_dim * bytes_of(body_dtype); }
  constexpr int tail_bytes() const { return kLatentTailDim * bytes_of(tail_dtype); }
};

constexpr LatentLayout layout_of(LatentFormat format) {
  constexpr LatentLayout layouts[] = {{kFloat16, kFloat16, 512, 0}, {kBFloat16, kBFloat16, 512, 0},
                                      {kE4M3, kE4M3, 512, 0},       {kE5M2, kE5M2, 512, 0},
                                      {kE4M3, kBFloat16, 512, 16},  {kE4M3, kBFloat16, 448, 8}};
  return layouts[format];
}

}  // namespace kv
