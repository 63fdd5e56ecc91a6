#include "attention/sparse_table/plan.h"

#include <algorithm>

#include "core/error.h"

namespace kv {
namespace {

int64_t longest_sequence(const SparseJob& job) { return std::min(job.width() * job.block_size, kMaxIndex); }

void check_lengths_and_entries(const SparseJob& job, const SparsePlan& plan, const char* op) {
  check_indices(op, "seq_lens", job.seq_lens, IndexRule::lengths(plan.max_length));
  if (job.block_table.device != kHost) return;
  const IndexRule any_block = IndexRule::ids(kBadBlockId, kMaxIndex + 1);
  for (int64_t row = 0; row < job.batch() * plan.planes; ++row) {
    const int64_t blocks = ceil_div(plan.seq_lens.load(row / plan.planes), job.block_size);
    check_indices(op, "block_table", job.block_table, any_block, {row, 0, blocks});
  }
}

}  // namespace

void plan_sparse(const SparseJob& job, const char* op) {
  if (job.block_table.ndim == 3) {
    require_axes(op, "block_table", job.block_table, "[batch, 2, width]", {kAnySize, 2, kAnySize});
  } else {
    require_axes(op, "block_table", job.block_table, "[batch, width]", {kAnySize, kAnySize});
  }
  require_countable(op, "the batch size", job.batch());
  require_countable(op, "the width of block_table", job.width());
  require_axes(op, "seq_lens", job.seq_lens, "[batch]", {job.batch()});
  if (job.has_offsets) {
    require_axes(op, "offsets", job.offsets, "[batch + 1]", {job.batch() + 1});
    require_axes(op, "with offsets, indices", job.indices, "[kv_head, total]", {kAnySize, kAnySize});
  } else {
    require_axes(op, "without offsets, indices", job.indices, "[kv_head, batch, k]",
                 {kAnySize, job.batch(), kAnySize});
  }
  require_countable(op, "the last axis of indices", job.indices.shape[job.indices.ndim - 1]);
  require_countable(op, "the head count", job.num_heads());
  require_countable(op, "kv_head * batch", job.num_heads() * job.batch());
}

void check_host_inputs(const SparseJob& job, const char* op) {
  const SparsePlan plan(job);
  if (job.seq_lens.device == kHost) check_lengths_and_entries(job, plan, op);

  int64_t begin = 0, end = plan.num_picks;
  if (job.has_offsets && job.offsets.device == kHost) {
    check_indices(op, "offsets", job.offsets, IndexRule::offsets(plan.num_picks));
    begin = plan.offsets.load(0);
    end = plan.offsets.load(job.batch());
  }

  if (job.indices.device != kHost || job.indices.size() == 0) return;
  for (int64_t row = 0; row < job.indices.size() / plan.num_picks; ++row) {
    check_indices(op, "indices", job.indices, {kBadIndex, -1, INT64_MAX}, {row, begin, end});
  }
}

SparsePlan::SparsePlan(const SparseJob& job)
    : block_table(job.block_table, 1),
      seq_lens(job.seq_lens),
      indices(job.indices, 1),
      offsets(job.has_offsets ? IndexArray<1>(job.offsets) : IndexArray<1>()),
      table(job.table, 2),
      lens(job.lens),
      planes(job.block_table.ndim - 1),
      width(uint32_t(job.width())),
      max_length(uint32_t(longest_sequence(job))),
      num_picks(uint32_t(job.indices.shape[job.indices.ndim - 1])),
      block_size(FastDivmod::of(uint32_t(job.block_size))),
      granularity(FastDivmod::of(uint32_t(job.granularity))),
      cell_size(job.granularity > job.block_size ? granularity : block_size) {}

}  // namespace kv
