// A consumer warp's sums for its 16 rows, once the products are done: how they go to a partial, are joined
// with others, and become results.
#pragma once

#include "attention/cuda/sm90/softmax.cuh"

namespace kv::cuda::sm90 {

// A partial holds the warp's registers as they are, as a float4 for each lane: first the states of its two
// rows, and then its sums for each 8 dims. The pointers below are to this lane's states.
//
// These are the sums of kSteps times 8 dims, from the `first_step`-th 8 on. kType is that of the products.
template <DType kType, int kSteps>
class WarpSums {
 public:
  __device__ __forceinline__ WarpSums(const Params& params, RowState (&states)[2], float (&acc)[kSteps][4],
                                      int first_step = 0)
      : params_(params), states_(states), acc_(acc), first_step_(first_step) {}

  __device__ __forceinline__ void store(float4* to) const {
    __stcg(to, {states_[0].row_max, states_[0].row_sum, states_[1].row_max, states_[1].row_sum});
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      __stcg(to + place_of(step), {acc_[step][0], acc_[step][1], acc_[step][2], acc_[step][3]});
  }

  __device__ __forceinline__ void load(const float4* from) {
    const float4 states = __ldcg(from);
    states_[0] = {states.x, states.y};
    states_[1] = {states.z, states.w};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const float4 sums = __ldcg(from + place_of(step));
      acc_[step][0] = sums.x, acc_[step][1] = sums.y, acc_[step][2] = sums.z, acc_[step][3] = sums.w;
    }
  }

  // Adds `count` consecutive partials in order, with the loads of kBatch in flight together.
  template <int kBatch>
  __device__ __forceinline__ void join(const float4* from, int count) {
    const int stride = params_.workspace.partial_floats / 4;
#pragma unroll 1
    for (; count > 0; count -= kBatch) {
      float4 states[kBatch], sums[kBatch][kSteps] = {};
#pragma unroll
      for (int split = 0; split < kBatch; ++split, from += stride) {
        states[split] = {kEmptyRowMax, 0, kEmptyRowMax, 0};
        if (split > 0 && split >= count) continue;
        states[split] = __ldcg(from);
#pragma unroll
        for (int step = 0; step < kSteps; ++step) sums[split][step] = __ldcg(from + place_of(step));
      }
      add(states, sums);
    }
  }

  // `rows` are the warpgroup's, and its sums start at `cta_dim`. Neighbouring lanes swap results, so that
  // each has four dims in a row.
  __device__ __forceinline__ void store_results(const RowTile& rows, int cta_dim) const {
    const AttentionProblem& problem = params_.problem;
    const int quarter = threadIdx.x % 4, odd = quarter % 2, warp_dim = cta_dim + 8 * first_step_;
    const int first_dim = warp_dim + 8 * odd + 4 * (quarter / 2);
    const float sums[2] = {quad_sum(states_[0].row_sum), quad_sum(states_[1].row_sum)};

    // Even lanes end their first row, and odd lanes their second.
    const RowIndex index = problem.index_of(rows, min(own_row(odd), rows.num_rows - 1));
    const SoftmaxState<Exp2> state = {odd ? states_[1].row_max : states_[0].row_max, odd ? sums[1] : sums[0]};
    const bool stores_lse = own_row(odd) < rows.num_rows && quarter < 2 && warp_dim == 0;
    const float own_factor =
        params_.head_scale(1, rows.kv_head) * problem.finish_row(index, state, stores_lse);
    const int64_t own_offset = problem.out.at(index) - problem.out.data;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = __shfl_sync(kAllLanes, own_factor, half, 2);
      const int dims = own_row(half) < rows.num_rows ? problem.value_dim - first_dim : 0;
      char* to = problem.out.data + __shfl_sync(kAllLanes, own_offset, half, 2) + 2 * first_dim;
#pragma unroll
      for (int step = 0; step < kSteps / 2; ++step) {
        const float *a = &acc_[2 * step][2 * half], *b = &acc_[2 * step + 1][2 * half];
        const uint32_t low = encode(a[0] * factor, a[1] * factor),
                       high = encode(b[0] * factor, b[1] * factor);
        const uint32_t swapped = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
        store_if(16 * step < dims, to + 32 * step, odd ? uint2{swapped, high} : uint2{low, swapped});
      }
    }
  }

 private:
  __device__ __forceinline__ int place_of(int step) const { return 32 * (1 + first_step_ + step); }

  template <int kBatch>
  __device__ __forceinline__ void add(const float4 (&states)[kBatch], const float4 (&sums)[kBatch][kSteps]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float new_max = states_[half].row_max;
#pragma unroll
      for (const float4& other : states) new_max = fmaxf(new_max, half ? other.z : other.x);
      const float rescale = states_[half].raise_max(new_max);
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) acc_[i / 2][2 * half + i % 2] *= rescale;
#pragma unroll
      for (int split = 0; split < kBatch; ++split) {
        const float4 other = states[split];
        const float weight = states_[half].add(RowState{half ? other.z : other.x, half ? other.w : other.y});
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const float4 terms = sums[split][step];
          float* pair = &acc_[step][2 * half];
          pair[0] = fmaf(half ? terms.z : terms.x, weight, pair[0]);
          pair[1] = fmaf(half ? terms.w : terms.y, weight, pair[1]);
        }
      }
    }
  }

  __device__ __forceinline__ uint32_t encode(float first, float second) const {
    const bool is_bf16 = kType == kBFloat16 || params_.problem.dtype == kBFloat16;
    return is_bf16 ? encode_pair<kBFloat16>(first, second) : encode_pair<kFloat16>(first, second);
  }

  // The compiler would branch around each.
  static __device__ __forceinline__ void store_if(bool stores, char* to, uint2 pairs) {
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %3, 0; @p st.global.v2.u32 [%0], {%1, %2}; }" ::"l"(to),
                 "r"(pairs.x), "r"(pairs.y), "r"(int(stores)));
  }

  const Params& params_;
  RowState (&states_)[2];
  float (&acc_)[kSteps][4];
  const int first_step_;
};

}  // namespace kv::cuda::sm90
