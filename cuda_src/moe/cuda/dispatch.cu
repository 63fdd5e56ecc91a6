#include "device/warp.cuh"
#include "moe/cuda/launch.h"
#include "moe/cuda/tiling.cuh"

namespace kv::cuda {
namespace {

constexpr int kThreads = 256;

// Rows that a CTA scans for padding: few where there is room for much of it, a warp's worth otherwise.
constexpr int kPaddedScanRows = 4;
constexpr int kDenseScanRows = 32;

struct Scatter {
  const char* x;
  char* rows;
  int64_t token_stride, row_stride, x_run_stride, row_run_stride;
  FastDivmod run_units;
  TokenTiling tiling;
  IndexArray<2> output_permutation;
  IndexArray<1> input_permutation, rows_in_use;
  uint32_t topk, num_rows, token_ctas, scan_rows;
  FaultSink faults;

  template <class Unit>
  __device__ __forceinline__ int64_t offset_of(uint32_t unit, int64_t run_stride) const {
    const uint32_t within_run = run_units.take_digit(unit);
    return unit * run_stride + within_run * sizeof(Unit);
  }
};

// Each warp finds the padding among the CTA's rows, and all the threads stride over each such row.
template <class Unit>
__device__ __forceinline__ void zero_padding(const Scatter& job) {
  const uint32_t thread = threadIdx.y * blockDim.x + threadIdx.x, lane = thread % 32;
  const uint32_t first_row = (blockIdx.x - job.token_ctas) * job.scan_rows;
  const bool scans = lane < job.scan_rows && first_row + lane < job.num_rows;
  FetchedIndex fetched;
  if (scans) job.input_permutation.fetch(fetched, first_row + lane);
  const int64_t used = job.faults.clamped(kBadOffset, job.rows_in_use.load(0), 0, job.num_rows);
  const int64_t token = job.input_permutation.value_of(fetched);
  const bool is_padding =
      scans && first_row + lane < used && job.faults.checked(kBadToken, token, job.tiling.tokens) < 0;
  for (unsigned left = __ballot_sync(kAllLanes, is_padding); left; left &= left - 1) {
    char* row = job.rows + (first_row + __ffs(left) - 1) * job.row_stride;
    for (uint32_t unit = thread; unit < job.tiling.units; unit += blockDim.x * blockDim.y) {
      *reinterpret_cast<Unit*>(row + job.offset_of<Unit>(unit, job.row_run_stride)) = Unit{};
    }
  }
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
  if (blockIdx.x >= job.token_ctas) return zero_padding<Unit>(job);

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
  scatter.input_permutation = IndexArray<1>(job.input_permutation);
  scatter.rows_in_use = IndexArray<1>(job.expert_offsets);
  scatter.rows_in_use.data = scatter.rows_in_use.at(job.expert_offsets.shape[0] - 1);
  scatter.topk = uint32_t(job.output_permutation.shape[1]);
  scatter.num_rows = uint32_t(num_rows);
  scatter.scan_rows = num_rows > job.output_permutation.size() ? kPaddedScanRows : kDenseScanRows;
  scatter.faults = fault_sink(launch);
  const int64_t padding_ctas = ceil_div<int64_t>(num_rows, scatter.scan_rows);
  const Grid grid =
      tile_tokens(launch, scatter.tiling, x.shape[0], runs.count * run_units, kThreads, padding_ctas);
  scatter.token_ctas = uint32_t(grid.ctas.x - padding_ctas);

  if (unit_log2 < 4)
    explain_reason(launch, "rows and their strides are aligned to ", 1 << unit_log2, " bytes, not 16");
  const auto by_width = {kernel<scatter_tokens<uint8_t>>(), kernel<scatter_tokens<uint16_t>>(),
                         kernel<scatter_tokens<uint32_t>>(), kernel<scatter_tokens<uint2>>(),
                         kernel<scatter_tokens<uint4>>()};
  launch_kernel(launch, by_width.begin()[unit_log2], grid, scatter);
}

}  // namespace kv::cuda
