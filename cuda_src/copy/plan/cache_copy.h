// From two caches and their ids to moves.
#pragma once

#include <vector>

#include "copy/plan/move.h"

namespace kv {

// Some numbers along the dim of one of a cache's members.
struct Stretch {
  int member;
  int64_t first, count;
};

// Whole groups of one member of the destination, and where they come from.
struct Span {
  int part;
  Stretch dst;
  InlineVector<Stretch, kMaxMembers> sources;
  bool unchanged = false;  // there is one source, whose bytes and scales move as they are
};

// A copy from one cache to another with the same layers, heads and widths.
struct CacheCopy {
  Cache caches[2];
  Ids lists[kNumLists];  // a side without ids has pair i in block i
  int64_t num_pairs = 0;
  bool by_token = false;   // ids are slots, not blocks
  int64_t num_tokens = 0;  // of each block
  bool converts = false;   // from match_formats()
  bool zero_missing = false;
  std::vector<Span> spans;  // likewise; none unless a side is joined, or the conversion goes by rows
};

// Whether the values must be converted, or bytes and scales can move as they are. Throws where neither
// can be done. `names` are the arguments that the two caches came as, which are not joined.
bool needs_conversion(const Cache& src, const Cache& dst, const char* op, const char* const names[2]);

// Appends the moves of a copy, to be run in order. There is one, unless keys and values differ in layout,
// token scales move, or the two sides split an axis in ways that don't nest.
void append_moves(const CacheCopy& copy, std::vector<Move>& moves);

// The same for the unchanged bytes of one part on each side.
void append_byte_moves(const CacheCopy& copy, const Part& src, const Part& dst, int itemsize,
                       std::vector<Move>& moves);

// Arrays [layer, n, head, dim] or [n, head, dim] as a cache of n blocks of one token. `value` may be null.
void describe_tokens(const View& key, const View* value, Cache& cache);

}  // namespace kv
