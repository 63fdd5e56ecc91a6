// merge_attention as both back ends see it: a table of addresses and strides, with one entry for each
// partial, which is the result of attention over some of the keys.
#pragma once

#include <vector>

#include "attention/softmax.h"
#include "core/fast_divmod.h"
#include "core/number.h"
#include "core/view.h"

namespace kv {

constexpr int kMaxPartials = 1 << 16;

// The arrays of one side, as a list or as one array with the partials along its first axis.
struct MergeInput {
  std::vector<View> views;
  bool stacked = false;
};

struct MergeCall {
  MergeInput outs, lses;
  View out, lse;
};

// Checks the inputs, and returns a view with the shape and dtype of one partial's `out`.
View check_merge(const MergeCall& call, const char* op);

// A row that saw no key has an lse of -inf here, and of +inf in FlashAttention.
KV_HD bool is_empty_row(float lse) { return fabsf(lse) == INFINITY; }

// One row of one partial, or of the result.
struct MergeRow {
  char *out, *lse;
  int64_t dim_bytes;
};

// The table's first entry is the result's. An entry holds the addresses of out and lse and the stride of dim,
// then the strides of out and lse along each axis of rows, innermost first.
struct MergeShape {
  int num_partials, num_rows, num_axes;
  int64_t dim;
  DType dtype;
  FastDivmod sizes[kMaxDims];

  KV_HD int entry_words() const { return 3 + 2 * num_axes; }

  KV_HD MergeRow row_of(const int64_t* table, int entry, uint32_t row) const {
    const int64_t* words = table + entry * entry_words();
    int64_t out = words[0], lse = words[1];
    for (int axis = 0; axis < num_axes; ++axis) {
      int64_t index = sizes[axis].take_digit(row);
      out += index * words[3 + 2 * axis];
      lse += index * words[4 + 2 * axis];
    }
    return {reinterpret_cast<char*>(out), reinterpret_cast<char*>(lse), words[2]};
  }
};

struct MergePlan {
  MergeShape shape;
  std::vector<int64_t> table;
  // The widest aligned access, up to 16 bytes, that rows can be cut into. It is 0 unless dims are
  // contiguous and lses aligned.
  int access_bytes;
};

MergePlan plan_merge(const MergeCall& call);

}  // namespace kv
