// Conversion of a span one number at a time, for any layout and any groups.
//
// A warp takes a row. Some of its lanes take a group of the destination, and read it twice.
#include "copy/cuda/rows.h"
#include "device/launch.cuh"
#include "device/warp.cuh"

namespace kv::cuda {
namespace {

// The numbers of one row of a span's sources.
class SourceReader {
 public:
  __device__ __forceinline__ SourceReader(const SpanView& span, const RowPair& pair)
      : span_(span), pair_(pair) {}

  __device__ __forceinline__ float load(int64_t dim) {
    if (pair_.zeros) return 0;
    int index = 0;
    while (dim >= span_.sources[index].end) ++index;
    const SpanView::Source& source = span_.sources[index];
    if (index != index_) row_ = source.view.row(pair_.sides[kSrc]);
    index_ = index;
    return source.view.load(row_, source.shift + dim);
  }

 private:
  const SpanView& span_;
  const RowPair& pair_;
  NumberView::Row row_;
  int index_ = -1;
};

// For an unchanged span, whose numbers have 16 bits.
__device__ __forceinline__ void copy_row(const SpanView& span, const RowPair& pair,
                                         const NumberView::Row& to) {
  const SpanView::Source& source = span.sources[0];
  const NumberView::Row from = source.view.row(pair.sides[kSrc]);
#pragma unroll 1
  for (int64_t dim = threadIdx.x % 32; dim < span.width; dim += 32)
    memcpy(span.dst.address(to, span.dst_first + dim), source.view.address(from, source.shift + dim), 2);
}

__device__ __forceinline__ void convert_row(const SpanView& span, const RowPair& pair,
                                            const NumberView::Row& to) {
  const NumberView& dst = span.dst;
  const bool computes = dst.format.has_token_scales();
  const int64_t group = computes ? dst.group.value : span.width;
  const int step = 1 << dst.format.is_packed();
  int lanes = 32;
  while (lanes * step > group) lanes /= 2;
  const int member = threadIdx.x % lanes;
  SourceReader source(span, pair);
#pragma unroll 1
  for (int64_t first = 0; first < span.width; first += 32 / lanes * group) {
    const int64_t begin = first + threadIdx.x % 32 / lanes * group, end = min(begin + group, span.width);

    // Measure the group. Its first lane stores the scale, and tells the others.
    float scale = to.static_scale;
    if (computes) {
      float largest = 0;
#pragma unroll 1
      for (int64_t dim = begin + member; dim < end; dim += lanes) {
        const float magnitude = fabsf(source.load(dim));
        if (magnitude < float_of(kInfinityBits)) largest = fmaxf(largest, magnitude);
      }
      for (int distance = 1; distance < lanes; distance *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
      if (member == 0 && begin < end) scale = dst.store_scale(to, span.dst_first + begin, largest);
      scale = __shfl_sync(kAllLanes, scale, 0, lanes);
    }

    // Convert it, an element at a time.
#pragma unroll 1
    for (int64_t dim = begin + member * step; dim < end; dim += lanes * step) {
      float first_value = 0, last_value = 0;
#pragma unroll 1
      for (int index = 0; index < step; ++index) {
        last_value = source.load(dim + index);
        if (index == 0) first_value = last_value;
      }
      dst.store(to, span.dst_first + dim, first_value, last_value, scale);
    }
  }
}

__global__ void __launch_bounds__(kMaxCtaThreads)
    convert_row_scalars(const __grid_constant__ RowParams params, const __grid_constant__ SpanView span) {
  const uint32_t warps = blockDim.x / 32;
#pragma unroll 1
  for (uint64_t row = blockIdx.x * warps + threadIdx.x / 32; row < params.loop.num_rows;
       row += gridDim.x * warps) {
    RowPair pair;
    if (!params.find(uint32_t(row), pair)) continue;
    const NumberView::Row to = span.dst.row(pair.sides[kDst]);
    if (span.unchanged && !pair.zeros)
      copy_row(span, pair, to);
    else
      convert_row(span, pair, to);
  }
}

}  // namespace

void launch_row_scalars(const Launch& launch, CopyGrid grid, const RowParams& params, const SpanView& span) {
  launch_kernel(launch, kernel<convert_row_scalars>(), {grid.ctas, grid.threads}, params, span);
}

}  // namespace kv::cuda
