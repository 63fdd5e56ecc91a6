// The kernels that move bytes. They specialise on width, never on dtype.
#include "copy/cuda/batch_vectors.cuh"
#include "copy/cuda/cursor.cuh"

namespace kv::cuda {
namespace {

// An item is one Word. A thread loads all its items, then stores them.
template <class Word, int kItems = kNarrowRuns.items, bool kStreams = false>
__global__ void __launch_bounds__(kMaxCtaThreads) copy_runs(const __grid_constant__ CopyParams<2> params) {
  if (!start_cta(params.overlap)) return;
  for_each_round<kItems>(params, [&](const Cursor<2>& cursor) {
    Word words[kItems] = {};
#pragma unroll
    for (int turn = 0; turn < kItems; ++turn) {
      if (turn >= cursor.turns || cursor.zeros) continue;
      if constexpr (kStreams)
        words[turn] = load_held(cursor.item(params, kSrc, turn));
      else
        words[turn] = *global<const Word>(cursor.item(params, kSrc, turn));
    }
#pragma unroll
    for (int turn = 0; turn < kItems; ++turn) {
      if (turn < cursor.turns) *global<Word>(cursor.item(params, kDst, turn)) = words[turn];
    }
#pragma unroll
    for (int turn = 0; kStreams && turn < kItems; ++turn) {
      if (turn < cursor.turns && !cursor.zeros) release_held(cursor.item(params, kSrc, turn));
    }
  });
}

// An item is one Word, and a line is a run or a stretch of one.
template <class Word>
__global__ void __launch_bounds__(kMaxCtaThreads)
    copy_lines(const __grid_constant__ CopyParams<2> params, const __grid_constant__ Batch batch) {
  if (!start_cta(params.overlap)) return;
  copy_batch<Word>(batch, locate_line(params, blockIdx.x * batch.lines, batch.lines));
}

// An item is a vector, where the lines of one side are interleaved or transposed.
template <int kBytes>
__global__ void __launch_bounds__(kMaxCtaThreads)
    copy_vectors(const __grid_constant__ CopyParams<2> params, const __grid_constant__ Batch batch,
                 const __grid_constant__ Vectors layout) {
  if (!start_cta(params.overlap)) return;
  publish<kBytes, kBytes>(batch, locate_line(params, blockIdx.x * batch.lines, batch.lines), layout);
  const BatchThread thread(batch);
  __syncthreads();
  Vector<kBytes> vectors[kVectorElements] = {};
  load_vectors<true>(thread, layout, vectors);
  store_vectors<true>(thread, layout, vectors);
}

// An item is a square tile. A thread loads its lines, transposes them in registers and stores the new lines.
template <class Element, class Word>
__global__ void __launch_bounds__(kMaxCtaThreads)
    copy_tiles(const __grid_constant__ CopyParams<2> params, const Tiling tiling) {
  constexpr int kSide = sizeof(Word) / sizeof(Element);
  union Line {
    Word word;
    Element elements[kSide];
  };
  if (!start_cta(params.overlap)) return;
  for_each_round<1>(params, [&](const Cursor<2>& cursor) {
    Line lines[kSide];
#pragma unroll
    for (int line = 0; line < kSide; ++line) {
      lines[line].word =
          cursor.zeros ? Word{} : *global<const Word>(cursor.at[kSrc] + line * tiling.strides[kSrc]);
    }
#pragma unroll
    for (int column = 0; column < kSide; ++column) {
      Line turned;
#pragma unroll
      for (int line = 0; line < kSide; ++line) turned.elements[line] = lines[line].elements[column];
      *global<Word>(cursor.at[kDst] + column * tiling.strides[kDst]) = turned.word;
    }
  });
}

}  // namespace

void launch_runs(const Launch& launch, CopyGrid grid, const CopyParams<2>& params, int width_bytes) {
  auto wide = grid.bounded   ? kernel<copy_runs<uint4, kBoundedRuns.items>>()
              : grid.streams ? kernel<copy_runs<uint4, kWideRuns.items, true>>()
                             : kernel<copy_runs<uint4, kWideRuns.items>>();
  auto chosen = width_bytes == 16  ? wide
                : width_bytes == 8 ? kernel<copy_runs<uint2>>()
                : width_bytes == 4 ? kernel<copy_runs<uint32_t>>()
                : width_bytes == 2 ? kernel<copy_runs<uint16_t>>()
                                   : kernel<copy_runs<uint8_t>>();
  launch_copy(launch, chosen, {grid.ctas, grid.threads}, params);
}

void launch_lines(const Launch& launch, unsigned ctas, const CopyParams<2>& params, const Batch& batch,
                  int width_bytes) {
  auto chosen = width_bytes == 16  ? kernel<copy_lines<uint4>>()
                : width_bytes == 8 ? kernel<copy_lines<uint2>>()
                                   : kernel<copy_lines<uint32_t>>();
  launch_copy(launch, chosen, {ctas, batch.threads, batch.copy_shared_bytes()}, params, batch);
}

void launch_vectors(const Launch& launch, unsigned ctas, const CopyParams<2>& params, const Batch& batch,
                    const Vectors& vectors, int element_bytes) {
  auto chosen = element_bytes == 1 ? kernel<copy_vectors<1>>() : kernel<copy_vectors<2>>();
  launch_copy(launch, chosen, {ctas, batch.threads, batch.copy_shared_bytes()}, params, batch, vectors);
}

void launch_tiles(const Launch& launch, CopyGrid grid, const CopyParams<2>& params, const Tiling& tiling) {
  auto chosen = tiling.element_bytes == 1   ? kernel<copy_tiles<uint8_t, uint2>>()
                : tiling.element_bytes == 2 ? kernel<copy_tiles<uint16_t, uint4>>()
                                            : kernel<copy_tiles<uint32_t, uint4>>();
  launch_copy(launch, chosen, {grid.ctas, grid.threads}, params, tiling);
}

}  // namespace kv::cuda
