// The kernel for any call. A warp takes one row, and a lane four dims of every 128. Partials are added in
// their order. Each number is read before its place in the result is written, so the result may be one of the
// partials.
#include "attention/merge/cuda.h"

#include <algorithm>

#include "attention/merge/vectors.h"
#include "device/launch.cuh"
#include "device/number.cuh"
#include "runtime/memory.h"

namespace kv::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kInlineWords = 448;  // leaves the kernel's parameters under 4 KiB

struct Words {
  int64_t at[kInlineWords];
};

// A longer table goes to scratch memory through kernel parameters, which, unlike a host copy, a graph can
// hold.
__global__ void store_words(const __grid_constant__ Words words, int64_t* to) {
  to[threadIdx.x] = words.at[threadIdx.x];
}

template <DType kType>
__device__ __forceinline__ float4 load_packed(const char* at) {
  uint2 bits = *reinterpret_cast<const uint2*>(at);
  float2 low = decode_pair<kType>(bits.x), high = decode_pair<kType>(bits.y);
  return {low.x, low.y, high.x, high.y};
}

template <bool kPacked>
__device__ __forceinline__ float4 load_four(const MergeShape& shape, const MergeRow& row, int64_t dim) {
  const char* at = row.out + dim * row.dim_bytes;
  if constexpr (kPacked) {
    if (shape.dtype == kFloat32) return *reinterpret_cast<const float4*>(at);
    return shape.dtype == kFloat16 ? load_packed<kFloat16>(at) : load_packed<kBFloat16>(at);
  } else {
    auto one = [&](int i) {
      return dim + i < shape.dim ? load_number(at + i * row.dim_bytes, shape.dtype) : 0;
    };
    return {one(0), one(1), one(2), one(3)};
  }
}

template <bool kPacked>
__device__ __forceinline__ void store_four(const MergeShape& shape, const MergeRow& row, int64_t dim,
                                           float4 x) {
  char* at = row.out + dim * row.dim_bytes;
  if constexpr (!kPacked) {
    for (int i = 0; i < 4 && dim + i < shape.dim; ++i, x = {x.y, x.z, x.w, 0}) {
      store_number(at + i * row.dim_bytes, shape.dtype, x.x);
    }
  } else if (shape.dtype == kFloat32) {
    *reinterpret_cast<float4*>(at) = x;
  } else if (shape.dtype == kFloat16) {
    *reinterpret_cast<uint2*>(at) = {encode_pair<kFloat16>(x.x, x.y), encode_pair<kFloat16>(x.z, x.w)};
  } else {
    *reinterpret_cast<uint2*>(at) = {encode_pair<kBFloat16>(x.x, x.y), encode_pair<kBFloat16>(x.z, x.w)};
  }
}

template <bool kPacked>
__global__ void __launch_bounds__(kWarps * 32)
    merge_partials(const __grid_constant__ MergeShape shape, const __grid_constant__ Words words,
                   const int64_t* stored) {
  uint32_t row = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (row >= uint32_t(shape.num_rows)) return;
  auto row_of = [&](int entry) {
    return stored ? shape.row_of(stored, entry, row) : shape.row_of(words.at, entry, row);
  };
  auto lse_of = [](const MergeRow& partial) {
    return kPacked ? *reinterpret_cast<const float*>(partial.lse) : load_number(partial.lse, kFloat32);
  };
  SoftmaxState<NaturalExp> state;
  for (int partial = 1; partial <= shape.num_partials; ++partial) {
    float lse = lse_of(row_of(partial));
    if (!is_empty_row(lse)) state.row_max = fmaxf(state.row_max, lse);
  }
  MergeRow to = row_of(0);
  // Lane 0 needs row_sum for the lse even if there are no dims.
  for (int64_t dim = lane * 4; dim < shape.dim || dim == 0; dim += 128) {
    float4 sum = {};
    state.row_sum = 0;
    for (int partial = 1; partial <= shape.num_partials; ++partial) {
      MergeRow from = row_of(partial);
      float lse = lse_of(from);
      if (is_empty_row(lse)) continue;
      float weight = state.add(lse);
      float4 x = load_four<kPacked>(shape, from, dim);
      sum = {fmaf(x.x, weight, sum.x), fmaf(x.y, weight, sum.y), fmaf(x.z, weight, sum.z),
             fmaf(x.w, weight, sum.w)};
    }
    float divisor = state.row_sum == 0 ? 1 : state.row_sum;
    store_four<kPacked>(shape, to, dim, {sum.x / divisor, sum.y / divisor, sum.z / divisor, sum.w / divisor});
  }
  __syncwarp();
  if (lane == 0) store_number(to.lse, kFloat32, state.row_max + logf(state.row_sum));
}

}  // namespace

void merge_attention(const MergePlan& plan, Launch& launch) {
  if (try_merge_vectors(plan, launch)) return;
  size_t count = plan.table.size();
  auto stored =
      static_cast<int64_t*>(count > kInlineWords ? scratch(launch, count * sizeof(int64_t)) : nullptr);
  Words words{};
  for (size_t first = 0; first < count; first += kInlineWords) {
    unsigned taken = unsigned(std::min<size_t>(kInlineWords, count - first));
    std::copy_n(&plan.table[first], taken, words.at);
    if (stored) launch_kernel(launch, kernel<store_words>(), {1, taken}, words, stored + first);
  }
  Grid grid{ceil_div<unsigned>(plan.shape.num_rows, kWarps), kWarps * 32};
  const bool packed = plan.access_bytes >= 4 * bytes_of(plan.shape.dtype);
  if (!packed) explain_reason(launch, "wide accesses need contiguous, aligned rows of a multiple of 4 dims");
  launch_kernel(launch, packed ? kernel<merge_partials<true>>() : kernel<merge_partials<false>>(), grid,
                plan.shape, words, stored);
}

}  // namespace kv::cuda
