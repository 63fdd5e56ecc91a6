// Cuts the dim axis of a copy where a side is joined or has a format that moves don't convert.
#pragma once

#include "copy/plan/cache_copy.h"

namespace kv {

// A conversion that goes row by row, and within a row span by span. The Move that holds it has the ids.
struct RowCopy {
  Cache caches[2];
  std::vector<Span> spans;
  int64_t num_pairs;
  int64_t num_tokens;  // of each pair
  bool by_token;
  // On such a side the pair's number, less `first_pairs`, is its block, whatever the ids.
  bool by_pair[2];
  int64_t first_pairs[2] = {0, 0};

  const Cache& cache_of(Role side, const Span& span, const Stretch& stretch) const {
    return caches[side].member(span.part, stretch.member);
  }
  int64_t pair_rows() const { return caches[kSrc].size(kLayer) * caches[kSrc].size(kHead) * num_tokens; }
};

// Sets a copy's `converts` and `spans`, or throws if it can't be made. `names` are the arguments that the two
// caches came as. A `loose` side is plain arrays of tokens, which in a cache's own dtype are its stored
// bytes.
void match_formats(CacheCopy& copy, const char* op, const char* const names[2], Role loose = kNumRoles);

// The same for two caches that are known to have the same members and formats.
void keep_formats(CacheCopy& copy);

// append_moves() for a copy that has spans.
void append_span_moves(const CacheCopy& copy, std::vector<Move>& moves);

// For kv.explain.
std::string span_text(const RowCopy& rows, const Span& span);

}  // namespace kv
