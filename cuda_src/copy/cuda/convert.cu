// Conversion through float32, with scales that are given.
#include "copy/cuda/elements.cuh"

namespace kv::cuda {
namespace {

constexpr int kItems = kConvert.items;

// A thread loads all its items with their scales, then converts and stores each.
template <int kSrcBytes, int kDstBytes>
__global__ void __launch_bounds__(kMaxCtaThreads)
    convert(const __grid_constant__ CopyParams<4> params, const Conversion conversion) {
  using Source = Item<kSrcBytes>;
  Divider divider;
  for_each_round<kItems>(params, [&](const Cursor<4>& cursor) {
    Source items[kItems] = {};
    float scales[kItems][2];
#pragma unroll
    for (int turn = 0; turn < kItems; ++turn) {
      scales[turn][kSrc] = conversion.formats[kSrc].scale;
      scales[turn][kDst] = conversion.formats[kDst].scale;
      if (turn >= cursor.turns || cursor.zeros) continue;
      items[turn].load(cursor.item(params, kSrc, turn), conversion.formats[kSrc].dtype);
      if (kSrcBytes <= 1 && conversion.has_scales[kSrc]) {
        scales[turn][kSrc] = Source::load_scale(cursor.item(params, kSrcScale, turn));
      }
      if (kDstBytes <= 1 && conversion.has_scales[kDst]) {
        scales[turn][kDst] = Source::load_scale(cursor.item(params, kDstScale, turn));
      }
    }
#pragma unroll
    for (int turn = 0; turn < kItems; ++turn) {
      if (turn >= cursor.turns) break;
      float values[Source::kElements];
      dequantise(items[turn], conversion.formats[kSrc].dtype, scales[turn][kSrc], values);
      if constexpr (kDstBytes <= 1) {
        divider.set_scale(scales[turn][kDst]);
        divider.divide(values);
      }
      Item<kDstBytes>::store(cursor.item(params, kDst, turn), conversion.formats[kDst].dtype, values);
    }
  });
}

template <int kSrcBytes>
auto kernel_to(int dst_bytes) {
  // Equal widths of 4 bytes are one type, and so never converted.
  constexpr int kWidest = kSrcBytes == 4 ? 2 : 4;
  return dst_bytes == 1   ? kernel<convert<kSrcBytes, 1>>()
         : dst_bytes == 2 ? kernel<convert<kSrcBytes, 2>>()
                          : kernel<convert<kSrcBytes, kWidest>>();
}

}  // namespace

void launch_convert(const Launch& launch, CopyGrid grid, const CopyParams<4>& params,
                    const Conversion& conversion) {
  int src_bytes = bytes_of(conversion.formats[kSrc].dtype),
      dst_bytes = bytes_of(conversion.formats[kDst].dtype);
  auto chosen = !conversion.vectors ? kernel<convert<0, 0>>()
                : src_bytes == 1    ? kernel_to<1>(dst_bytes)
                : src_bytes == 2    ? kernel_to<2>(dst_bytes)
                                    : kernel_to<4>(dst_bytes);
  launch_kernel(launch, chosen, {grid.ctas, grid.threads}, params, conversion);
}

}  // namespace kv::cuda
