// One thread's online softmax over a warp's 16 rows.
//
// As mma lays them out, lane i has rows i / 4 and i / 4 + 8, and of every 8 keys the pair from 2 * (i % 4).
#pragma once

#include "attention/cuda/latent/shares.cuh"
#include "attention/cuda/sm80/tiles.cuh"

namespace kv::cuda::latent {

// Out of line, like find_seen().
static __device__ __noinline__ KeyRange find_surely_seen(const AttentionProblem& problem, RowTile rows, int query) {
  return problem.before_tree(rows, problem.range_of(rows, query));
}

// With kTakesMasks the problem may have key_ranges and a tree mask.
template <int kKeys, bool kTakesMasks>
class Softmax {
 public:
  using Scores = float[kKeys / 8][4];
  static constexpr int kWords = ceil_div(kKeys, 32);

  RowState states[2];  // each row_sum is the lane's own until finish()

  __device__ __forceinline__ Softmax(const AttentionProblem& problem, const RowTile& rows, int first_row)
      : problem_(problem), rows_(rows), first_row_(first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      seen_[half] = problem.window_of(rows, query_of(half));
      if (kTakesMasks && rarely(problem.has_masks)) seen_[half] = find_surely_seen(problem, rows, query_of(half));
    }
  }

  // If so, some row sees all the keys of a tile.
  __device__ __forceinline__ bool some_row_sees(int first_key) const {
    return __any_sync(kAllLanes, seen_[0].covers(first_key, kKeys));
  }

  // Turns the scaled products of the tile that starts at `first_key` into weights. `present` has a bit for each
  // key. Returns whether the sums of values must be multiplied by `rescale`, which is set either way.
  __device__ __forceinline__ bool weigh(Scores& scores, int first_key,
                                        const uint32_t (&present)[kWords], float (&rescale)[2]) {
    if (rarely(problem_.cap_factor != 0)) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i)
        scores[i / 4][i % 4] = problem_.cap_factor * fast_tanh(scores[i / 4][i % 4]);
    }

    // Mask.
    const bool is_whole = (present[0] & present[kWords - 1]) == ~0u && seen_[0].covers(first_key, kKeys) &&
                          seen_[1].covers(first_key, kKeys);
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
  __device__ __forceinline__ int query_of(int half) const {
    return problem_.query_of(rows_, min(first_row_ + half * 8 + int(threadIdx.x % 32 / 4), rows_.num_rows - 1));
  }

  __device__ __forceinline__ void mask(Scores& scores, int first_key, const uint32_t (&present)[kWords]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        uint32_t seen = seen_[half].bits_from(first_key + 32 * word);
        if (kTakesMasks && rarely(problem_.has_masks)) seen = find_seen(problem_, rows_, query_of(half), first_key + 32 * word);
        const uint32_t visible = (present[word] & seen) >> threadIdx.x % 4 * 2;
#pragma unroll
        for (int i = 0; i < kKeys / kWords / 4; ++i) {
          if (!(visible & 1u << (i / 2 * 8 + i % 2))) scores[4 * word + i / 2][2 * half + i % 2] = -INFINITY;
        }
      }
    }
  }

  const AttentionProblem& problem_;
  const RowTile& rows_;
  const int first_row_;
  KeyRange seen_[2];  // all that each row sees; with masks, keys that it is sure to see
};

// The weights of 16 keys, as the first operand of a product.
template <DType kType>
__device__ __forceinline__ uint4 pack_weights(const float (&low)[4], const float (&high)[4]) {
  return {encode_pair<kType>(low[0], low[1]), encode_pair<kType>(low[2], low[3]),
          encode_pair<kType>(high[0], high[1]), encode_pair<kType>(high[2], high[3])};
}

}  // namespace kv::cuda::latent
