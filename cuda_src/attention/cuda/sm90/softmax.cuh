// One consumer thread's online softmax.
//
// As wgmma lays them out, lane i has rows i / 4 and i / 4 + 8 of its warp's 16, and of every 8 keys the pair
// from 2 * (i % 4). A mask has a bit for each of those keys.
#pragma once

#include "attention/cuda/epilogue.cuh"
#include "attention/cuda/sm90/masks.cuh"

namespace kv::cuda::sm90 {

__device__ __forceinline__ int own_row(int half) {
  return threadIdx.x % 128 / 32 * 16 + half * 8 + threadIdx.x % 32 / 4;
}

template <DType kType, int kKeys>
class Softmax {
 public:
  using Scores = float[kKeys / 8][4];
  using Weights = uint4[kKeys / 16];  // pairs of kType, as wgmma takes them

  RowState states[2];  // each row_sum is the lane's own until the end

  __device__ __forceinline__ Softmax(const Params& params, const RowTile& rows, KeyRange keys,
                                     const RowTile& item_tile)
      : params_(params), modifiers_(item_tile) {
    const AttentionProblem& problem = params.problem;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const KeyRange seen =
          problem.range_of(rows, problem.query_of(rows, min(own_row(half), rows.num_rows - 1)));
      seen_[half] = {max(seen.begin, keys.begin), min(seen.end, keys.end)};
    }
    common_ = {__reduce_max_sync(kAllLanes, max(seen_[0].begin, seen_[1].begin)),
               __reduce_min_sync(kAllLanes, min(seen_[0].end, seen_[1].end))};
    if (rarely(problem.tree_nodes)) common_.end = warp_uniform(problem.before_tree(rows, common_).end);
    factors_[0] = factors_[1] = problem.score_factor * params.head_scale(0, rows.kv_head);
    scales_first_ = problem.cap_factor != 0 || problem.has_slopes || !(factors_[0] > kSmallestFoldedFactor);
  }

  // For queries that were divided by powers of two. Lane 2 * r has that of the warp's row r.
  __device__ __forceinline__ void scale_rows(float unit) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      factors_[half] *= __shfl_sync(kAllLanes, unit, threadIdx.x % 32 / 4 * 2 + 16 * half);
    scales_first_ =
        __any_sync(kAllLanes, scales_first_ || !(fminf(factors_[0], factors_[1]) > kSmallestFoldedFactor));
  }

  // Readies the products of the tile that starts at `first_key` for weighing.
  __device__ __forceinline__ void prepare(Scores& scores, int first_key, uint32_t present) const {
    // Usually the factor is folded into the exponent's subtraction, and the mask is not needed.
    const bool masks = present != kAllKeys || first_key < common_.begin || first_key + kKeys > common_.end;
    if (__builtin_expect(!__any_sync(kAllLanes, scales_first_ | masks), 1)) return;
    if (scales_first_) {
      scale(scores);
      if (params_.problem.has_slopes) modifiers_.add_alibi(params_.problem, first_key, scores);
    }
    if (masks) mask(scores, first_key, present);
  }

  // Returns whether the sums of values must be multiplied by `rescale`.
  //
  // Only the first tile needs a search for its largest score. Others are weighed by row_max as it stands, and
  // if their weights' sum shows that a score has outgrown that by much, it is raised and they are weighed
  // again.
  __device__ __forceinline__ bool weigh(Scores& scores, Weights& weights, float (&rescale)[2],
                                        bool is_first) {
    float sums[2];
    int raises = is_first;
#pragma unroll 1
    while (true) {
      // The compiler must not know which turn this is, or it makes a copy of the loop for each.
      asm volatile("" : "+r"(raises));
      if (rarely(raises)) raise_max(scores, rescale);
      exponentiate(scores, weights, sums);
      if (!rarely(__any_sync(kAllLanes, fmaxf(sums[0], sums[1]) > kLargestSum && !raises))) break;
      raises = 1;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) states[half].row_sum += sums[half];
    return raises && !is_first;
  }

 private:
  static constexpr uint32_t kAllKeys = uint32_t((uint64_t{1} << kKeys / 4) - 1);
  // Of a lane's weights for one row and tile, which are at most 1 each after row_max has been raised.
  static constexpr float kLargestSum = 128;
  // A folded score is not rounded, as row_max was. Past this size they could differ by enough to matter.
  static constexpr float kLargestFoldedScore = 1024;

  // Folding needs a factor that keeps the order of the scores, and that of a masked one at -inf.
  static constexpr float kSmallestFoldedFactor = 0x1p-126f;

  __device__ __forceinline__ float folded_factor(int half) const {
    return scales_first_ ? 1 : factors_[half];
  }

  __device__ __forceinline__ void raise_max(Scores& scores, float (&rescale)[2]) {
    constexpr int kChains = 4;
    bool is_huge = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float chains[kChains];
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        const float score = scores[i / 2][2 * half + i % 2];
        chains[i % kChains] = i < kChains ? score : fmaxf(chains[i % kChains], score);
      }
      const float largest = fmaxf(fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3]));
      const float new_max = quad_max(fmaxf(__fmul_rn(largest, folded_factor(half)), states[half].row_max));
      rescale[half] = states[half].raise_max(new_max);
      is_huge |= fabsf(new_max) > kLargestFoldedScore && new_max != kEmptyRowMax;
    }
    // There is no soft cap, or the scores would have been scaled already.
    if (__builtin_expect(!scales_first_ && __any_sync(kAllLanes, is_huge), 0)) {
      multiply(scores);
      scales_first_ = true;
    }
  }

  __device__ __forceinline__ void exponentiate(const Scores& scores, Weights& weights,
                                               float (&sums)[2]) const {
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int half = i % 2;
        const float* pair = &scores[2 * step + i / 2][2 * half];
        const float first = fast_exp2(fmaf(pair[0], folded_factor(half), -states[half].row_max)),
                    second = fast_exp2(fmaf(pair[1], folded_factor(half), -states[half].row_max));
        sums[half] = step == 0 && i < 2 ? first + second : sums[half] + (first + second);
        pairs[i] = encode_pair<kType>(first, second);
      }
      weights[step] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }

  // The mask of the lane's keys that come before `key`, which counts from the tile's first.
  static __device__ __forceinline__ uint32_t keys_before(int key) {
    key = min(max(key, 0), kKeys);
    const int count = key / 8 * 2 + min(max(key % 8 - int(threadIdx.x % 4) * 2, 0), 2);
    return __funnelshift_lc(~0u, 0, count);
  }

  __device__ __forceinline__ void multiply(Scores& scores) const {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i)
      scores[i / 4][i % 4] = __fmul_rn(scores[i / 4][i % 4], factors_[i % 4 / 2]);
  }

  __device__ __forceinline__ void scale(Scores& scores) const {
    const float cap = params_.problem.cap_factor;
    multiply(scores);
    if (cap == 0) return;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i / 4][i % 4] = cap * fast_tanh(scores[i / 4][i % 4]);
  }

  __device__ __forceinline__ void mask(Scores& scores, int first_key, uint32_t present) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t visible =
          present & keys_before(seen_[half].end - first_key) & ~keys_before(seen_[half].begin - first_key);
      if (rarely(params_.problem.tree_nodes))
        visible &= ~modifiers_.hidden_by_tree(params_.problem, first_key, half);
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        if (!(visible & 1u << i)) scores[i / 2][2 * half + i % 2] = -INFINITY;
      }
    }
  }

  const Params& params_;
  RowModifiers<kKeys> modifiers_;
  KeyRange seen_[2];
  KeyRange common_;  // the keys that all of the warp's rows see
  float factors_[2];
  bool scales_first_;
};

}  // namespace kv::cuda::sm90
