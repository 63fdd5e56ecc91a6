// Conversion to 8 bits with a scale computed for each token and head.
#include "copy/cuda/elements.cuh"

namespace kv::cuda {
namespace {

constexpr int kItems = kQuantise.items;

// A row is one token's head, and one group of lanes within a warp takes all of its units. It finds the
// largest magnitude, then converts: from registers if the row is a single unit, else reading it again.
template <int kSrcBytes>
__global__ void __launch_bounds__(kMaxCtaThreads)
    quantise(const __grid_constant__ CopyParams<4> params, const Conversion conversion) {
  using Source = Item<kSrcBytes>;
  using Target = Item<kSrcBytes == 0 ? 0 : 1>;
  const uint32_t lanes = 1 << params.group_bits, row_units = conversion.row_units;
  const uint32_t group = 0xffffffff >> (32 - lanes) << (threadIdx.x & 31 & -lanes);

  for_each_unit(params, [&](uint32_t row) {
    float largest = 0, src_scale = conversion.formats[kSrc].scale, values[Source::kElements];
    Cursor<4> cursor;
    Divider divider;
    Source items[kItems];
    // Steps below row_units measure. The last of them converts too, and the rest go back over earlier units.
#pragma unroll 1
    for (uint32_t step = 0; step < 2 * row_units - 1; ++step) {
      // A row's units share their ids and their token, so the whole group leaves or stays.
      if (!locate(params, row * row_units + (step < row_units ? step : step - row_units), cursor)) return;
      if (step == 0 && !__any_sync(group, cursor.turns > 0)) return;
      if (conversion.has_scales[kSrc]) src_scale = Source::load_scale(cursor.at[kSrcScale]);
#pragma unroll
      for (int turn = 0; turn < kItems; ++turn) {
        if (turn < cursor.turns)
          items[turn].load(cursor.item(params, kSrc, turn), conversion.formats[kSrc].dtype);
      }
#pragma unroll
      for (int turn = 0; turn < kItems; ++turn) {
        if (turn >= cursor.turns || step >= row_units) break;
        dequantise(items[turn], conversion.formats[kSrc].dtype, src_scale, values);
#pragma unroll
        for (float value : values) {
          if (fabsf(value) < float_of(kInfinityBits)) largest = fmaxf(largest, fabsf(value));
        }
      }
      if (step + 1 < row_units) continue;
      if (step + 1 == row_units) {
        for (uint32_t distance = lanes / 2; distance; distance /= 2) {
          largest = fmaxf(largest, __shfl_xor_sync(group, largest, distance));
        }
        float scale = fmaxf(__fdiv_rn(largest, largest_of(conversion.formats[kDst].dtype)), kSmallestScale);
        if ((threadIdx.x & (lanes - 1)) == 0) Target::store_scale(cursor.at[kDstScale], scale);
        if (conversion.work == Work::kScalesOnly) return;
        divider.set_scale(scale);
      }
#pragma unroll
      for (int turn = 0; turn < kItems; ++turn) {
        if (turn >= cursor.turns) break;
        dequantise(items[turn], conversion.formats[kSrc].dtype, src_scale, values);
        divider.divide(values);
        Target::store(cursor.item(params, kDst, turn), conversion.formats[kDst].dtype, values);
      }
    }
  });
}

}  // namespace

void launch_quantise(const Launch& launch, CopyGrid grid, const CopyParams<4>& params,
                     const Conversion& conversion) {
  int src_bytes = bytes_of(conversion.formats[kSrc].dtype);
  auto chosen = !conversion.vectors ? kernel<quantise<0>>()
                : src_bytes == 1    ? kernel<quantise<1>>()
                : src_bytes == 2    ? kernel<quantise<2>>()
                                    : kernel<quantise<4>>();
  launch_kernel(launch, chosen, {grid.ctas, grid.threads}, params, conversion);
}

}  // namespace kv::cuda
