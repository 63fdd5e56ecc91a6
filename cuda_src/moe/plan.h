// The mixture-of-experts operations as both back ends see them. A route is one (token, choice) pair, and a
// row is its place in the array sorted by expert.
//
// No result may overlap an input or another result. If one does its content is unspecified, but nothing
// outside the arrays is touched.
#pragma once

#include "core/fast_divmod.h"
#include "core/index_array.h"
#include "core/scale_rule.h"

namespace kv {

constexpr int64_t kMaxExperts = 1 << 20;

// Block-scaled GEMMs keep their scales in tiles of this many rows.
constexpr int kBlockscaleRows = 128;

enum RoutingField : int {
  kExpertCounts,
  kExpertOffsets,
  kBlockscaleOffsets,
  kInputPermutation,
  kOutputPermutation,
  kRowExperts,
  kProblemSizes1,
  kProblemSizes2,
  kRowRoutes,
  kNumRoutingFields,
};

struct PrepareJob {
  View topk_ids;
  View expert_map;
  bool has_expert_map;
  int64_t num_experts;
  int64_t align;
  int64_t hidden_size;  // 0 without problem sizes
  int64_t intermediate_size;
  bool gated;
  bool has_row_routes;
  View fields[kNumRoutingFields];
  void* scratch;  // moe_prepare_scratch_bytes() of GPU memory

  int64_t num_routes() const { return topk_ids.size(); }
  int64_t num_rows() const { return fields[kInputPermutation].shape[0]; }
  int64_t id_limit() const { return has_expert_map ? expert_map.shape[0] : num_experts; }
};

// Checks the inputs, and returns the row count.
int64_t plan_prepare(const PrepareJob& job, const char* op);

// Sets a field's shape, and returns its number of axes.
int routing_field_shape(const PrepareJob& job, int field, int64_t rows, int64_t* shape);

// Fills a Routing, on the host or in a kernel.
struct RoutingWriter {
  IndexArray<1> counts, offsets, blockscale_offsets, input_permutation, row_experts;
  IndexArray<1> row_routes;  // its data is null without that field
  IndexArray<2> output_permutation, problem_sizes1, problem_sizes2;
  int32_t num_experts, num_routes, hidden_size, intermediate_size, first_product_width;
  FastDivmod align;

  explicit RoutingWriter(const PrepareJob& job);

  KV_HD uint32_t aligned(uint32_t count) const {
    return count ? (align.quotient(count - 1) + 1) * align.value : 0;
  }

  static KV_HD uint32_t blockscaled(uint32_t count) {
    return ceil_div<uint32_t>(count, kBlockscaleRows) * kBlockscaleRows;
  }

  // `expert` may be num_experts, for the totals.
  KV_HD void write_offsets(int expert, int32_t first_row, int32_t first_scale_row) const {
    offsets.store(first_row, expert);
    blockscale_offsets.store(first_scale_row, expert);
  }

  KV_HD void write_count(int expert, int32_t count) const {
    counts.store(count, expert);
    if (!hidden_size) return;
    problem_sizes1.store(count, expert, 0);
    problem_sizes1.store(first_product_width, expert, 1);
    problem_sizes1.store(hidden_size, expert, 2);
    problem_sizes2.store(count, expert, 0);
    problem_sizes2.store(hidden_size, expert, 1);
    problem_sizes2.store(intermediate_size, expert, 2);
  }

  KV_HD void write_source(uint32_t row, int32_t route, int32_t token) const {
    input_permutation.store(token, row);
    if (row_routes.data) row_routes.store(route, row);
  }

  KV_HD void write_row(uint32_t row, int32_t route, int32_t token, int32_t expert) const {
    write_source(row, route, token);
    row_experts.store(expert, row);
  }

  KV_HD void write_empty_row(uint32_t row) const { write_row(row, num_routes, -1, -1); }
};

struct DispatchJob {
  View x;
  View output_permutation, input_permutation, expert_offsets;
  View rows;
};

// Checks the inputs.
void plan_dispatch(const DispatchJob& job, const char* op);

// `rows` has an 8-bit type, and `scales` is float32, [rows, width / scale_group].
struct ScaledDispatchJob : DispatchJob {
  View scales;
  int64_t scale_group;
  ScaleRule rule;
};

// Checks the inputs, and the type that the rows are to have.
void plan_scaled_dispatch(const ScaledDispatchJob& job, DType dtype, const char* op);

// A row that is copied between two [any, width] arrays, as `count` runs that are contiguous in both.
struct RowRuns {
  int64_t count, bytes;
  int64_t src_stride, dst_stride;
};

RowRuns row_runs(const View& src, const View& dst);

struct CombineJob {
  View rows;
  View output_permutation;
  View weights;
  bool has_weights;
  View y;
};

// Checks the inputs.
void plan_combine(const CombineJob& job, const char* op);

// Checks the inputs of shuffle_rows, which the copy family runs.
void plan_shuffle(const View& x, const View& row_map, const char* op);

}  // namespace kv
