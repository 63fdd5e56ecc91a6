#include <cstdlib>  // TUNING

#include "device/vector.cuh"
#include "device/warp.cuh"
#include "moe/cuda/launch.h"
#include "moe/cuda/tiling.cuh"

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
  uint32_t topk, num_rows, passes, span_units;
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

// The loads that a thread has in flight together: kRoutes routes of each of its units.
template <class Unit, int kRoutes>
struct Batch {
  static constexpr int kUnits = kRouteBatch / kRoutes;
  typename Unit::Bits bits[kUnits][kRoutes] = {};

  // Each thread has fetched one of the routes.
  __device__ __forceinline__ void load(const Matrix& rows, const char* const (&columns)[kUnits],
                                       WeightedRow own) {
#pragma unroll
    for (int i = 0; i < kRoutes; ++i) {
      const int32_t row = __shfl_sync(kAllLanes, own.row, i, kRouteBatch);
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) {
        const char* at = at_row(columns[unit], row, rows.row_stride);
        if (row >= 0) bits[unit][i] = Unit::load(at, rows.aligned);
      }
    }
  }

  // Adds at least the first `count` routes of one unit, in their order.
  __device__ __forceinline__ void add(int unit, WeightedRow own, uint32_t count,
                                      float (&sums)[Unit::kColumns]) const {
#pragma unroll
    for (int i = 0; i < kRoutes; ++i) {
      if (kUnits == 1 && i > 0 && i % 2 == 0 && i >= count) break;
      const float weight = __shfl_sync(kAllLanes, own.weight, i, kRouteBatch);
      float values[Unit::kColumns];
      Unit::decode(bits[unit][i], values);
#pragma unroll
      for (int c = 0; c < Unit::kColumns; ++c) sums[c] = __fadd_rn(sums[c], __fmul_rn(weight, values[c]));
    }
  }
};

// A row is cut into equal spans, and a thread sums one unit of each over the token's rows. With fewer routes
// than a whole batch, which must then be all of them, a pass takes several spans at once.
template <class Unit, int kRoutes>
__global__ void __launch_bounds__(Unit::kColumns > 8 ? kResidentThreads / 2 : kResidentThreads, 1)
    sum_rows(const __grid_constant__ Gather job) {
  constexpr int kUnits = Batch<Unit, kRoutes>::kUnits;
  uint32_t token, unit;
  job.tiling.locate(token, unit);
  grid_dependency_wait();
  launch_dependents();

  const WeightedRow first_route = fetch_route(job, token, threadIdx.x % kRouteBatch);
#pragma unroll 1
  for (uint32_t pass = 0; pass < job.passes; ++pass, unit += kUnits * job.span_units) {
    // Threads past the row's end repeat its last unit, which spares each load a test.
    uint32_t first_columns[kUnits];
    const char* columns[kUnits];
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      first_columns[i] = min(unit + i * job.span_units, job.tiling.units - 1) * Unit::kColumns;
      columns[i] = settled(job.rows.data + first_columns[i] * job.rows.column_stride);
    }
    auto store = [&](int i, const float (&sums)[Unit::kColumns]) {
      if (token >= job.tiling.tokens || unit + i * job.span_units >= job.tiling.units) return;
      char* at = job.y.data + token * job.y.row_stride + first_columns[i] * job.y.column_stride;
      Unit::store(at, job.y.dtype, sums);
    };

    if constexpr (kUnits == 1) {
      float sums[Unit::kColumns] = {};
      WeightedRow route = first_route;
#pragma unroll 1
      for (uint32_t first = 0;;) {
        Batch<Unit, kRoutes> batch;
        batch.load(job.rows, columns, route);
        batch.add(0, route, job.topk - first, sums);
        first += kRoutes;
        if (first >= job.topk) break;
        route = fetch_route(job, token, first + threadIdx.x % kRouteBatch);
      }
      store(0, sums);
    } else {
      Batch<Unit, kRoutes> batch;
      batch.load(job.rows, columns, first_route);
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        float sums[Unit::kColumns] = {};
        batch.add(i, first_route, kRoutes, sums);
        store(i, sums);
      }
    }
  }
}

template <template <DType> class Unit, int kRoutes>
auto wide_kernel_for(DType type) {
  switch (type) {
    case kFloat16: return kernel<sum_rows<Unit<kFloat16>, kRoutes>>();
    case kBFloat16: return kernel<sum_rows<Unit<kBFloat16>, kRoutes>>();
    default: return kernel<sum_rows<Unit<kFloat32>, kRoutes>>();
  }
}

template <template <DType> class Unit>
auto kernel_for(DType type) {
  switch (type) {
    case kE4M3: return kernel<sum_rows<Unit<kE4M3>, kRouteBatch>>();
    case kE5M2: return kernel<sum_rows<Unit<kE5M2>, kRouteBatch>>();
    case kInt8: return kernel<sum_rows<Unit<kInt8>, kRouteBatch>>();
    default: return wide_kernel_for<Unit, kRouteBatch>(type);
  }
}

// Whether each row is contiguous and can be cut into aligned pieces of `columns` elements.
bool has_vectors(const View& view, int columns) {
  const int piece_bytes = std::min(columns * view.itemsize, 16);
  return view.strides[1] == view.itemsize && view.shape[1] % columns == 0 &&
         (uint64_t(view.data) | view.strides[0]) % piece_bytes == 0;
}

// A second wave of CTAs would wait for its routes all over again. So where two passes make a batch fit in one
// wave, each thread makes two. CTAs divide a span evenly.
Grid tile_spans(const Launch& launch, Gather& gather, int64_t tokens, int64_t units, int spans_per_pass) {
  const int64_t pass_threads = ceil_div<int64_t>(units, spans_per_pass);
  const int64_t waves =
      ceil_div<int64_t>(tokens * pass_threads, device_info(launch.device).num_sms * kResidentThreads);
  gather.passes = waves == 2 && pass_threads > 2 * kThreads ? 2 : 1;
  if (const char* passes = getenv("KV_COMBINE_PASSES")) gather.passes = atoi(passes);  // TUNING
  const int64_t span_units = ceil_div<int64_t>(pass_threads, gather.passes);
  int64_t most_threads = gather.passes == 2 ? kMaxThreads : kThreads;
  if (const char* most = getenv("KV_COMBINE_THREADS")) most_threads = atoi(most);  // TUNING
  const int64_t ctas_per_span = std::max<int64_t>(ceil_div(span_units, most_threads), 1);
  const int threads =
      span_units > kThreads / 2 ? int(32 * ceil_div(span_units, 32 * ctas_per_span)) : kThreads;
  const Grid grid = tile_tokens(launch, gather.tiling, tokens, span_units, threads);
  gather.span_units = gather.tiling.ctas_per_row.value * grid.threads.x;
  gather.tiling.units = uint32_t(units);
  return grid;
}

}  // namespace

void moe_combine(const CombineJob& job, Launch& launch) {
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
  int routes = kRouteBatch;
  auto* chosen = vectors ? kernel_for<VectorUnit>(rows.dtype) : kernel_for<ScalarUnit>(rows.dtype);
  const uint32_t least = getenv("KV_COMBINE_ROUTES") ? atoi(getenv("KV_COMBINE_ROUTES")) : 0;  // TUNING
  if (vectors && !is_8bit(rows.dtype) && std::max(gather.topk, least) <= 4) {
    routes = std::max(gather.topk, least) <= 2 ? 2 : 4;
    chosen =
        routes == 2 ? wide_kernel_for<VectorUnit, 2>(rows.dtype) : wide_kernel_for<VectorUnit, 4>(rows.dtype);
  }
  const Grid grid = tile_spans(launch, gather, y.shape[0], units, kRouteBatch / routes);
  launch_kernel(launch, chosen, grid, gather);
}

}  // namespace kv::cuda
