// The state of an online softmax, which every attention kernel and merge keeps for each row.
//
// Over the keys seen so far, with scores s and values v:
//
//   row_max = the largest s, or something a little below it
//   row_sum = sum of exp(s - row_max)
//   acc     = sum of exp(s - row_max) * v
//
// The result is acc / row_sum, and the lse is row_max + log(row_sum). When row_max grows to m, both sums are
// multiplied by exp(row_max - m). Two states over disjoint keys join by that same step.
//
// `acc` stays with the caller, since each kernel lays it out in its own way.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/config.h"

namespace kv {

// The row_max of a row that has seen no key. It is finite, so that a masked score minus it is not NaN.
constexpr float kEmptyRowMax = -FLT_MAX;

// Attention keeps its scores in base 2.
struct Exp2 {
  static KV_HD float of(float x) { return exp2f(x); }
};

struct NaturalExp {
  static KV_HD float of(float x) { return expf(x); }
};

template <class Exp, class Max = float, class Sum = float>
struct SoftmaxState {
  Max row_max = kEmptyRowMax;
  Sum row_sum = 0;

  // Moves row_max up, and returns the factor by which `acc` must be multiplied.
  KV_HD float raise_max(Max new_max) {
    float rescale = weight_of(row_max, new_max);
    row_max = new_max;
    row_sum *= rescale;
    return rescale;
  }

  KV_HD float weight(Max score) const { return weight_of(score, row_max); }

  // Counts a key, and returns the weight of its value.
  KV_HD float add(Max score) {
    float added = weight(score);
    row_sum += added;
    return added;
  }

  // Counts the keys of a state whose row_max is no higher, and returns the weight of its `acc`.
  KV_HD float add(const SoftmaxState& other) {
    float added = weight(other.row_max);
    row_sum += other.row_sum * added;
    return added;
  }

 private:
  static KV_HD float weight_of(Max score, Max max) { return Exp::of(float(score - max)); }
};

}  // namespace kv
