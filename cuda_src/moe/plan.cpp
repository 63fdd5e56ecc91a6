#include "moe/plan.h"

#include <algorithm>

#include "core/error.h"

namespace kv {

int64_t plan_prepare(const PrepareJob& job, const char* op) {
  require_axes(op, "topk_ids", job.topk_ids, "[tokens, topk]", {kAnySize, kAnySize});
  if (job.has_expert_map) {
    require_axes(op, "expert_map", job.expert_map, "[global experts]", {kAnySize});
    require_countable(op, "the length of expert_map", job.expert_map.shape[0]);
  }
  int64_t routes = job.num_routes(), most_used = std::min(job.num_experts, routes);
  require_countable(op, "tokens * topk", routes);
  require_countable(op, "the last block-scale offset", routes + most_used * (kBlockscaleRows - 1));
  if (job.gated) require_countable(op, "2 * intermediate_size", 2 * job.intermediate_size);
  int64_t rows = (routes + most_used * (job.align - 1)) / job.align * job.align;
  require_countable(op, "the row count, which grows with align,", rows);
  return rows;
}

int routing_field_shape(const PrepareJob& job, int field, int64_t rows, int64_t* shape) {
  auto set = [shape](std::initializer_list<int64_t> sizes) {
    std::copy(sizes.begin(), sizes.end(), shape);
    return int(sizes.size());
  };
  switch (field) {
    case kExpertCounts: return set({job.num_experts});
    case kExpertOffsets:
    case kBlockscaleOffsets: return set({job.num_experts + 1});
    case kInputPermutation:
    case kRowExperts:
    case kRowRoutes: return set({rows});
    case kOutputPermutation: return set({job.topk_ids.shape[0], job.topk_ids.shape[1]});
    default: return set({job.num_experts, 3});
  }
}

RoutingWriter::RoutingWriter(const PrepareJob& job)
    : counts(job.fields[kExpertCounts]),
      offsets(job.fields[kExpertOffsets]),
      blockscale_offsets(job.fields[kBlockscaleOffsets]),
      input_permutation(job.fields[kInputPermutation]),
      row_experts(job.fields[kRowExperts]),
      output_permutation(job.fields[kOutputPermutation]),
      num_experts(int32_t(job.num_experts)),
      num_routes(int32_t(job.num_routes())),
      hidden_size(int32_t(job.hidden_size)),
      intermediate_size(int32_t(job.intermediate_size)),
      first_product_width(int32_t(job.intermediate_size * (job.gated ? 2 : 1))),
      align(FastDivmod::of(uint32_t(job.align))) {
  if (job.has_row_routes) row_routes = IndexArray<1>(job.fields[kRowRoutes]);
  if (!hidden_size) return;
  problem_sizes1 = IndexArray<2>(job.fields[kProblemSizes1]);
  problem_sizes2 = IndexArray<2>(job.fields[kProblemSizes2]);
}

namespace {

void require_routes(const char* op, const View& output_permutation) {
  require_axes(op, "output_permutation", output_permutation, "[tokens, topk]", {kAnySize, kAnySize});
  require_countable(op, "the token count", output_permutation.shape[0]);
  require_countable(op, "tokens * topk", output_permutation.size());
}

}  // namespace

void plan_dispatch(const DispatchJob& job, const char* op) {
  require_routes(op, job.output_permutation);
  require_axes(op, "x", job.x, "[tokens, width]", {job.output_permutation.shape[0], kAnySize});
  require_axes(op, "input_permutation", job.input_permutation, "[rows]", {kAnySize});
  require_axes(op, "expert_offsets", job.expert_offsets, "[experts + 1]", {kAnySize});
  if (job.expert_offsets.shape[0] == 0) {
    fail(ErrorKind::kValue, op, "expert_offsets must end with the number of rows in use; got an empty array");
  }
  require_countable(op, "the row count", job.input_permutation.shape[0]);
  require_countable(op, "the width of x", job.x.shape[1]);
  require_countable(op, "the bytes in a row of x", job.x.shape[1] * job.x.itemsize);
}

void plan_scaled_dispatch(const ScaledDispatchJob& job, DType dtype, const char* op) {
  if (!is_compute_type(job.x.dtype))
    fail(ErrorKind::kType, op, "x must be float32, float16 or bfloat16; got ", name_of(job.x.dtype));
  if (!is_8bit(dtype))
    fail(ErrorKind::kType, op, "dtype must be float8_e4m3fn, float8_e5m2 or int8; got ", name_of(dtype));
  plan_dispatch(job, op);
  if (job.x.shape[1] % job.scale_group) {
    fail(ErrorKind::kValue, op, "scale_group must divide the width of x, ", job.x.shape[1], "; got ",
         job.scale_group);
  }
}

RowRuns row_runs(const View& src, const View& dst) {
  int64_t width = src.shape[1], itemsize = src.itemsize;
  if (width == 1 || (src.strides[1] == itemsize && dst.strides[1] == itemsize)) {
    return {1, width * itemsize, 0, 0};
  }
  return {width, itemsize, src.strides[1], dst.strides[1]};
}

void plan_combine(const CombineJob& job, const char* op) {
  require_routes(op, job.output_permutation);
  require_axes(op, "rows", job.rows, "[rows, width]", {kAnySize, kAnySize});
  require_countable(op, "the row count", job.rows.shape[0]);
  require_countable(op, "the width of rows", job.rows.shape[1]);
  if (!job.has_weights) return;
  const int64_t* shape = job.output_permutation.shape;
  require_axes(op, "weights", job.weights, "[tokens, topk]", {shape[0], shape[1]});
}

void plan_shuffle(const View& x, const View& row_map, const char* op) {
  require_axes(op, "x", x, "[rows, width]", {kAnySize, kAnySize});
  require_axes(op, "row_map", row_map, "[n]", {kAnySize});
  require_countable(op, "the row count", x.shape[0]);
  require_countable(op, "the length of row_map", row_map.shape[0]);
}

}  // namespace kv
