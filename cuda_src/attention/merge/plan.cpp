#include "attention/merge/plan.h"

#include <algorithm>

#include "core/error.h"

namespace kv {
namespace {

int64_t count_of(const MergeInput& input) {
  return input.stacked ? input.views[0].shape[0] : int64_t(input.views.size());
}

View partial_of(const MergeInput& input, int64_t index) {
  if (!input.stacked) return input.views[index];
  const View& stack = input.views[0];
  View partial = stack;
  partial.data += index * stack.strides[0];
  partial.ndim = stack.ndim - 1;
  std::copy_n(stack.shape + 1, partial.ndim, partial.shape);
  std::copy_n(stack.strides + 1, partial.ndim, partial.strides);
  return partial;
}

void check_count(const MergeInput& input, const char* name, const char* op) {
  if (input.views.empty()) fail(ErrorKind::kValue, op, name, " must list at least one array, got none");
  if (input.stacked && input.views[0].ndim == 0) {
    fail(ErrorKind::kValue, op, name, " must have the partials along its first axis, got shape ()");
  }
  if (count_of(input) > kMaxPartials) {
    fail(ErrorKind::kValue, op, name, " must have at most ", kMaxPartials, " partials, got ",
         count_of(input));
  }
}

void check_partials(const MergeInput& input, const char* name, const View& like, const char* op) {
  for (size_t index = 0; index < input.views.size(); ++index) {
    View partial = partial_of(input, index);
    if (partial.dtype != like.dtype) {
      fail(ErrorKind::kType, op, name, "[", index, "] must be ", name_of(like.dtype), ", got ",
           name_of(partial.dtype));
    }
    if (!std::equal(partial.shape, partial.shape + partial.ndim, like.shape, like.shape + like.ndim)) {
      fail(ErrorKind::kValue, op, name, "[", index, "] must have shape ", shape_text(like), ", got ",
           shape_text(partial));
    }
  }
}

}  // namespace

View check_merge(const MergeCall& call, const char* op) {
  check_count(call.outs, "outs", op);
  check_count(call.lses, "lses", op);
  if (count_of(call.lses) != count_of(call.outs)) {
    fail(ErrorKind::kValue, op, "lses must have as many partials as outs, ", count_of(call.outs), ", got ",
         count_of(call.lses));
  }
  View out = partial_of(call.outs, 0), lse = out;
  if (!is_compute_type(out.dtype)) {
    fail(ErrorKind::kType, op, "outs must be float32, float16 or bfloat16, got ", name_of(out.dtype));
  }
  if (out.ndim == 0) fail(ErrorKind::kValue, op, "each of outs must be [..., dim], got shape ()");
  lse.ndim -= 1;
  lse.dtype = kFloat32;
  if (lse.size() > kMaxIndex) {
    fail(ErrorKind::kValue, op, "each of outs must have at most ", kMaxIndex, " rows, got ", shape_text(out));
  }
  check_partials(call.outs, "outs", out, op);
  check_partials(call.lses, "lses", lse, op);
  return out;
}

MergePlan plan_merge(const MergeCall& call) {
  std::vector<View> views = {call.out, call.lse};
  for (int64_t index = 0; index < count_of(call.outs); ++index) {
    views.push_back(partial_of(call.outs, index));
    views.push_back(partial_of(call.lses, index));
  }
  int dim_axis = call.lse.ndim, itemsize = call.out.itemsize;
  MergePlan plan{
      {int(count_of(call.outs)), int(call.lse.size()), 0, call.out.shape[dim_axis], call.out.dtype}};

  // An axis joins the one inside it where it does so in every array.
  std::vector<int> axes;
  std::vector<int64_t> sizes;
  for (int axis = dim_axis - 1; axis >= 0; --axis) {
    if (call.out.shape[axis] == 1) continue;
    auto continues = [&](const View& view) {
      return view.strides[axis] == view.strides[axes.back()] * sizes.back();
    };
    if (axes.empty() || !std::all_of(views.begin(), views.end(), continues)) {
      axes.push_back(axis);
      sizes.push_back(1);
    }
    sizes.back() *= call.out.shape[axis];
  }
  for (int64_t size : sizes) plan.shape.sizes[plan.shape.num_axes++] = FastDivmod::of(uint32_t(size));

  bool packed = plan.shape.dim > 0;
  int64_t all_offsets = plan.shape.dim * itemsize;
  for (size_t entry = 0; entry < views.size(); entry += 2) {
    const View &out = views[entry], &lse = views[entry + 1];
    int64_t out_starts = reinterpret_cast<int64_t>(out.data),
            lse_starts = reinterpret_cast<int64_t>(lse.data);
    plan.table.insert(plan.table.end(), {out_starts, lse_starts, out.strides[dim_axis]});
    for (int axis : axes) {
      plan.table.insert(plan.table.end(), {out.strides[axis], lse.strides[axis]});
      out_starts |= out.strides[axis];
      lse_starts |= lse.strides[axis];
    }
    packed &= out.strides[dim_axis] == itemsize && lse_starts % 4 == 0;
    all_offsets |= out_starts;
  }
  plan.access_bytes = packed ? 1 << __builtin_ctzll(all_offsets | 16) : 0;
  return plan;
}

}  // namespace kv
