// Attention in float32 for any layout, strides and mix of types.
//
// A CTA takes a few packed rows of one KV head, and up to kGeneralDims dims of their result. Its warps take
// runs of 32 keys in turn: for the scores a lane has one key, and for the sums every 32nd dim.
#include "attention/cuda/epilogue.cuh"

namespace kv::cuda {
namespace {

constexpr int kLaneDims = kGeneralDims / 32;
// Sums are made in short runs, and a score's runs are joined in float64. One long float32 sum would be less
// exact than a plain matrix product, and float64 throughout is slow on most GPUs.
constexpr int kRunTerms = 8;

union GeneralShared {
  struct {
    float4 queries[kMaxHeadSize];  // [dim], for the four rows
    Step key_dims[kMaxHeadSize], value_dims[kGeneralDims];
    float slopes[kGeneralRows];
  } inputs;
  PartialRows<kGeneralRows, kGeneralDims> acc[kGeneralWarps];
};
static_assert(kGeneralRows == 4);

template <class Number>
__device__ __forceinline__ float load_element(const char* at, Number number) {
  typename Number::Bits bits;
  if (reinterpret_cast<uintptr_t>(at) % sizeof bits == 0)
    bits = *reinterpret_cast<const decltype(bits)*>(at);
  else
    memcpy(&bits, at, sizeof bits);
  return number.decode(bits);
}

__device__ __forceinline__ Step token_offset(const PartView& part, int block, int token, int head) {
  return part.axes[kBlock].offset(block) + part.axes[kToken].offset(token) + part.axes[kHead].offset(head);
}

__device__ __forceinline__ void multiply_key(const CacheLayer& layer, const GeneralShared& shared, Step key,
                                             int head_dim, double (&products)[kGeneralRows]) {
  with_number(layer.format.dtype, [&](auto number) {
#pragma unroll 1
    for (int first = 0; first < head_dim; first += kRunTerms) {
      float4 run = {};
#pragma unroll 2
      for (int dim = first; dim < min(first + kRunTerms, head_dim); ++dim) {
        float x = load_element(layer.parts[0].address(key + shared.inputs.key_dims[dim]), number);
        add_scaled(run, shared.inputs.queries[dim], x);
      }
      products[0] += run.x;
      products[1] += run.y;
      products[2] += run.z;
      products[3] += run.w;
    }
  });
}

__device__ __forceinline__ void multiply_key(const GroupedLayer& layer, const GeneralShared& shared,
                                             HeadIndex index, int head_dim,
                                             double (&products)[kGeneralRows]) {
  layer.for_each_span(false, head_dim, [&](const NumberView& keys, int begin, int end) {
    const NumberView::Row row = keys.row(index);
#pragma unroll 1
    for (int first = begin; first < end; first += kRunTerms) {
      float4 run = {};
#pragma unroll 1
      for (int dim = first; dim < min(first + kRunTerms, end); ++dim)
        add_scaled(run, shared.inputs.queries[dim], keys.load(row, dim - begin));
      products[0] += run.x;
      products[1] += run.y;
      products[2] += run.z;
      products[3] += run.w;
    }
  });
}

template <class T, class Join>
__device__ __forceinline__ T across_warp(T x, Join join) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) x = join(x, __shfl_xor_sync(kAllLanes, x, distance));
  return x;
}

// A GroupedLayer's numbers come with their scales applied. A CacheLayer has a scale for each key and value.
template <class Layer>
__device__ __forceinline__ void attend(const PassParams& params, const Layer& layer) {
  constexpr bool kGrouped = std::is_same_v<Layer, GroupedLayer>;
  const AttentionProblem& problem = params.problem;
  launch_dependents();
  TileWork work = find_tile<true>(params, kGeneralRows, 32, 0);
  const RowTile& rows = work.tile;
  if (rows.num_rows == 0) return;

  // Widen the queries, and list where each dim of a key and of a value lies.
  auto& shared = *dynamic_shared<GeneralShared>();
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int first_dim = blockIdx.y * kGeneralDims, num_dims = min(kGeneralDims, problem.value_dim - first_dim);
  for (int item = threadIdx.x; item < problem.head_dim * kGeneralRows; item += blockDim.x) {
    int row = item % kGeneralRows, dim = item / kGeneralRows;
    const char* at = problem.q.at(problem.index_of(rows, row)) + dim * problem.q.dim_bytes;
    reinterpret_cast<float*>(shared.inputs.queries)[item] =
        row < rows.num_rows ? load_number(at, problem.q_dtype) : 0;
    if constexpr (!kGrouped) {
      if (row == 0) shared.inputs.key_dims[dim] = layer.parts[0].axes[kDim].offset(dim);
    }
  }
  for (int dim = threadIdx.x; dim < num_dims; dim += blockDim.x) {
    if constexpr (!kGrouped)
      shared.inputs.value_dims[dim] = layer.parts[1].axes[kDim].offset(first_dim + dim);
  }
  if (problem.has_slopes && threadIdx.x < kGeneralRows)
    shared.inputs.slopes[threadIdx.x] = problem.slope_of(rows, min(int(threadIdx.x), rows.num_rows - 1));
  __syncthreads();

  SoftmaxState<Exp2, double> states[kGeneralRows];
  float4 acc[kLaneDims] = {};
  for (int first = work.keys.begin + warp * 32; first < work.keys.end; first += kGeneralWarps * 32) {
    // Ask which rows see the lane's key. Lane i finds the keys of row i % 4.
    const int own_query = problem.query_of(rows, min(lane % kGeneralRows, rows.num_rows - 1));
    const uint32_t own_seen = problem.seen_by(rows, own_query, first);
    uint32_t seeing_rows = 0;
#pragma unroll
    for (int row = 0; row < kGeneralRows; ++row)
      seeing_rows |= (__shfl_sync(kAllLanes, own_seen, row) >> lane & 1) << row;

    // Multiply that key with the queries.
    const int key = first + lane;
    AttentionProblem::KeyPlace place = {-1, 0};
    if (key < work.keys.end && seeing_rows) place = problem.place_of_key(rows, key, params.faults);
    const int block = place.block;
    const uint32_t token = place.token;
    double products[kGeneralRows] = {};
    float key_scale = 0, value_scale = 0;
    Step value = {};
    if constexpr (kGrouped) {
      const HeadIndex index{0, uint32_t(block), token, uint32_t(rows.kv_head)};
      if (block >= 0) multiply_key(layer, shared, index, problem.head_dim, products);
      key_scale = value_scale = 1;
    } else if (block >= 0) {
      Step at = token_offset(layer.parts[0], block, token, rows.kv_head);
      multiply_key(layer, shared, at, problem.head_dim, products);
      key_scale = layer.scale_of(0, block, token, rows.kv_head);
      value_scale = layer.scale_of(1, block, token, rows.kv_head);
      value = token_offset(layer.parts[1], block, token, rows.kv_head);
    }

    // Turn the products into weights.
    float weights[kGeneralRows], rescale[kGeneralRows];
#pragma unroll
    for (int row = 0; row < kGeneralRows; ++row) {
      double score = products[row] * key_scale * problem.score_factor;
      if (problem.cap_factor != 0) score = problem.cap_factor * tanhf(float(score));
      if (problem.has_slopes) {
        const int distance = abs(problem.position_of(rows, problem.query_of(rows, row)) - key);
        score -= double(shared.inputs.slopes[row]) * distance;
      }
      if (block < 0 || !(seeing_rows >> row & 1)) score = -INFINITY;
      double new_max =
          across_warp(fmax(score, states[row].row_max), [](double a, double b) { return fmax(a, b); });
      rescale[row] = states[row].raise_max(new_max);
      float weight = states[row].weight(score);
      states[row].row_sum += across_warp(weight, [](float a, float b) { return a + b; });
      weights[row] = weight * value_scale;
    }

    // Add the values of the keys that are present, one after another.
#pragma unroll
    for (float4& sum : acc)
      sum = {sum.x * rescale[0], sum.y * rescale[1], sum.z * rescale[2], sum.w * rescale[3]};
    for (uint32_t left = __ballot_sync(kAllLanes, block >= 0); left;) {
      float4 run[kLaneDims] = {};
#pragma unroll 1
      for (int term = 0; term < kRunTerms && left; ++term, left &= left - 1) {
        auto of_key = [&](auto x) { return __shfl_sync(kAllLanes, x, __ffs(left) - 1); };
        Step at = {of_key(value.bytes), of_key(value.entries)};
        float4 weight = {of_key(weights[0]), of_key(weights[1]), of_key(weights[2]), of_key(weights[3])};
        if constexpr (kGrouped) {
          const HeadIndex index{0, uint32_t(of_key(block)), of_key(token), uint32_t(rows.kv_head)};
          layer.for_each_span(true, first_dim + num_dims, [&](const NumberView& values, int begin, int end) {
            const NumberView::Row row = values.row(index);
#pragma unroll
            for (int i = 0; i < kLaneDims; ++i) {
              const int dim = first_dim + lane + 32 * i;
              if (dim >= begin && dim < end) add_scaled(run[i], weight, values.load(row, dim - begin));
            }
          });
        } else {
          with_number(layer.format.dtype, [&](auto number) {
#pragma unroll
            for (int i = 0; i < kLaneDims; ++i) {
              if (lane + 32 * i >= num_dims) break;
              const char* from = layer.parts[1].address(at + shared.inputs.value_dims[lane + 32 * i]);
              add_scaled(run[i], weight, load_element(from, number));
            }
          });
        }
      }
#pragma unroll
      for (int i = 0; i < kLaneDims; ++i) add_scaled(acc[i], run[i], 1);
    }
  }

  // Join the warps' states in shared memory, and store the rows.
  __syncthreads();
  auto& own = shared.acc[warp];
#pragma unroll
  for (int row = 0; row < kGeneralRows; ++row) {
    // The sums make up for the rounding of row_max; but one key's value is left exact.
    const auto& state = states[row];
    float rounded = float(state.row_max), residue = float(state.row_max - rounded);
    float factor = state.row_sum == 1 || fabsf(residue) > 1 ? 1 : exp2f(residue);
    if (lane == 0) {
      own.rows[row].row_max = rounded;
      own.rows[row].row_sum = state.row_sum * factor;
    }
#pragma unroll
    for (int i = 0; i < kLaneDims; ++i) {
      float of_rows[] = {acc[i].x, acc[i].y, acc[i].z, acc[i].w};
      own.rows[row].acc[lane + 32 * i] = of_rows[row] * factor;
    }
  }
  __syncthreads();
  Splits splits = Splits::of_warps<decltype(own)>(shared.acc[0], kGeneralWarps);
  store_rows_by<kGeneralDims, 32, 2>(params, rows, splits, {work.partial, 0, first_dim}, threadIdx.x,
                                     blockDim.x);
}

__global__ void __launch_bounds__(kGeneralWarps * 32)
    attention_general(const __grid_constant__ PassParams params, const __grid_constant__ CacheLayer layer) {
  attend(params, layer);
}

__global__ void __launch_bounds__(kGeneralWarps * 32)
    attention_general_groups(const __grid_constant__ PassParams params,
                             const __grid_constant__ GroupedLayer layer) {
  attend(params, layer);
}

Grid general_grid(const PassParams& params) {
  const AttentionProblem& problem = params.problem;
  dim3 ctas(params.workers * problem.num_kv_heads, ceil_div(problem.value_dim, kGeneralDims));
  return {ctas, kGeneralWarps * 32, sizeof(GeneralShared)};
}

}  // namespace

void launch_general(const Launch& launch, const PassParams& params, const CacheLayer& layer) {
  launch_kernel(launch, kernel<attention_general>(), general_grid(params), params, layer);
}

void launch_general(const Launch& launch, const PassParams& params, const GroupedLayer& layer) {
  launch_kernel(launch, kernel<attention_general_groups>(), general_grid(params), params, layer);
}

}  // namespace kv::cuda
