// Conversion of vectors through float32, with scales that are given or computed for each token and head.
#include "copy/cuda/convert.cuh"
#include "copy/cuda/cursor.cuh"

namespace kv::cuda {
namespace {

// A CTA takes one batch, or several if the launch is bounded.
template <int kSrcBytes, int kDstBytes, bool kTransposes = false>
__global__ void __launch_bounds__(kTransposes ? kMaxTransposingThreads : kMaxCtaThreads)
    convert(const __grid_constant__ CopyParams<4> params, const __grid_constant__ Batch batch,
            const __grid_constant__ Conversion conversion) {
  if (!start_cta(params.overlap)) return;
#pragma unroll 1
  for (uint32_t number = blockIdx.x;;) {
    const uint32_t first = batch.first_line(number), lines = batch.first_line(number + 1) - first;
    convert_batch<kSrcBytes, kDstBytes, kTransposes>(batch, conversion, locate_line(params, first, lines),
                                                     lines, conversion.formats[kDst].scale);
    number += gridDim.x;
    if (batch.first_line(number) >= params.num_units) return;
    __syncthreads();
  }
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

void launch_convert(const Launch& launch, unsigned ctas, const CopyParams<4>& params, const Batch& batch,
                    const Conversion& conversion) {
  const int src_bytes = conversion.formats[kSrc].itemsize, dst_bytes = conversion.formats[kDst].itemsize;
  auto transposing = src_bytes == 1 ? kernel<convert<1, 2, true>>() : kernel<convert<2, 1, true>>();
  auto chosen = conversion.vectors.transposes() ? transposing
                : src_bytes == 1                ? kernel_to<1>(dst_bytes)
                : src_bytes == 2                ? kernel_to<2>(dst_bytes)
                                                : kernel_to<4>(dst_bytes);
  const Grid grid{ctas, batch.threads, batch.convert_shared_bytes(conversion.computes_scales())};
  launch_copy(launch, chosen, grid, params, batch, conversion);
}

}  // namespace kv::cuda
