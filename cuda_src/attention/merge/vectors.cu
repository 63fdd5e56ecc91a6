// The kernel for usual calls. A thread takes 16 bytes of a row, and fetches them from two partials together
// with their lses, so that merging two costs one trip to memory. A row lies within one warp, which reads all
// its lses before it writes one, so the result may be one of the partials.
#include "attention/merge/vectors.h"

#include <cstdlib>

#include "device/launch.cuh"
#include "device/vector.cuh"

namespace kv::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRowAxes = 2;  // tokens and heads, which don't join if an lse has its heads first
constexpr int kMaxInlinePartials = 16;
constexpr int kBatch = 2;

struct Strided {
  char* data;
  int32_t strides[kRowAxes];

  __device__ __forceinline__ char* at(int32_t inner, int32_t outer) const {
    return data + int64_t(inner) * strides[0] + int64_t(outer) * strides[1];
  }
};

struct Partial {
  Strided out, lse;
};

struct VectorMerge {
  uint32_t num_partials, num_rows;
  uint32_t row_bytes;
  FastDivmod inner_rows;
  Partial result, partials[kMaxInlinePartials];
};

// One thread's 16 bytes of a row, summed over the partials seen so far.
template <DType kType>
struct RowSum {
  uint32_t inner, outer;
  uint32_t offset;
  SoftmaxState<NaturalExp> state;
  float acc[kVectorNumbers<kType>] = {};

  template <bool kIsFirst>
  __device__ __forceinline__ void add_batch(const VectorMerge& job, uint32_t first) {
    float lses[kBatch];
    uint4 bits[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      lses[i] = -INFINITY;
      if (first + i >= job.num_partials) continue;
      const Partial& partial = job.partials[first + i];
      lses[i] = *reinterpret_cast<const float*>(partial.lse.at(inner, outer));
      bits[i] = *reinterpret_cast<const uint4*>(partial.out.at(inner, outer) + offset);
    }

    // An empty row's out may hold anything. As zeros with a weight of 0 it needs no branch.
    float new_max = state.row_max;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (is_empty_row(lses[i])) {
        lses[i] = -INFINITY;
        bits[i] = {};
      }
      new_max = fmaxf(new_max, lses[i]);
    }
    if constexpr (kIsFirst) {
      state.row_max = new_max;
    } else {
      const float rescale = state.raise_max(new_max);
#pragma unroll
      for (float& sum : acc) sum *= rescale;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = state.add(lses[i]);
      float values[kVectorNumbers<kType>];
      decode_vector<kType>(bits[i], values);
#pragma unroll
      for (int c = 0; c < kVectorNumbers<kType>; ++c) acc[c] = fmaf(values[c], weight, acc[c]);
    }
  }
};

template <DType kType, bool kOneBatch>
__global__ void __launch_bounds__(kThreads, kOneBatch ? 8 : 6)
    merge_vectors(const __grid_constant__ VectorMerge job) {
  const uint32_t lane = threadIdx.x;
  uint32_t outer = blockIdx.x * blockDim.y + threadIdx.y;
  const bool has_row = outer < job.num_rows;
  const uint32_t inner = job.inner_rows.take_digit(outer);
  grid_dependency_wait();
  launch_dependents();

  SoftmaxState<NaturalExp> state;
#pragma unroll 1
  for (uint32_t offset = 16 * lane; has_row && offset < job.row_bytes; offset += 16 * blockDim.x) {
    RowSum<kType> sum{inner, outer, offset};
    sum.template add_batch<true>(job, 0);
#pragma unroll 1
    for (uint32_t first = kBatch; !kOneBatch && first < job.num_partials; first += kBatch) {
      sum.template add_batch<false>(job, first);
    }
    state = sum.state;
    // The sum is at least 1, unless every partial is empty and all are zeros.
    const float share = __fdividef(1, fmaxf(state.row_sum, 1));
#pragma unroll
    for (float& value : sum.acc) value *= share;
    store_vector<kType>(job.result.out.at(inner, outer) + offset, sum.acc);
  }
  __syncwarp();
  if (has_row && lane == 0) {
    *reinterpret_cast<float*>(job.result.lse.at(inner, outer)) = state.row_max + logf(state.row_sum);
  }
}

template <bool kOneBatch>
auto kernel_for(DType type) {
  if (type == kFloat32) return kernel<merge_vectors<kFloat32, kOneBatch>>();
  return type == kFloat16 ? kernel<merge_vectors<kFloat16, kOneBatch>>()
                          : kernel<merge_vectors<kBFloat16, kOneBatch>>();
}

bool has_short_strides(const MergePlan& plan) {
  for (size_t word = 0; word < plan.table.size(); ++word) {
    const bool is_address = word % plan.shape.entry_words() < 2;
    if (!is_address && std::abs(plan.table[word]) > kMaxIndex) return false;
  }
  return plan.shape.dim * bytes_of(plan.shape.dtype) <= kMaxIndex;
}

Partial partial_of(const MergePlan& plan, int entry) {
  const int64_t* words = &plan.table[entry * plan.shape.entry_words()];
  Partial partial{{reinterpret_cast<char*>(words[0])}, {reinterpret_cast<char*>(words[1])}};
  for (int axis = 0; axis < plan.shape.num_axes; ++axis) {
    partial.out.strides[axis] = int32_t(words[3 + 2 * axis]);
    partial.lse.strides[axis] = int32_t(words[4 + 2 * axis]);
  }
  return partial;
}

}  // namespace

bool try_merge_vectors(const MergePlan& plan, Launch& launch) {
  const MergeShape& shape = plan.shape;
  if (plan.access_bytes < 16 || shape.num_axes > kRowAxes || shape.num_partials > kMaxInlinePartials ||
      !has_short_strides(plan)) {
    explain_reason(launch, "the fastest merge takes up to ", kMaxInlinePartials,
                   " partials, whose rows are whole, aligned 16-byte vectors along up to ", kRowAxes,
                   " axes with strides under 2 GiB");
    return false;
  }
  VectorMerge job{uint32_t(shape.num_partials), uint32_t(shape.num_rows)};
  job.row_bytes = uint32_t(shape.dim * bytes_of(shape.dtype));
  job.inner_rows = shape.num_axes ? shape.sizes[0] : FastDivmod::of(1);
  job.result = partial_of(plan, 0);
  for (int index = 0; index < shape.num_partials; ++index) job.partials[index] = partial_of(plan, index + 1);

  unsigned row_lanes = 1;
  while (row_lanes < 32 && 16 * row_lanes < job.row_bytes) row_lanes *= 2;
  const unsigned cta_rows = kThreads / row_lanes;
  const auto* chosen =
      shape.num_partials <= kBatch ? kernel_for<true>(shape.dtype) : kernel_for<false>(shape.dtype);
  launch_kernel(launch, chosen, {ceil_div(job.num_rows, cta_rows), dim3(row_lanes, cta_rows), 0, true}, job);
  return true;
}

}  // namespace kv::cuda
