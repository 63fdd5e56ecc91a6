// Sparse block tables as both back ends see them. A pick is one entry of `indices`.
//
// Picks are marked in a set of cells, a cell being a block or a pick's unit of tokens, whichever is larger.
// A pick then touches at most two cells and so does a block, which keeps the work at picks plus blocks for
// every granularity.
#pragma once

#include "core/fast_divmod.h"
#include "core/index_array.h"

namespace kv {

struct SparseJob {
  View block_table, seq_lens, indices, offsets;
  bool has_offsets;
  int64_t block_size, granularity;
  View table, lens;

  int64_t num_heads() const { return indices.shape[0]; }
  int64_t batch() const { return block_table.shape[0]; }
  int64_t width() const { return block_table.shape[block_table.ndim - 1]; }
};

// Checks the inputs' shapes.
void plan_sparse(const SparseJob& job, const char* op);

// Throws IndexError for a bad length, offset, pick or table entry in those inputs that lie on the host.
void check_host_inputs(const SparseJob& job, const char* op);

struct CellRange {
  uint32_t first, last;
};

struct SparsePlan {
  IndexArray<3> block_table;  // [batch, plane, width], a plane being the K or the V entries
  IndexArray<1> seq_lens;
  IndexArray<3> indices;  // [head, batch, pick]; with offsets, every sequence sees all the picks
  IndexArray<1> offsets;  // its data is null without any
  IndexArray<4> table;
  IndexArray<2> lens;
  uint32_t planes, width, max_length, num_picks;
  FastDivmod block_size, granularity, cell_size;

  explicit SparsePlan(const SparseJob& job);

  static KV_HD uint32_t pieces(uint32_t length, const FastDivmod& size) {
    return length ? size.quotient(length - 1) + 1 : 0;
  }

  // The cells of a block, or of a pick, that starts inside the sequence.
  KV_HD CellRange cells_of(uint32_t piece, const FastDivmod& size, uint32_t length) const {
    const uint32_t begin = piece * size.value, end = begin + size.value;
    return {cell_size.quotient(begin), cell_size.quotient((end < length ? end : length) - 1)};
  }

  // The tokens in `count` blocks of a sequence, with or without its last.
  KV_HD int32_t picked_length(uint32_t count, bool has_last, uint32_t length) const {
    const uint32_t missing = has_last ? pieces(length, block_size) * block_size.value - length : 0;
    return int32_t(count * block_size.value - missing);
  }
};

}  // namespace kv
