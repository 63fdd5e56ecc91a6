#include "device/warp.cuh"
#include "moe/cuda/launch.h"
#include "moe/cuda/padding.cuh"
#include "moe/cuda/tiling.cuh"
#include "moe/cuda/usual.cuh"

namespace kv::cuda {
namespace {

constexpr int kThreads = 256;

struct Scatter {
  const char* x;
  char* rows;
  int64_t token_stride, row_stride, x_run_stride, row_run_stride;
  FastDivmod run_units;
  TokenTiling tiling;
  IndexArray<2> output_permutation;
  PaddingScan padding;
  uint32_t topk, num_rows, token_ctas;
  FaultSink faults;

  template <class Unit>
  __device__ __forceinline__ int64_t offset_of(uint32_t unit, int64_t run_stride) const {
    const uint32_t within_run = run_units.take_digit(unit);
    return unit * run_stride + within_run * sizeof(Unit);
  }
};

// All the CTA's threads stride over each row.
template <class Unit>
__device__ __forceinline__ void zero_padding(const Scatter& job, uint32_t padding_cta) {
  const uint32_t thread = threadIdx.y * blockDim.x + threadIdx.x;
  job.padding.for_each_row(padding_cta, thread % 32, job.faults, [&](uint32_t index) {
    char* row = job.rows + index * job.row_stride;
    for (uint32_t unit = thread; unit < job.tiling.units; unit += blockDim.x * blockDim.y) {
      *reinterpret_cast<Unit*>(row + job.offset_of<Unit>(unit, job.row_run_stride)) = Unit{};
    }
  });
}

// A thread reads one unit of one token, and stores it to each of the token's rows. The data and the rows are
// fetched together, so a decode batch costs one trip to memory. CTAs past the tokens' zero the padding.
template <class Unit>
__global__ void __launch_bounds__(kThreads) scatter_tokens(const __grid_constant__ Scatter job) {
  uint32_t token, unit;
  job.tiling.locate(token, unit);
  const bool has_token = token < job.tiling.tokens, has_unit = has_token && unit < job.tiling.units;
  const char* source =
      settled(job.x + token * job.token_stride + job.offset_of<Unit>(unit, job.x_run_stride));
  char* column = settled(job.rows + job.offset_of<Unit>(unit, job.row_run_stride));
  grid_dependency_wait();
  launch_dependents();
  if (blockIdx.x >= job.token_ctas) return zero_padding<Unit>(job, blockIdx.x - job.token_ctas);

  // Read the unit, then store it to the rows of each batch of routes.
  Unit value{};
  if (has_unit)
    value = __ldcs(reinterpret_cast<const Unit*>(source));  // read once, so first out of the cache
  for (uint32_t first = 0; first < job.topk; first += kRouteBatch) {
    const uint32_t choice = first + threadIdx.x % kRouteBatch;
    int32_t fetched = -1;
    if (has_token && choice < job.topk) {
      fetched = job.faults.checked(kBadRow, job.output_permutation.load(token, choice), job.num_rows);
    }
#pragma unroll
    for (int i = 0; i < kRouteBatch; ++i) {
      const int32_t row = __shfl_sync(kAllLanes, fetched, i, kRouteBatch);
      if (has_unit && row >= 0) *reinterpret_cast<Unit*>(at_row(column, row, job.row_stride)) = value;
    }
  }
}

struct UsualScatter {
  const char* x;
  const int32_t* output_permutation;
  char* rows;
  uint32_t token_stride, row_stride, row_bytes, topk, num_rows;
  uint32_t padding_grid_rows;  // they come first, so that no wave is left waiting for them
};

// The same for usual arrays. `rare` is read only for the padding and for faults.
template <int kVectors>
__global__ void __launch_bounds__(1024)
    scatter_usual_tokens(const __grid_constant__ UsualScatter job, const __grid_constant__ Scatter rare) {
  const uint32_t token = blockIdx.y - job.padding_grid_rows, lane = threadIdx.x % 32;
  const uint32_t offset = 16 * (blockIdx.x * blockDim.x + threadIdx.x), step = 16 * gridDim.x * blockDim.x;
  const char* source = job.x + uint64_t(token) * job.token_stride + offset;
  grid_dependency_wait();
  launch_dependents();
  if (__builtin_expect(blockIdx.y < job.padding_grid_rows, 0)) {
    return zero_padding<uint4>(rare, blockIdx.y * gridDim.x + blockIdx.x);
  }

  const int32_t fetched = job.output_permutation[token * job.topk + min(lane, job.topk - 1)];
  uint4 values[kVectors] = {};
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (offset + v * step < job.row_bytes)
      values[v] = __ldcs(reinterpret_cast<const uint4*>(source + v * step));
  }
#pragma unroll 2
  for (uint32_t choice = 0; choice < job.topk; ++choice) {
    const uint32_t row = __shfl_sync(kAllLanes, fetched, choice);
    char* target = job.rows + uint64_t(row) * job.row_stride + offset;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (row < job.num_rows && offset + v * step < job.row_bytes)
        *reinterpret_cast<uint4*>(target + v * step) = values[v];
    }
  }
  if (fetched != -1 && uint32_t(fetched) >= job.num_rows) rare.faults.report(kBadRow, fetched);
}

bool try_usual_dispatch(const DispatchJob& job, const Scatter& scatter, int64_t padding_ctas,
                        Launch& launch) {
  const View &x = job.x, &rows = job.rows;
  const int64_t tokens = x.shape[0], row_bytes = x.shape[1] * x.itemsize;
  if (!has_usual_rows(x) || !has_usual_rows(rows) || row_bytes < kMinRowBytes ||
      !is_dense(job.output_permutation, kInt32) || scatter.topk < 1 || scatter.topk > 32 || tokens == 0) {
    explain_reason(launch, "the fastest dispatch takes top 1 to 32, aligned rows of ", kMinRowBytes,
                   " bytes or more, and contiguous int32 routes");
    return false;
  }
  const int vectors = scatter.topk == 1 ? 2 : 1;
  Grid grid = even_grid(tokens, ceil_div<int64_t>(row_bytes / 16, vectors), kThreads);
  const int64_t padding_grid_rows = ceil_div<int64_t>(padding_ctas, grid.ctas.x);
  if (tokens + padding_grid_rows > kMaxGridRows) {
    explain_reason(launch, "the fastest dispatch takes ", kMaxGridRows, " tokens, less some for the padding");
    return false;
  }
  grid.ctas.y += unsigned(padding_grid_rows);
  const UsualScatter usual{x.data,
                           reinterpret_cast<const int32_t*>(job.output_permutation.data),
                           rows.data,
                           uint32_t(x.strides[0]),
                           uint32_t(rows.strides[0]),
                           uint32_t(row_bytes),
                           scatter.topk,
                           scatter.num_rows,
                           uint32_t(padding_grid_rows)};
  launch_kernel(launch, vectors == 2 ? kernel<scatter_usual_tokens<2>>() : kernel<scatter_usual_tokens<1>>(),
                grid, usual, scatter);
  return true;
}

}  // namespace

void moe_dispatch(const DispatchJob& job, Launch& launch) {
  const View &x = job.x, &rows = job.rows;
  const RowRuns runs = row_runs(x, rows);
  const uint64_t all_offsets = uint64_t(x.data) | uint64_t(rows.data) | x.strides[0] | rows.strides[0] |
                               runs.bytes | runs.src_stride | runs.dst_stride;
  const int unit_log2 = __builtin_ctzll(all_offsets | 16);
  const int64_t run_units = runs.bytes >> unit_log2, num_rows = rows.shape[0];

  Scatter scatter{x.data,
                  rows.data,
                  x.strides[0],
                  rows.strides[0],
                  runs.src_stride,
                  runs.dst_stride,
                  FastDivmod::of(uint32_t(run_units))};
  scatter.output_permutation = IndexArray<2>(job.output_permutation);
  scatter.padding = PaddingScan::of(job);
  scatter.topk = uint32_t(job.output_permutation.shape[1]);
  scatter.num_rows = uint32_t(num_rows);
  scatter.faults = fault_sink(launch);
  const int64_t padding_ctas = scatter.padding.num_ctas();
  const Grid grid =
      tile_tokens(launch, scatter.tiling, x.shape[0], runs.count * run_units, kThreads, padding_ctas);
  scatter.token_ctas = uint32_t(grid.ctas.x - padding_ctas);
  if (try_usual_dispatch(job, scatter, padding_ctas, launch)) return;

  if (unit_log2 < 4)
    explain_reason(launch, "rows and their strides are aligned to ", 1 << unit_log2, " bytes, not 16");
  const auto by_width = {kernel<scatter_tokens<uint8_t>>(), kernel<scatter_tokens<uint16_t>>(),
                         kernel<scatter_tokens<uint32_t>>(), kernel<scatter_tokens<uint2>>(),
                         kernel<scatter_tokens<uint4>>()};
  launch_kernel(launch, by_width.begin()[unit_log2], grid, scatter);
}

}  // namespace kv::cuda
