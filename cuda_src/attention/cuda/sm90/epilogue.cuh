// How a consumer warp ends its 16 rows of an item: as results, or as partial sums that the last split merges.
#pragma once

#include "attention/cuda/arrivals.cuh"
#include "attention/cuda/sm90/softmax.cuh"

namespace kv::cuda::sm90 {

template <DType kCache, int kDim>
class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const Params& params, const RowTile& rows, RowState (&states)[2],
                                      float (&acc)[kDim / 8][4])
      : params_(params), rows_(rows), states_(states), acc_(acc) {}

  __device__ __forceinline__ void run(const Item& item, int group, const uint64_t& tag) {
    if (warp_uniform(own_row(0)) >= rows_.num_rows) return;
#pragma unroll
    for (RowState& state : states_) state.row_sum = quad_sum(state.row_sum);
    const int num_splits = warp_uniform(item.num_splits);
    if (num_splits > 1) {
      const bool is_first_lane = threadIdx.x % 32 == 0;
      Arrival arrival;
      if (is_first_lane)
        arrival.open(params_.workspace, item.base_partial * kConsumerWarps + threadIdx.x / 32 - 4);
      store_partial(item, group);
      arrival.claim(tag);
      __syncwarp();
      if (!__any_sync(kAllLanes, is_first_lane && arrival.is_last(num_splits))) return;
      __syncwarp();
      join_partials(item, group, num_splits);
    }
    store_results();
  }

 private:
  // A partial keeps each lane's four sums of every 16 dims together.
  __device__ __forceinline__ float* partial_row(const Item& item, int split, int group, int half) const {
    const int partial = item.base_partial + (split ? split : params_.first_partial_offset);
    return params_.workspace.row(partial, group * kWarpgroupRows + min(own_row(half), rows_.num_rows - 1));
  }

  static __device__ __forceinline__ float4* own_sums(float* row, int step) {
    return reinterpret_cast<float4*>(row + kRowHeaderFloats + 16 * step) + threadIdx.x % 4;
  }

  __device__ __forceinline__ void store_partial(const Item& item, int group) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (own_row(half) >= rows_.num_rows) continue;
      float* row = partial_row(item, item.split, group, half);
      if (threadIdx.x % 4 == 0)
        *reinterpret_cast<float2*>(row) = {states_[half].row_max, states_[half].row_sum};
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) {
        const float *a = &acc_[2 * step][2 * half], *b = &acc_[2 * step + 1][2 * half];
        *own_sums(row, step) = {a[0], a[1], b[0], b[1]};
      }
    }
  }

  // In the order of their keys, this warp's own among them.
  __device__ __forceinline__ void join_partials(const Item& item, int group, int num_splits) {
    states_[0] = states_[1] = {};
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) acc_[i / 4][i % 4] = 0;
#pragma unroll 1
    for (int split = 0; split < num_splits; ++split) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float* row = partial_row(item, split, group, half);
        const float2 header = __ldcg(reinterpret_cast<const float2*>(row));
        float4 terms[kDim / 16];
#pragma unroll
        for (int step = 0; step < kDim / 16; ++step) terms[step] = __ldcg(own_sums(row, step));
        const float rescale = states_[half].raise_max(fmaxf(states_[half].row_max, header.x));
        const float weight = states_[half].add(RowState{header.x, header.y});
#pragma unroll
        for (int step = 0; step < kDim / 16; ++step) {
          float *a = &acc_[2 * step][2 * half], *b = &acc_[2 * step + 1][2 * half];
          a[0] = fmaf(terms[step].x, weight, a[0] * rescale);
          a[1] = fmaf(terms[step].y, weight, a[1] * rescale);
          b[0] = fmaf(terms[step].z, weight, b[0] * rescale);
          b[1] = fmaf(terms[step].w, weight, b[1] * rescale);
        }
      }
    }
  }

  __device__ __forceinline__ uint32_t encode(float first, float second) const {
    const bool is_bf16 = is_8bit(kCache) ? params_.problem.dtype == kBFloat16 : kCache == kBFloat16;
    return is_bf16 ? encode_pair<kBFloat16>(first, second) : encode_pair<kFloat16>(first, second);
  }

  // Neighbouring lanes swap results, so that each has four dims in a row.
  __device__ __forceinline__ void store_results() const {
    const AttentionProblem& problem = params_.problem;
    const int quarter = threadIdx.x % 4, odd = quarter % 2, first_dim = 8 * odd + 4 * (quarter / 2);
    const float value_scale = params_.head_scale(1, rows_.kv_head);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool has_row = own_row(half) < rows_.num_rows;
      const RowIndex index = problem.index_of(rows_, min(own_row(half), rows_.num_rows - 1));
      const float factor =
          value_scale *
          problem.finish_row(index, {states_[half].row_max, states_[half].row_sum}, has_row && quarter == 0);
      const int dims = has_row ? problem.value_dim - first_dim : 0;
      char* to = problem.out.at(index) + 2 * first_dim;
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) {
        const float *a = &acc_[2 * step][2 * half], *b = &acc_[2 * step + 1][2 * half];
        const uint32_t low = encode(a[0] * factor, a[1] * factor),
                       high = encode(b[0] * factor, b[1] * factor);
        const uint32_t swapped = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
        if (16 * step < dims)
          *reinterpret_cast<uint2*>(to + 32 * step) = odd ? uint2{swapped, high} : uint2{low, swapped};
      }
    }
  }

  const Params& params_;
  const RowTile rows_;
  RowState (&states_)[2];
  float (&acc_)[kDim / 8][4];
};

}  // namespace kv::cuda::sm90
