// Turns fp8 queries into the 16-bit ones that the tensor-core kernels read. That is exact.
#include "attention/cuda/launch.h"
#include "device/launch.cuh"
#include "device/number.cuh"

namespace kv::cuda {
namespace {

constexpr unsigned kThreads = 256;
constexpr int kRunDims = 8;  // a head that suits tensor cores has a multiple of this

struct Widening {
  RowArray from;
  uint4* to;  // row-major
  DType from_dtype, to_dtype;
  FastDivmod heads, queries, runs;  // of a row
  uint32_t num_rows, cta_rows;
};

template <DType kFrom, DType kTo>
__device__ __forceinline__ uint4 widen_run(uint2 bytes) {
  auto widen = [](uint32_t pair) {
    const float2 x = decode_pair<kFrom>(pair);
    return encode_pair<kTo>(x.x, x.y);
  };
  return {widen(bytes.x), widen(bytes.x >> 16), widen(bytes.y), widen(bytes.y >> 16)};
}

// A CTA takes whole rows, and a thread one run of dims.
__global__ void __launch_bounds__(kThreads) attention_widen_queries(const __grid_constant__ Widening job) {
  grid_dependency_wait();
  launch_dependents();
  uint32_t cta_row = threadIdx.x;
  const uint32_t run = job.runs.take_digit(cta_row), row = blockIdx.x * job.cta_rows + cta_row;
  if (cta_row >= job.cta_rows || row >= job.num_rows) return;
  uint32_t sequence = row;
  const int head = job.heads.take_digit(sequence), query = job.queries.take_digit(sequence);
  const char* from = job.from.at({int(sequence), query, head}) + run * kRunDims * job.from.dim_bytes;

  uint64_t bits = 0;
  if (job.from.dim_bytes == 1 && reinterpret_cast<uintptr_t>(from) % sizeof bits == 0) {
    bits = *reinterpret_cast<const uint64_t*>(from);
  } else {
#pragma unroll
    for (int dim = 0; dim < kRunDims; ++dim)
      bits |= uint64_t(uint8_t(from[dim * job.from.dim_bytes])) << 8 * dim;
  }
  const uint2 bytes = {uint32_t(bits), uint32_t(bits >> 32)};
  uint4& to = job.to[int64_t(row) * job.runs.value + run];
  if (job.to_dtype == kBFloat16)
    to = job.from_dtype == kE4M3 ? widen_run<kE4M3, kBFloat16>(bytes) : widen_run<kE5M2, kBFloat16>(bytes);
  else
    to = job.from_dtype == kE4M3 ? widen_run<kE4M3, kFloat16>(bytes) : widen_run<kE5M2, kFloat16>(bytes);
}

}  // namespace

void widen_queries(const Launch& launch, const AttentionCall& call, const View& wide) {
  const AttentionProblem problem = describe_attention(call);
  const uint32_t runs = problem.head_dim / kRunDims;
  const Widening job{problem.q,
                     reinterpret_cast<uint4*>(wide.data),
                     call.q.dtype,
                     wide.dtype,
                     FastDivmod::of(problem.num_kv_heads * problem.group.value),
                     FastDivmod::of(problem.num_queries),
                     FastDivmod::of(runs),
                     uint32_t(call.q.size() / problem.head_dim),
                     kThreads / runs};
  Grid grid{ceil_div(job.num_rows, job.cta_rows), kThreads};
  grid.overlaps = true;
  launch_kernel(launch, kernel<attention_widen_queries>(), grid, job);
}

}  // namespace kv::cuda
