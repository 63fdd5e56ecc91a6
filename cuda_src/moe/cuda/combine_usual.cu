#include <utility>

#include "device/vector.cuh"
#include "device/warp.cuh"
#include "moe/cuda/tiling.cuh"
#include "moe/cuda/usual.cuh"

namespace kv::cuda {
namespace {

constexpr int kMaxTopk = 10;
constexpr int kThreads = 128;
constexpr int kMaxThreads = 512;

// The threads that must fit on an SM. Ten loads in flight need more than 64 registers.
constexpr int resident_threads(int topk) { return topk < 10 ? 1024 : 768; }

// With few routes, a thread sums several vectors at once to keep enough loads in flight.
constexpr int vectors_at_once(int topk) { return topk == 1 ? 4 : topk <= 4 ? 2 : 1; }

struct UsualGather {
  const int32_t* output_permutation;
  const char* weights;  // null without any
  const char* rows;
  char* y;
  uint32_t row_stride, y_stride, num_rows;
  uint32_t row_bytes : 31, has_short_weights : 1;  // bfloat16, else float32
  FaultSink faults;
};

// A thread sums its vectors over the token's rows, in their order. A missing route adds 0 * 0.
template <DType kType, int kTopk>
__global__ void __launch_bounds__(resident_threads(kTopk), 1)
    sum_usual_rows(const __grid_constant__ UsualGather job) {
  constexpr int kVectors = vectors_at_once(kTopk), kNumbers = kVectorNumbers<kType>;
  const uint32_t token = blockIdx.y, lane = threadIdx.x % 32, step = 16 * gridDim.x * blockDim.x;
  const uint32_t route = token * kTopk + min(lane, kTopk - 1);
  char* result = job.y + uint64_t(token) * job.y_stride;
  grid_dependency_wait();
  launch_dependents();

  const int32_t fetched = job.output_permutation[route];
  float own_weight = 1;
  if (job.has_short_weights) {
    own_weight = Number<kBFloat16>::decode(reinterpret_cast<const uint16_t*>(job.weights)[route]);
  } else if (job.weights) {
    own_weight = reinterpret_cast<const float*>(job.weights)[route];
  }
  const int32_t own_row = uint32_t(fetched) < job.num_rows ? fetched : -1;
  if (own_row < 0) own_weight = 0;

  // Threads past the row's end repeat its last vector, which spares each load a test.
#pragma unroll 1
  for (uint32_t pass_start = 0; pass_start < job.row_bytes; pass_start += kVectors * step) {
    const uint32_t offset = pass_start + 16 * (blockIdx.x * blockDim.x + threadIdx.x);
    const char* columns[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v)
      columns[v] = settled(job.rows + min(offset + v * step, job.row_bytes - 16u));
    uint4 bits[kVectors][kTopk] = {};
#pragma unroll
    for (int i = 0; i < kTopk; ++i) {
      const int32_t row = __shfl_sync(kAllLanes, own_row, i);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const char* at = columns[v] + uint64_t(uint32_t(row)) * job.row_stride;
        if (row >= 0) bits[v][i] = *reinterpret_cast<const uint4*>(at);
      }
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      float sums[kNumbers] = {};
#pragma unroll
      for (int i = 0; i < kTopk; ++i) {
        const float weight = __shfl_sync(kAllLanes, own_weight, i);
        float values[kNumbers];
        decode_vector<kType>(bits[v][i], values);
#pragma unroll
        for (int c = 0; c < kNumbers; ++c) sums[c] = __fadd_rn(sums[c], __fmul_rn(weight, values[c]));
      }
      if (offset + v * step < job.row_bytes) store_vector<kType>(result + offset + v * step, sums);
    }
  }
  if (fetched != own_row) job.faults.report(kBadRow, fetched);
}

template <DType kType, int... kBelowTopk>
auto kernel_for(int topk, std::integer_sequence<int, kBelowTopk...>) {
  const auto by_topk = {kernel<sum_usual_rows<kType, kBelowTopk + 1>>()...};
  return by_topk.begin()[topk - 1];
}

bool is_usual(const CombineJob& job) {
  const View &rows = job.rows, &y = job.y, &routes = job.output_permutation;
  return (rows.dtype == kBFloat16 || rows.dtype == kFloat16) && y.dtype == rows.dtype &&
         has_usual_rows(rows) && has_usual_rows(y) && y.shape[1] * y.itemsize >= kMinRowBytes &&
         y.shape[0] <= kMaxGridRows && is_dense(routes, kInt32) && routes.shape[1] >= 1 &&
         routes.shape[1] <= kMaxTopk &&
         (!job.has_weights || is_dense(job.weights, kFloat32) || is_dense(job.weights, kBFloat16));
}

}  // namespace

bool try_usual_combine(const CombineJob& job, Launch& launch) {
  if (!is_usual(job)) {
    explain_reason(launch, "the fastest combine takes up to ", kMaxGridRows, " tokens with top 1 to ",
                   kMaxTopk, ", aligned 16-bit rows of ", kMinRowBytes,
                   " bytes or more, and contiguous int32 routes and float32 or bfloat16 weights");
    return false;
  }
  const View &rows = job.rows, &y = job.y;
  const int topk = int(job.output_permutation.shape[1]);
  const int64_t tokens = y.shape[0], row_bytes = y.shape[1] * y.itemsize;
  const UsualGather gather{reinterpret_cast<const int32_t*>(job.output_permutation.data),
                           job.has_weights ? job.weights.data : nullptr,
                           rows.data,
                           y.data,
                           uint32_t(rows.strides[0]),
                           uint32_t(y.strides[0]),
                           uint32_t(rows.shape[0]),
                           uint32_t(row_bytes),
                           job.has_weights && job.weights.dtype == kBFloat16,
                           fault_sink(launch)};

  // A second wave of CTAs would wait for its routes all over again, where a second pass need not.
  const int64_t row_threads = ceil_div<int64_t>(row_bytes / 16, vectors_at_once(topk));
  const int64_t waves =
      ceil_div<int64_t>(tokens * row_threads, device_info(launch.device).num_sms * resident_threads(topk));
  const int64_t passes = waves == 2 && row_threads > 2 * kThreads ? 2 : 1;
  const Grid grid = even_grid(tokens, ceil_div(row_threads, passes), passes == 2 ? kMaxThreads : kThreads);
  constexpr auto kTopks = std::make_integer_sequence<int, kMaxTopk>();
  launch_kernel(
      launch,
      rows.dtype == kFloat16 ? kernel_for<kFloat16>(topk, kTopks) : kernel_for<kBFloat16>(topk, kTopks), grid,
      gather);
  return true;
}

}  // namespace kv::cuda
