// Conversion of one element at a time, for layouts that have no aligned vectors.
#include "copy/cuda/cursor.cuh"
#include "device/quantise.cuh"

namespace kv::cuda {
namespace {

__device__ __forceinline__ float given_scale(const Conversion& conversion, int side, const char* at) {
  return conversion.has_scales[side] ? load_number(at, kFloat32) : conversion.formats[side].scale;
}

__device__ __forceinline__ float read(const CopyParams<4>& params, const Conversion& conversion,
                                      const Cursor<4>& cursor, int turn) {
  return __fmul_rn(load_number(cursor.item(params, kSrc, turn), conversion.formats[kSrc].dtype),
                   given_scale(conversion, kSrc, cursor.item(params, kSrcScale, turn)));
}

__device__ __forceinline__ void write(char* at, DType type, const Divider& divider, float value) {
  float values[] = {value};
  divider.divide(values);
  store_number(at, type, values[0]);
}

// A thread loads all its items with their scales, then converts and stores each.
__global__ void __launch_bounds__(kMaxCtaThreads)
    convert_scalars(const __grid_constant__ CopyParams<4> params, const Conversion conversion) {
  constexpr int kItems = kConvertScalars.items;
  Divider divider;
  for_each_round<kItems>(params, [&](const Cursor<4>& cursor) {
    float values[kItems], scales[kItems];
#pragma unroll
    for (int turn = 0; turn < kItems; ++turn) {
      const bool has_source = turn < cursor.turns && !cursor.zeros;
      values[turn] = has_source ? read(params, conversion, cursor, turn) : 0;
      scales[turn] = has_source ? given_scale(conversion, kDst, cursor.item(params, kDstScale, turn)) : 1;
    }
#pragma unroll
    for (int turn = 0; turn < kItems; ++turn) {
      if (turn >= cursor.turns) break;
      divider.set_scale(scales[turn]);
      write(cursor.item(params, kDst, turn), conversion.formats[kDst].dtype, divider, values[turn]);
    }
  });
}

// Calls visit(turn) for this thread's elements of a row. False if the row is skipped: its units share
// their ids and their token, so the whole group leaves or stays.
template <class Visit>
__device__ __forceinline__ bool for_each_in_row(const CopyParams<4>& params, uint32_t row, uint32_t row_units,
                                                uint32_t group, Cursor<4>& cursor, Visit visit) {
#pragma unroll 1
  for (uint32_t unit = 0; unit < row_units; ++unit) {
    if (!locate(params, row * row_units + unit, cursor)) return false;
    if (unit == 0 && !__any_sync(group, cursor.turns > 0)) return false;
#pragma unroll 1
    for (int turn = 0; turn < cursor.turns; ++turn) visit(turn);
  }
  return true;
}

// One group of lanes within a warp takes all the units of a row, and reads them twice.
__global__ void __launch_bounds__(kMaxCtaThreads)
    quantise_scalars(const __grid_constant__ CopyParams<4> params, const Conversion conversion,
                     const uint32_t row_units) {
  const uint32_t lanes = 1 << params.group_bits;
  const uint32_t group = 0xffffffff >> (32 - lanes) << (threadIdx.x & 31 & -lanes);
  const DType type = conversion.formats[kDst].dtype;
  for_each_unit(params, [&](uint32_t row) {
    // Measure the row, and store its scale.
    Cursor<4> cursor;
    float largest = 0;
    auto measure = [&](int turn) {
      const float values[] = {read(params, conversion, cursor, turn)};
      largest = fmaxf(largest, largest_finite(values));
    };
    if (!for_each_in_row(params, row, row_units, group, cursor, measure)) return;
    for (uint32_t distance = lanes / 2; distance; distance /= 2)
      largest = fmaxf(largest, __shfl_xor_sync(group, largest, distance));
    const float scale = ScaleRule().scale_for(largest, type);
    if ((threadIdx.x & (lanes - 1)) == 0) store_number(cursor.at[kDstScale], kFloat32, scale);
    if (conversion.work == Work::kScalesOnly) return;

    // Convert it.
    Divider divider;
    divider.set_own_scale(scale, largest);
    for_each_in_row(params, row, row_units, group, cursor, [&](int turn) {
      write(cursor.item(params, kDst, turn), type, divider, read(params, conversion, cursor, turn));
    });
  });
}

}  // namespace

void launch_scalars(const Launch& launch, CopyGrid grid, const CopyParams<4>& params,
                    const Conversion& conversion, uint32_t row_units) {
  const Grid threads{grid.ctas, grid.threads};
  if (conversion.computes_scales())
    launch_kernel(launch, kernel<quantise_scalars>(), threads, params, conversion, row_units);
  else
    launch_kernel(launch, kernel<convert_scalars>(), threads, params, conversion);
}

}  // namespace kv::cuda
