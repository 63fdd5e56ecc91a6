#include "device/vector.cuh"
#include "device/warp.cuh"
#include "moe/cuda/launch.h"
#include "moe/cuda/tiling.cuh"
#include "moe/cuda/usual.cuh"

namespace kv::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxThreads = 256;
constexpr int kResidentThreads = 1024;  // on one SM, at the 64 registers that rows of 16 or 32 bits need

struct Matrix {
  char* data;
  int64_t row_stride, column_stride;
  DType dtype;
  bool aligned;  // to its elements

  Matrix() = default;
  explicit Matrix(const View& view)
      : data(view.data),
        row_stride(view.strides[0]),
        column_stride(view.strides[1]),
        dtype(view.dtype),
        aligned((uint64_t(data) | row_stride | column_stride) % view.itemsize == 0) {}
};

struct Gather {
  Matrix rows, weights, y;  // the weights' data is null without any
  TokenTiling tiling;
  IndexArray<2> output_permutation;
  uint32_t topk, num_rows, passes, pass_units;
  FaultSink faults;
};

__device__ __noinline__ float load_rare_weight(const char* at, DType type) { return load_weight(at, type); }

__device__ __forceinline__ float weight_of(const Matrix& weights, uint32_t token, uint32_t choice) {
  if (!weights.data) return 1;
  const char* at = weights.data + token * weights.row_stride + choice * weights.column_stride;
  if (weights.aligned && weights.dtype == kFloat32) return *reinterpret_cast<const float*>(at);
  if (weights.aligned && weights.dtype == kBFloat16) {
    return Number<kBFloat16>::decode(*reinterpret_cast<const uint16_t*>(at));
  }
  return load_rare_weight(at, weights.dtype);
}

// A unit of 16 aligned bytes. Its result is float32, float16 or bfloat16.
template <DType kType>
struct VectorUnit {
  static constexpr int kColumns = kVectorNumbers<kType>;
  using Bits = uint4;

  static __device__ __forceinline__ Bits load(const char* at, bool) {
    return *reinterpret_cast<const uint4*>(at);
  }

  static __device__ __forceinline__ void decode(Bits bits, float (&values)[kColumns]) {
    decode_vector<kType>(bits, values);
  }

  static __device__ __forceinline__ void store(char* at, DType type, const float (&sums)[kColumns]) {
    if (type == kBFloat16) return store_vector<kBFloat16>(at, sums);
    if (type == kFloat16) return store_vector<kFloat16>(at, sums);
    store_vector<kFloat32>(at, sums);
  }
};

// A unit of one element, for any strides, alignment and result.
template <DType kType>
struct ScalarUnit {
  static constexpr int kColumns = 1;
  using Bits = typename Number<kType>::Bits;

  static __device__ __forceinline__ Bits load(const char* at, bool aligned) {
    if (aligned) return *reinterpret_cast<const Bits*>(at);
    Bits bits;
    memcpy(&bits, at, sizeof bits);
    return bits;
  }

  static __device__ __forceinline__ void decode(Bits bits, float (&values)[1]) {
    values[0] = Number<kType>::decode(bits);
  }

  static __device__ __forceinline__ void store(char* at, DType type, const float (&sums)[1]) {
    store_number(at, type, sums[0]);
  }
};

struct WeightedRow {
  int32_t row;
  float weight;
};

// A missing route adds 0 * 0, which changes no sum: starting from +0, none is ever -0.
__device__ __forceinline__ WeightedRow fetch_route(const Gather& job, uint32_t token, uint32_t choice) {
  if (token >= job.tiling.tokens || choice >= job.topk) return {-1, 0};
  FetchedIndex fetched;
  job.output_permutation.fetch(fetched, token, choice);
  const float weight = weight_of(job.weights, token, choice);
  const int32_t row = job.faults.checked(kBadRow, job.output_permutation.value_of(fetched), job.num_rows);
  return {row, row < 0 ? 0 : weight};
}

// Adds a batch of routes, of which each thread has fetched one, with all their loads in flight together.
template <class Unit>
__device__ __forceinline__ void add_routes(const Matrix& rows, const char* column, WeightedRow own,
                                           float (&sums)[Unit::kColumns]) {
  typename Unit::Bits batch[kRouteBatch] = {};
#pragma unroll
  for (int i = 0; i < kRouteBatch; ++i) {
    const int32_t row = __shfl_sync(kAllLanes, own.row, i, kRouteBatch);
    const char* at = at_row(column, row, rows.row_stride);
    if (row >= 0) batch[i] = Unit::load(at, rows.aligned);
  }
#pragma unroll
  for (int i = 0; i < kRouteBatch; ++i) {
    const float weight = __shfl_sync(kAllLanes, own.weight, i, kRouteBatch);
    float values[Unit::kColumns];
    Unit::decode(batch[i], values);
#pragma unroll
    for (int c = 0; c < Unit::kColumns; ++c) sums[c] = __fadd_rn(sums[c], __fmul_rn(weight, values[c]));
  }
}

// A thread sums one unit of one token over the token's rows. With two passes, it then does the same for a
// unit in the second half of the row.
template <class Unit>
__global__ void __launch_bounds__(Unit::kColumns > 8 ? kResidentThreads / 2 : kResidentThreads, 1)
    sum_rows(const __grid_constant__ Gather job) {
  uint32_t token, unit;
  job.tiling.locate(token, unit);
  grid_dependency_wait();
  launch_dependents();

  const WeightedRow first_route = fetch_route(job, token, threadIdx.x % kRouteBatch);
#pragma unroll 1
  for (uint32_t pass = 0; pass < job.passes; ++pass, unit += job.pass_units) {
    // Threads past the row's end repeat its last unit, which spares each load a test.
    const uint32_t first_column = min(unit, job.tiling.units - 1) * Unit::kColumns;
    const char* column = settled(job.rows.data + first_column * job.rows.column_stride);
    float sums[Unit::kColumns] = {};
    WeightedRow route = first_route;
#pragma unroll 1
    for (uint32_t next = kRouteBatch;; next += kRouteBatch) {
      add_routes<Unit>(job.rows, column, route, sums);
      if (next >= job.topk) break;
      route = fetch_route(job, token, next + threadIdx.x % kRouteBatch);
    }
    if (token < job.tiling.tokens && unit < job.tiling.units) {
      Unit::store(job.y.data + token * job.y.row_stride + first_column * job.y.column_stride, job.y.dtype,
                  sums);
    }
  }
}

template <template <DType> class Unit>
auto kernel_for(DType type) {
  switch (type) {
    case kFloat16: return kernel<sum_rows<Unit<kFloat16>>>();
    case kBFloat16: return kernel<sum_rows<Unit<kBFloat16>>>();
    case kE4M3: return kernel<sum_rows<Unit<kE4M3>>>();
    case kE5M2: return kernel<sum_rows<Unit<kE5M2>>>();
    case kInt8: return kernel<sum_rows<Unit<kInt8>>>();
    default: return kernel<sum_rows<Unit<kFloat32>>>();
  }
}

// Whether each row is contiguous and can be cut into aligned pieces of `columns` elements.
bool has_vectors(const View& view, int columns) {
  const int piece_bytes = std::min(columns * view.itemsize, 16);
  return view.strides[1] == view.itemsize && view.shape[1] % columns == 0 &&
         (uint64_t(view.data) | view.strides[0]) % piece_bytes == 0;
}

// A second wave of CTAs would wait for its routes all over again. So where two passes make a batch fit in one
// wave, each thread takes two units, in CTAs that divide the half row evenly.
Grid tile_passes(const Launch& launch, Gather& gather, int64_t tokens, int64_t units) {
  const int64_t waves =
      ceil_div<int64_t>(tokens * units, device_info(launch.device).num_sms * kResidentThreads);
  gather.passes = waves == 2 && units > 2 * kThreads ? 2 : 1;
  const int64_t pass_units = ceil_div<int64_t>(units, gather.passes);
  const int64_t even_warps = ceil_div(pass_units, 32 * ceil_div<int64_t>(pass_units, kMaxThreads));
  const int threads = gather.passes == 2 ? int(32 * even_warps) : kThreads;
  const Grid grid = tile_tokens(launch, gather.tiling, tokens, pass_units, threads);
  gather.pass_units = gather.tiling.ctas_per_row.value * grid.threads.x;
  gather.tiling.units = uint32_t(units);
  return grid;
}

}  // namespace

void moe_combine(const CombineJob& job, Launch& launch) {
  if (try_usual_combine(job, launch)) return;
  const View &rows = job.rows, &y = job.y;
  const int columns = 16 / rows.itemsize;
  const bool vectors = !is_8bit(y.dtype) && has_vectors(rows, columns) && has_vectors(y, columns);
  if (!vectors) {
    explain_reason(
        launch,
        "16-byte loads need contiguous, aligned rows of whole vectors, and a result of 16 or 32 bits");
  }
  Gather gather{Matrix(rows), job.has_weights ? Matrix(job.weights) : Matrix{}, Matrix(y)};
  gather.output_permutation = IndexArray<2>(job.output_permutation);
  gather.topk = uint32_t(job.output_permutation.shape[1]);
  gather.num_rows = uint32_t(rows.shape[0]);
  gather.faults = fault_sink(launch);
  const int64_t units = y.shape[1] / (vectors ? columns : 1);
  const Grid grid = tile_passes(launch, gather, y.shape[0], units);
  launch_kernel(launch, vectors ? kernel_for<VectorUnit>(rows.dtype) : kernel_for<ScalarUnit>(rows.dtype),
                grid, gather);
}

}  // namespace kv::cuda
