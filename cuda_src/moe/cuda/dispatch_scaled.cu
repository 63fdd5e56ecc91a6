// Dispatch that quantises: a token's numbers are read and divided once, and stored to each of its rows.
#include "device/quantise.cuh"
#include "moe/cuda/launch.h"
#include "moe/cuda/padding.cuh"
#include "moe/cuda/usual.cuh"

namespace kv::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxThreads = 1024;
constexpr int64_t kMaxGroupCtas = 1 << 16;

// A batch of up to this many vectors waits for one thread's chain of instructions, so each has a thread.
constexpr int64_t kFewVectors = 48 * 1024;

// Strides count bytes, along [row, column].
struct Quantise {
  const char* x;
  char *rows, *scales;
  int64_t x_strides[2], row_strides[2], scale_strides[2];
  IndexArray<2> output_permutation;
  PaddingScan padding;
  uint32_t topk, width, group_size, groups, padding_ctas;
  DType from, to;
  ScaleRule rule;
  FaultSink faults;
};

// All the CTA's threads stride over each row, and over its scales.
template <class Unit>
__device__ __forceinline__ void zero_padding(const Quantise& job, uint32_t padding_cta) {
  job.padding.for_each_row(padding_cta, threadIdx.x % 32, job.faults, [&](uint32_t row) {
    char *numbers = job.rows + row * job.row_strides[0], *scales = job.scales + row * job.scale_strides[0];
#pragma unroll 1
    for (uint32_t first = threadIdx.x * sizeof(Unit); first < job.width; first += blockDim.x * sizeof(Unit))
      *reinterpret_cast<Unit*>(numbers + first * job.row_strides[1]) = Unit{};
#pragma unroll 1
    for (uint32_t group = threadIdx.x; group < job.groups; group += blockDim.x)
      store_number(scales + group * job.scale_strides[1], kFloat32, 0);
  });
}

// For any arrays. The warps stride over the groups of all tokens, and their lanes over a group's numbers,
// twice. The first CTAs zero the padding.
__global__ void __launch_bounds__(kThreads) quantise_any_tokens(const __grid_constant__ Quantise job) {
  constexpr int kWarps = kThreads / 32;
  grid_dependency_wait();
  launch_dependents();
  if (blockIdx.x < job.padding_ctas) return zero_padding<uint8_t>(job, blockIdx.x);

  const uint32_t lane = threadIdx.x % 32, warps = (gridDim.x - job.padding_ctas) * kWarps;
  const int64_t items = int64_t(job.padding.tokens) * job.groups;
  for (int64_t item = (blockIdx.x - job.padding_ctas) * kWarps + threadIdx.x / 32; item < items;
       item += warps) {
    const uint32_t token = uint32_t(item / job.groups), group = uint32_t(item % job.groups);
    const uint32_t begin = group * job.group_size, end = begin + job.group_size;
    auto number_at = [&](uint32_t column) {
      return load_number(job.x + token * job.x_strides[0] + column * job.x_strides[1], job.from);
    };
    auto for_each_row = [&](auto visit) {
      for (uint32_t choice = 0; choice < job.topk; ++choice) {
        const int64_t row =
            job.faults.checked(kBadRow, job.output_permutation.load(token, choice), job.padding.num_rows);
        if (row >= 0) visit(row);
      }
    };

    // Work out the group's scale.
    float largest = 0;
    for (uint32_t column = begin + lane; column < end; column += 32) {
      const float values[] = {number_at(column)};
      largest = fmaxf(largest, largest_finite(values));
    }
    const float scale = job.rule.scale_for(max_over_lanes(largest, 32), job.to);

    // Store the numbers and the scale in each row.
    for (uint32_t column = begin + lane; column < end; column += 32) {
      const float quotient = __fdiv_rn(number_at(column), scale);
      const char code = with_number(job.to, [=](auto number) { return char(number.encode(quotient)); });
      for_each_row([&](int64_t row) {
        job.rows[row * job.row_strides[0] + column * job.row_strides[1]] = code;
        if (column == begin)
          store_number(job.scales + row * job.scale_strides[0] + group * job.scale_strides[1], kFloat32,
                       scale);
      });
    }
  }
}

struct UsualQuantise {
  const char* x;
  const int32_t* output_permutation;
  char *rows, *scales;
  uint32_t token_stride, row_stride, scale_row_stride, scale_stride;
  uint32_t width, topk, num_rows, padding_grid_rows;
  uint32_t cta_columns, group_lanes_log2;
  DType from, to;
  ScaleRule rule;
};

// For usual arrays of 16 bits. A thread has kVectors neighbouring vectors. A group lies in some lanes of one
// warp, or with kWide has a CTA to itself. `rare` is read only for the padding and for faults.
template <int kVectors, bool kWide>
__global__ void __launch_bounds__(kWide ? kMaxThreads : kThreads, 1)
    quantise_usual_tokens(const __grid_constant__ UsualQuantise job, const __grid_constant__ Quantise rare) {
  const uint32_t token = blockIdx.y - job.padding_grid_rows, lane = threadIdx.x % 32;
  const uint32_t in_cta = 8 * kVectors * threadIdx.x, column = blockIdx.x * job.cta_columns + in_cta;
  const bool has_numbers = kWide ? in_cta < job.cta_columns : column < job.width;
  const uint4* source =
      reinterpret_cast<const uint4*>(job.x + uint64_t(token) * job.token_stride + 2 * column);
  const uint32_t group = kWide ? blockIdx.x : column / (8 * kVectors) >> job.group_lanes_log2;
  char* row_column = settled(job.rows + column);
  char* scale_column = settled(job.scales + uint64_t(group) * job.scale_stride);
  const uint32_t row_limit = has_numbers ? job.num_rows : 0;
  grid_dependency_wait();
  launch_dependents();
  if (__builtin_expect(blockIdx.y < job.padding_grid_rows, 0))
    return zero_padding<uint4>(rare, blockIdx.y * gridDim.x + blockIdx.x);

  // Ask for the rows and the numbers together.
  const int32_t fetched = job.output_permutation[token * job.topk + min(lane, job.topk - 1)];
  Vector<2> vectors[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const uint4 bits = has_numbers ? __ldcs(source + v) : uint4{};
    vectors[v] = {{bits.x, bits.y, bits.z, bits.w}};
  }

  // Find the group's largest magnitude.
  Largest<2> own(vectors[0], job.from, 1);
#pragma unroll
  for (int v = 1; v < kVectors; ++v) own.join({vectors[v], job.from, 1});
  const uint32_t lanes = kWide ? 32 : 1 << job.group_lanes_log2;
  float largest = max_over_lanes(own.value(job.from), lanes);
  if constexpr (kWide) {
    __shared__ float of_warps[32];
    if (lane == 0) of_warps[threadIdx.x / 32] = largest;
    __syncthreads();
    largest = max_over_lanes(lane < blockDim.x / 32 ? of_warps[lane] : 0, 32);
  }

  // Quantise.
  const float scale = job.rule.scale_for(largest, job.to);
  ShortDivider divider;
  divider.set_own_scale(scale, largest);
  Vector<1> codes[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    float values[8];
    vectors[v].decode(job.from, values);
    divider.divide(values);
    codes[v].encode(job.to, values);
  }

  // Store the numbers in each row.
#pragma unroll 4
  for (uint32_t choice = 0; choice < job.topk; ++choice) {
    const uint32_t row = __shfl_sync(kAllLanes, fetched, choice);
    char* target = settled(row_column + uint64_t(row) * job.row_stride);
    if (row >= row_limit) continue;
    if constexpr (kVectors == 1)
      codes[0].store(target);
    else
      *global<uint4>(target) = {codes[0].words[0], codes[0].words[1], codes[1].words[0], codes[1].words[1]};
  }

  // Each of a group's lanes stores its scale in another row.
  const bool stores_scales = kWide ? threadIdx.x < 32 : has_numbers;
#pragma unroll 1
  for (uint32_t first = 0; first < job.topk; first += lanes) {
    const uint32_t choice = first + (lane & (lanes - 1)), row = __shfl_sync(kAllLanes, fetched, choice);
    if (stores_scales && choice < job.topk && row < job.num_rows)
      *global<float>(scale_column + uint64_t(row) * job.scale_row_stride) = scale;
  }
  if (fetched != -1 && uint32_t(fetched) >= job.num_rows) rare.faults.report(kBadRow, fetched);
}

// The condition that rules out the usual kernel, or null.
const char* usual_kernel_needs(const ScaledDispatchJob& job) {
  const int64_t topk = job.output_permutation.shape[1], *scale_strides = job.scales.strides;
  if (!is_16bit_float(job.x.dtype) || job.x.shape[0] == 0) return "tokens of a 16-bit type";
  if (!has_usual_rows(job.x) || !has_usual_rows(job.rows)) return "contiguous rows, aligned to 16 bytes";
  const uint64_t stride_bits = scale_strides[0] | scale_strides[1];
  if ((uint64_t(job.scales.data) | stride_bits) % sizeof(float) || stride_bits > kMaxIndex)
    return "aligned scales, with strides from 0 to 2 GiB";
  if (!is_dense(job.output_permutation, kInt32) || topk < 1 || topk > 32)
    return "contiguous int32 routes, top 1 to 32";
  if (job.scale_group % 16 || job.scale_group > 16 * kMaxThreads)
    return "groups of a multiple of 16, up to 16384";
  return nullptr;
}

bool try_usual_kernel(const ScaledDispatchJob& job, const Quantise& rare, Launch& launch) {
  if (const char* lacking = usual_kernel_needs(job)) {
    explain_reason(launch, "the fastest scaled dispatch needs ", lacking);
    return false;
  }
  const int64_t tokens = job.x.shape[0];
  const uint32_t size = rare.group_size;
  const bool wide = size & (size - 1) || size > 16 * 32;
  const bool few = !wide && size <= 8 * 32 && job.x.size() / 8 <= kFewVectors;
  const uint32_t thread_columns = few ? 8 : 16;
  Grid grid = even_grid(tokens, rare.width / thread_columns, kThreads);
  if (wide) {
    grid.ctas.x = rare.groups;
    grid.threads.x = 32 * ceil_div(size, 32 * thread_columns);
  }
  const uint32_t padding_grid_rows = ceil_div(rare.padding_ctas, grid.ctas.x);
  if (tokens + padding_grid_rows > kMaxGridRows) {
    explain_reason(launch, "the fastest scaled dispatch takes ", kMaxGridRows,
                   " tokens, less some for the padding");
    return false;
  }
  grid.ctas.y += padding_grid_rows;
  const UsualQuantise usual{rare.x,
                            reinterpret_cast<const int32_t*>(job.output_permutation.data),
                            rare.rows,
                            rare.scales,
                            uint32_t(rare.x_strides[0]),
                            uint32_t(rare.row_strides[0]),
                            uint32_t(rare.scale_strides[0]),
                            uint32_t(rare.scale_strides[1]),
                            rare.width,
                            rare.topk,
                            rare.padding.num_rows,
                            padding_grid_rows,
                            wide ? size : grid.threads.x * thread_columns,
                            uint32_t(__builtin_ctz(size / thread_columns)),
                            rare.from,
                            rare.to,
                            rare.rule};
  const auto chosen = wide  ? kernel<quantise_usual_tokens<2, true>>()
                      : few ? kernel<quantise_usual_tokens<1, false>>()
                            : kernel<quantise_usual_tokens<2, false>>();
  launch_kernel(launch, chosen, grid, usual, rare);
  return true;
}

}  // namespace

void moe_dispatch_scaled(const ScaledDispatchJob& job, Launch& launch) {
  const View &x = job.x, &rows = job.rows, &scales = job.scales;
  const PaddingScan padding = PaddingScan::of(job);
  const Quantise quantise{x.data,
                          rows.data,
                          scales.data,
                          {x.strides[0], x.strides[1]},
                          {rows.strides[0], rows.strides[1]},
                          {scales.strides[0], scales.strides[1]},
                          IndexArray<2>(job.output_permutation),
                          padding,
                          uint32_t(job.output_permutation.shape[1]),
                          uint32_t(x.shape[1]),
                          uint32_t(job.scale_group),
                          uint32_t(scales.shape[1]),
                          uint32_t(padding.num_ctas()),
                          x.dtype,
                          rows.dtype,
                          job.rule,
                          fault_sink(launch)};
  if (try_usual_kernel(job, quantise, launch)) return;
  const int64_t ctas =
      std::min(ceil_div<int64_t>(x.shape[0] * scales.shape[1], kThreads / 32), kMaxGroupCtas);
  launch_kernel(launch, kernel<quantise_any_tokens>(),
                {unsigned(ctas + padding.num_ctas()), kThreads, 0, true}, quantise);
}

}  // namespace kv::cuda
