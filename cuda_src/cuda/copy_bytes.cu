// The kernels that move bytes. They specialise on width, never on dtype.
#include "core/knob.h"
#include "cuda/walk.cuh"

namespace kv::cuda {
namespace {

template <int kHint, class Word>
__device__ __forceinline__ Word load(const char* at) {
  if constexpr (kHint == 1)
    return __ldcs(reinterpret_cast<const Word*>(at));
  else if constexpr (kHint == 2) {
    Word w;
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
                 : "l"(at));
    return w;
  } else if constexpr (kHint == 3)
    return __ldcg(reinterpret_cast<const Word*>(at));
  else
    return *global<const Word>(at);
}

template <int kHint, class Word>
__device__ __forceinline__ void store(char* at, Word word) {
  if constexpr (kHint == 1)
    __stcs(reinterpret_cast<Word*>(at), word);
  else
    *global<Word>(at) = word;
}

// An item is one Word. A thread loads all its items, then stores them.
template <class Word, int kItems, int kHint = 0>
__global__ void __launch_bounds__(kMaxCtaThreads) copy_runs(const __grid_constant__ Walk<2> walk) {
  for_each_round<kItems>(walk, [&](const Cursor<2>& cursor) {
    Word words[kItems] = {};
#pragma unroll
    for (int turn = 0; turn < kItems; ++turn) {
      if (turn < cursor.turns && !cursor.zeros)
        words[turn] = load<kHint, Word>(cursor.item(walk, kSrc, turn));
    }
#pragma unroll
    for (int turn = 0; turn < kItems; ++turn) {
      if (turn < cursor.turns) store<kHint>(cursor.item(walk, kDst, turn), words[turn]);
    }
  });
}

// An item is a square tile. A thread loads its lines, transposes them in registers and stores the new lines.
template <class Element, class Word>
__global__ void __launch_bounds__(kMaxCtaThreads)
    copy_tiles(const __grid_constant__ Walk<2> walk, const Tiling tiling) {
  constexpr int kSide = sizeof(Word) / sizeof(Element);
  union Line {
    Word word;
    Element elements[kSide];
  };
  for_each_round<1>(walk, [&](const Cursor<2>& cursor) {
    Line lines[kSide];
#pragma unroll
    for (int line = 0; line < kSide; ++line) {
      lines[line].word = cursor.zeros ? Word{} : load<0, Word>(cursor.at[kSrc] + line * tiling.strides[kSrc]);
    }
#pragma unroll
    for (int column = 0; column < kSide; ++column) {
      Line turned;
#pragma unroll
      for (int line = 0; line < kSide; ++line) turned.elements[line] = lines[line].elements[column];
      store<0>(cursor.at[kDst] + column * tiling.strides[kDst], turned.word);
    }
  });
}

constexpr int kNarrowItems = 8;

}  // namespace

int run_items(int width_bytes) { return width_bytes == 16 ? KV_KNOB("KV_ITEMS", 4) : kNarrowItems; }

template <int kHint>
auto wide_kernel() {
  int items = run_items(16);
  return items == 2   ? copy_runs<uint4, 2, kHint>
         : items == 4 ? copy_runs<uint4, 4, kHint>
                      : copy_runs<uint4, 8, kHint>;
}

void launch_runs(const Launch& launch, WalkGrid grid, const Walk<2>& walk, int width_bytes) {
  int hint = KV_KNOB("KV_HINT", 0);
  auto kernel = width_bytes == 16  ? (hint == 0   ? wide_kernel<0>()
                                      : hint == 1 ? wide_kernel<1>()
                                      : hint == 2 ? wide_kernel<2>()
                                                  : wide_kernel<3>())
                : width_bytes == 8 ? copy_runs<uint2, kNarrowItems>
                : width_bytes == 4 ? copy_runs<uint32_t, kNarrowItems>
                : width_bytes == 2 ? copy_runs<uint16_t, kNarrowItems>
                                   : copy_runs<uint8_t, kNarrowItems>;
  launch_kernel(launch, kernel, {grid.ctas, grid.threads}, walk);
}

void launch_tiles(const Launch& launch, WalkGrid grid, const Walk<2>& walk, const Tiling& tiling) {
  auto kernel = tiling.element_bytes == 1   ? copy_tiles<uint8_t, uint2>
                : tiling.element_bytes == 2 ? copy_tiles<uint16_t, uint4>
                                            : copy_tiles<uint32_t, uint4>;
  launch_kernel(launch, kernel, {grid.ctas, grid.threads}, walk, tiling);
}

}  // namespace kv::cuda
