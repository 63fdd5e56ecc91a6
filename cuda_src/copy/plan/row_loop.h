// Visits the rows of a RowCopy, on the host or in a kernel.
#pragma once

#include "copy/plan/spans.h"
#include "core/number_view.h"

namespace kv {

struct RowPair {
  HeadIndex sides[2];
  bool zeros;  // there is no source
};

// A row's number spells its layer, pair, token and head, in the memory order of one side.
struct RowLoop {
  struct Counter {
    FastDivmod stride, size;

    KV_HD uint32_t of(uint32_t row) const {
      uint32_t rest = stride.quotient(row);
      return size.take_digit(rest);
    }
  };

  Counter counters[kDim];  // kBlock stands for the pair
  FastDivmod block_sizes[2];
  uint32_t num_rows, first_pair, first_pairs[2];
  bool by_token, by_pair[2], zero_missing, skip_equal_ids;

  KV_HD HeadIndex spell(uint32_t row) const {
    return {counters[kLayer].of(row), counters[kBlock].of(row), counters[kToken].of(row),
            counters[kHead].of(row)};
  }

  // False if the row is skipped. `entries(pair, found)` replaces those of `found` that have a list.
  template <class Entries>
  KV_HD bool find(HeadIndex row, Entries entries, RowPair& found) const {
    const uint32_t layer = row.layer, pair = first_pair + row.block, token = row.token, head = row.head;
    int32_t ids[kNumLists] = {0, 0, INT32_MAX};
    entries(pair, ids);
    found.zeros = ids[kSrc] < 0;
    if (ids[kDst] < 0 || (found.zeros && !zero_missing) || int32_t(token) >= ids[kTokenCounts] ||
        (skip_equal_ids && ids[kSrc] == ids[kDst])) {
      return false;
    }
    auto place = [&](Role side) {
      HeadIndex index{layer, by_pair[side] ? pair - first_pairs[side] : uint32_t(ids[side]), token, head};
      if (by_token && !by_pair[side]) index.token = block_sizes[side].take_digit(index.block);
      return index;
    };
    if (found.zeros) ids[kSrc] = 0;
    found.sides[kSrc] = place(kSrc);
    found.sides[kDst] = place(kDst);
    return true;
  }
};

// The loops that cover a move's rows: one, unless they are more than a kernel counts.
std::vector<RowLoop> row_loops(const Move& move);

// A span as code that takes any layout sees it. A `dim` counts from the span's start.
struct SpanView {
  struct Source {
    NumberView view;
    int64_t shift, end;  // what turns a dim into its own, and the dim past its last
  };

  NumberView dst;
  int64_t dst_first, width;
  bool unchanged;
  int num_sources;
  Source sources[kMaxMembers];
};

template <class ViewOf>
void describe_span(const RowCopy& rows, const Span& span, ViewOf view_of, SpanView& view) {
  view.dst = number_view(rows.cache_of(kDst, span, span.dst), span.part, view_of);
  view.dst_first = span.dst.first;
  view.unchanged = span.unchanged;
  view.width = view.num_sources = 0;
  for (const Stretch& source : span.sources) {
    view.sources[view.num_sources++] = {number_view(rows.cache_of(kSrc, span, source), span.part, view_of),
                                        source.first - view.width, view.width + source.count};
    view.width += source.count;
  }
}

}  // namespace kv
