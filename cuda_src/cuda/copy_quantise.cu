// Conversion to 8 bits with a scale computed for each token and head.
#include "cuda/elements.cuh"

namespace kv::cuda {
namespace {

// A row is one token's head, and one group of lanes within a warp takes all of it. It finds the largest
// magnitude, then converts: from registers if the row is a single chunk, else reading it again.
template <int kSrcBytes>
__global__ void __launch_bounds__(kMaxCtaThreads)
    quantise(const __grid_constant__ Walk<4> walk, const Conversion conversion) {
  using Source = Item<kSrcBytes>;
  using Target = Item<kSrcBytes == 0 ? 0 : 1>;
  const uint32_t lanes = 1 << walk.lane_bits, chunks = ceil_div(walk.row_items, lanes * kConvertItems);
  const uint32_t group = 0xffffffff >> (32 - lanes) << (threadIdx.x & 31 & -lanes);

  for_each_unit(walk, [&](const Row<4>& row, uint32_t lane) {
    float src_scale =
        conversion.has_scales[kSrc] ? Source::load_scale(row.at[kSrcScale]) : conversion.scales[kSrc];
    Source items[kConvertItems];
    char* targets[kConvertItems];
    bool wanted[kConvertItems];
    auto load = [&](uint32_t chunk) {
#pragma unroll
      for (int turn = 0; turn < kConvertItems; ++turn) {
        char* at[4];
        wanted[turn] = locate_item(walk, row, item_of<kConvertItems>(walk, chunk, lane, turn), at);
        targets[turn] = at[kDst];
        if (wanted[turn]) items[turn].load(at[kSrc], conversion.types[kSrc]);
      }
    };

    float largest = 0, values[Source::kElements];
#pragma unroll 1
    for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
      load(chunk);
#pragma unroll
      for (int turn = 0; turn < kConvertItems; ++turn) {
        if (!wanted[turn]) continue;
        dequantise(items[turn], conversion.types[kSrc], src_scale, values);
#pragma unroll
        for (float value : values) {
          if (fabsf(value) < float_of(kInfinityBits)) largest = fmaxf(largest, fabsf(value));
        }
      }
    }
    for (uint32_t distance = lanes / 2; distance; distance /= 2)
      largest = fmaxf(largest, __shfl_xor_sync(group, largest, distance));
    float scale = fmaxf(__fdiv_rn(largest, largest_of(conversion.types[kDst])), kSmallestScale);
    if (lane == 0) Target::store_scale(row.at[kDstScale], scale);
    if (conversion.work == Work::kScalesOnly) return;

#pragma unroll 1
    for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
      if (chunks > 1) load(chunk);
#pragma unroll
      for (int turn = 0; turn < kConvertItems; ++turn) {
        if (!wanted[turn]) continue;
        dequantise(items[turn], conversion.types[kSrc], src_scale, values);
        divide(values, scale);
        Target::store(targets[turn], conversion.types[kDst], values);
      }
    }
  });
}

}  // namespace

void launch_quantise(const Launch& launch, WalkGrid grid, const Walk<4>& walk, const Conversion& conversion) {
  int src_bytes = bytes_of(conversion.types[kSrc]);
  auto kernel = !conversion.vectors ? quantise<0>
                : src_bytes == 1    ? quantise<1>
                : src_bytes == 2    ? quantise<2>
                                    : quantise<4>;
  launch_kernel(launch, kernel, {grid.ctas, grid.threads}, walk, conversion);
}

}  // namespace kv::cuda
