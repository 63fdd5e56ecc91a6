// How dispatch and combine lay threads over [tokens, units], a unit being the part of a row that one thread
// handles. threadIdx.x runs along a row, threadIdx.y over tokens, and neighbouring CTAs continue the row.
#pragma once

#include <algorithm>

#include "core/error.h"
#include "core/fast_divmod.h"
#include "device/launch.cuh"

namespace kv::cuda {

// Routes that a thread handles at once. A row never has fewer threads, so that each can fetch one route.
constexpr int kRouteBatch = 8;

struct TokenTiling {
  uint32_t tokens, units;
  FastDivmod ctas_per_row;

  __device__ __forceinline__ void locate(uint32_t& token, uint32_t& unit) const {
    uint32_t group = blockIdx.x;
    unit = ctas_per_row.take_digit(group) * blockDim.x + threadIdx.x;
    token = group * blockDim.y + threadIdx.y;
  }
};

// The address of row `row` in a column. Rows are never negative, which saves instructions.
template <class Byte>
__device__ __forceinline__ Byte* at_row(Byte* column, int32_t row, int64_t row_stride) {
  return column + uint32_t(row) * row_stride;
}

// Sets the tiling and returns its grid, with `extra_ctas` more at the end. `threads` is a power of two, or
// else a multiple of 32 that one row can fill.
inline Grid tile_tokens(const Launch& launch, TokenTiling& tiling, int64_t tokens, int64_t units, int threads,
                        int64_t extra_ctas = 0) {
  int row_threads = kRouteBatch;
  while (row_threads < std::min<int64_t>(units, threads)) row_threads *= 2;
  row_threads = std::min(row_threads, threads);
  const int64_t ctas_per_row = ceil_div<int64_t>(units, row_threads), cta_tokens = threads / row_threads;
  const int64_t ctas = ceil_div(tokens, cta_tokens) * ctas_per_row + extra_ctas;
  if (ctas > kMaxIndex) fail(ErrorKind::kValue, launch.op, "tokens * width is too large for one launch");
  tiling = {uint32_t(tokens), uint32_t(units), FastDivmod::of(uint32_t(ctas_per_row))};
  return {unsigned(ctas), dim3(row_threads, unsigned(cta_tokens)), 0, true};
}

}  // namespace kv::cuda
