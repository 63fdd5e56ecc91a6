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

  // The rows are the item's from 64 * group on.
  __device__ __forceinline__ void run(const Item& item, int group, const uint64_t& tag) {
    if (warp_uniform(own_row(0)) >= rows_.num_rows) return;
#pragma unroll
    for (RowState& state : states_) state.row_sum = quad_sum(state.row_sum);
    const int num_splits = warp_uniform(item.num_splits);
    if (num_splits == 1) return store_results();
    const bool is_first_lane = threadIdx.x % 32 == 0;
    Arrival arrival;
    if (is_first_lane)
      arrival.open(params_.workspace, item.base_partial * kConsumerWarps + 4 * group + threadIdx.x / 32 % 4);
    store_partial(item, group);
    arrival.claim(tag);
    __syncwarp();
    if (!__any_sync(kAllLanes, is_first_lane && arrival.is_last(num_splits))) return;
    __syncwarp();
    merge_partials(item, group, num_splits);
  }

 private:
  // As many as the registers hold, now that nothing else is in them.
  static constexpr int kSplitsInFlight = kDim > 128 ? 2 : 512 / kDim;

  __device__ __forceinline__ void store_partial(const Item& item, int group) const {
    const int partial = item.base_partial + (item.split ? item.split : params_.first_partial_offset);
    const float value_scale = is_8bit(kCache) ? params_.head_scale(1, rows_.kv_head) : 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (own_row(half) >= rows_.num_rows) continue;
      float2* row =
          reinterpret_cast<float2*>(params_.workspace.row(partial, group * kWarpgroupRows + own_row(half)));
      if (threadIdx.x % 4 == 0) *row = {states_[half].row_max, states_[half].row_sum};
      row += kRowHeaderFloats / 2 + threadIdx.x % 4;
#pragma unroll
      for (int step = 0; step < kDim / 8; ++step)
        row[4 * step] = {acc_[step][2 * half] * value_scale, acc_[step][2 * half + 1] * value_scale};
    }
  }

  // In the order of their keys, this warp's own among them. Lanes without a row store none of their results.
  __device__ __forceinline__ void merge_partials(const Item& item, int group, int num_splits) const {
    const Splits splits = Splits::of_partials(
        params_.workspace, item.base_partial + params_.first_partial_offset, item.base_partial, num_splits);
#pragma unroll 1
    for (int half = 0; half < 2 && warp_uniform(own_row(half) < rows_.num_rows); ++half) {
      const int row = min(own_row(half), rows_.num_rows - 1);
      RowShare<kDim, 4> share{group * kWarpgroupRows + row, int(threadIdx.x % 4 * 4),
                              row == own_row(half) ? params_.problem.value_dim : 0};
      share.template join<kSplitsInFlight>(splits);
      share.template store_result<true>(params_, params_.problem.index_of(rows_, row), 0);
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
