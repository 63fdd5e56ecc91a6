// One thread's online softmax over a warp's 16 rows.
//
// As mma lays them out, lane i has rows i / 4 and i / 4 + 8, and of every 8 keys the pair from 2 * (i % 4).
#pragma once

#include "attention/cuda/latent/shares.cuh"

namespace kv::cuda::latent {

template <int kKeys>
class Softmax {
 public:
  using Scores = float[kKeys / 8][4];
  static constexpr int kWords = ceil_div(kKeys, 32);

  RowState states[2];  // each row_sum is the lane's own until finish()

  __device__ __forceinline__ Softmax(const AttentionProblem& problem, const RowTile& rows, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      seen_[half] = problem.keys_of(rows, min(first_row + half * 8 + int(threadIdx.x % 32 / 4), rows.num_rows - 1));
  }

  // Turns the scaled products of the tile that starts at `first_key` into weights. `present` has a bit for each
  // key. Returns whether the sums of values must be multiplied by `rescale`, which is set either way.
  __device__ __forceinline__ bool weigh(const AttentionProblem& problem, Scores& scores, int first_key,
                                        const uint32_t (&present)[kWords], float (&rescale)[2]) {
    if (rarely(problem.cap_factor != 0)) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i)
        scores[i / 4][i % 4] = problem.cap_factor * fast_tanh(scores[i / 4][i % 4]);
    }

    // Mask. The second row's keys start and end no earlier than the first's.
    const bool is_whole = (present[0] & present[kWords - 1]) == ~0u && first_key >= seen_[1].begin &&
                          first_key + kKeys <= seen_[0].end;
    if (rarely(__any_sync(kAllLanes, !is_whole))) mask(scores, first_key, present);

    // Raise row_max only where a score has outgrown it by much.
    float largest[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float chains[2];
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        const float score = scores[i / 2][2 * half + i % 2];
        chains[i % 2] = i < 2 ? score : fmaxf(chains[i % 2], score);
      }
      largest[half] = fmaxf(chains[0], chains[1]);
      rescale[half] = 1;
    }
    const bool is_raised = __any_sync(
        kAllLanes, fmaxf(largest[0] - states[0].row_max, largest[1] - states[1].row_max) > kRescaleThreshold);
    if (is_raised) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        rescale[half] = states[half].raise_max(quad_max(fmaxf(largest[half], states[half].row_max)));
    }

#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i / 4][i % 4] = states[i % 4 / 2].add(scores[i / 4][i % 4]);
    return is_raised;
  }

  __device__ __forceinline__ void finish() {
#pragma unroll
    for (RowState& state : states) state.row_sum = quad_sum(state.row_sum);
  }

 private:
  __device__ __forceinline__ void mask(Scores& scores, int first_key, const uint32_t (&present)[kWords]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const uint32_t visible = (present[word] & seen_[half].bits_from(first_key + 32 * word)) >> threadIdx.x % 4 * 2;
#pragma unroll
        for (int i = 0; i < kKeys / kWords / 4; ++i) {
          if (!(visible & 1u << (i / 2 * 8 + i % 2))) scores[4 * word + i / 2][2 * half + i % 2] = -INFINITY;
        }
      }
    }
  }

  KeyRange seen_[2];
};

// The weights of 16 keys, as the first operand of a product.
template <DType kType>
__device__ __forceinline__ uint4 pack_weights(const float (&low)[4], const float (&high)[4]) {
  return {encode_pair<kType>(low[0], low[1]), encode_pair<kType>(low[2], low[3]),
          encode_pair<kType>(high[0], high[1]), encode_pair<kType>(high[2], high[3])};
}

}  // namespace kv::cuda::latent
