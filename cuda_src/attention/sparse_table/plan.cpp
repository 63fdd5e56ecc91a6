#include "attention/sparse_table/plan.h"

#include <algorithm>

#include "core/error.h"

namespace kv {
namespace {

int64_t longest_sequence(const SparseJob& job) { return std::min(job.width() * job.block_size, kMaxIndex); }

void check_lengths_and_entries(const SparseJob& job, const SparsePlan& plan, const char* op) {
  for (int64_t sequence = 0; sequence < job.batch(); ++sequence) {
    const int64_t length = plan.seq_lens.load(sequence);
    if (length < 0 || length > plan.max_length) {
      fail(ErrorKind::kIndex, op, "seq_lens[", sequence, "] must be in [0, ", plan.max_length,
           "], the tokens that block_table can hold; got ", length);
    }
    if (job.block_table.device != kHost) continue;
    for (uint32_t plane = 0; plane < plan.planes; ++plane) {
      for (int64_t block = 0, blocks = ceil_div(length, job.block_size); block < blocks; ++block) {
        const int64_t entry = plan.block_table.load(sequence, plane, block);
        if (entry >= -1 && entry <= kMaxIndex) continue;
        fail(ErrorKind::kIndex, op, "block_table entry ", block, " of sequence ", sequence,
             " must be -1 or in [0, ", kMaxIndex, "]; got ", entry);
      }
    }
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
    end = 0;
    for (int64_t i = 0; i <= job.batch(); ++i) {
      const int64_t offset = plan.offsets.load(i);
      if (offset < end || offset > plan.num_picks) {
        fail(ErrorKind::kIndex, op, "offsets[", i, "] must be in [", end, ", ", plan.num_picks, "]; got ",
             offset);
      }
      if (i == 0) begin = offset;
      end = offset;
    }
  }

  if (job.indices.device != kHost || job.indices.size() == 0) return;
  for (int64_t head = 0; head < job.num_heads(); ++head) {
    for (int64_t sequence = 0; sequence < (job.has_offsets ? 1 : job.batch()); ++sequence) {
      for (int64_t pick = begin; pick < end; ++pick) {
        const int64_t index = plan.indices.load(head, sequence, pick);
        if (index < -1)
          fail(ErrorKind::kIndex, op, "indices must be -1 or more; got ", index, " for head ", head);
      }
    }
  }
}

SparsePlan::SparsePlan(const SparseJob& job)
    : block_table(job.block_table, 1),
      seq_lens(job.seq_lens),
      indices(job.indices, 1),
      offsets(job.has_offsets ? IndexTable<1>(job.offsets) : IndexTable<1>()),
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
