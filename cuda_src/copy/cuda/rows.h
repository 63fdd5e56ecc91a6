// A RowCopy as its kernels take it.
#pragma once

#include "copy/cuda/copy.h"
#include "copy/cuda/params.h"
#include "copy/plan/row_loop.h"

namespace kv::cuda {

// The loop over the rows, and the lists that it looks up.
struct RowParams {
  struct List {
    IndexArray<1> array;  // without an address, the entries are in inline_ids from `first_inline` on
    int32_t first_inline;
    int32_t high;  // the largest entry that is valid
    FaultKind kind;
    bool present;
  };

  RowLoop loop;
  List lists[kNumLists];
  FaultSink faults;
  int32_t inline_ids[kMaxInlineIds];

#ifdef __CUDACC__
  __device__ __forceinline__ bool find(uint32_t row, RowPair& found) const {
    return row < loop.num_rows && find(loop.spell(row), found);
  }

  __device__ __forceinline__ bool find(HeadIndex row, RowPair& found) const {
    auto entries = [&](uint32_t pair, int32_t (&checked)[kNumLists]) {
      FetchedIndex fetched[kNumLists];
#pragma unroll
      for (int index = 0; index < kNumLists; ++index) {
        const List& list = lists[index];
        if (list.present && !list.array.data) fetched[index].low = inline_ids[list.first_inline + pair];
        if (list.array.data) fetch_constant(list.array, list.array.at(pair), fetched[index]);
      }
#pragma unroll
      for (int index = 0; index < kNumLists; ++index) {
        const List& list = lists[index];
        if (!list.present) continue;
        const int64_t given = list.array.value_of(fetched[index]);
        checked[index] = index == kTokenCounts ? int32_t(faults.clamped(list.kind, given, -1, list.high))
                                               : faults.checked(list.kind, given, list.high + int64_t{1});
      }
    };
    return loop.find(row, entries, found);
  }
#endif
};

// Fills in all but the loop.
void describe_lists(Launch& launch, const Move& move, HostIds& ids, RowParams& params);

// An item is what a thread converts at once: one 16-byte vector of a 16-bit destination, or two of a 16-bit
// source if the destination is narrower.
KV_HD constexpr int item_numbers(int dst_bits) { return dst_bits <= 8 ? 16 : 8; }

// The items that a thread keeps in flight.
KV_HD constexpr int row_turns(int src_bits, int dst_bits) {
  const int item_bytes = item_numbers(dst_bits) * src_bits / 8;
  return item_bytes >= 64 ? 1 : item_bytes >= 32 ? 2 : 4;
}

// A 16-bit side needs few, and then gains by the warps that fit.
KV_HD constexpr int row_registers(int src_bits, int dst_bits) {
  return src_bits == 16 || dst_bits == 16 ? 48 : 64;
}

// A kernel converts between its own two widths, and between these: those of a record's unquantised tail.
KV_HD constexpr int tail_bits(int bits) { return bits <= 8 ? 16 : bits; }

// Rows whose addresses are linear in their layer, block, token and head.
struct LinearRows {
  char* const* table;  // null where `origin` is an address
  int64_t origin;
  int64_t bytes[kDim];
  int32_t entries[kDim];
};

// A span with one source, whose items are contiguous and aligned on both sides.
struct VectorSpan {
  LinearRows numbers[2], scales[2];
  StaticScales static_scales[2];
  Format formats[2];
  ScaleFinder finder;
  // The source's scale of item i is number (first_src_item + i) / src_group_items of its row.
  FastDivmod src_group_items;
  uint32_t first_src_item;
  // A row has `row_places` places. Each of the destination's groups takes 2^lane_bits of them, of which the
  // first `group_items` have an item.
  FastDivmod row_places;
  uint32_t lane_bits, group_items;
  // A team has a thread for each of a line's places, or if those are too many the CTA is one team.
  uint32_t line_places, teams;
  FastDivmod team_threads;
  int32_t row_bytes[2], row_scale_bytes[2];  // within a line
  int32_t spare_start, spare_bytes;          // from the destination's scales
  bool is_tail, unchanged;
  bool divides_in_halves;  // see quantise_e2m1_in_halves()
  // From `first_cta` on, a stripe's CTAs take `cta_lines` each of this span.
  uint32_t first_cta, cta_lines[2];
};

// A line is some rows at fixed steps from one looked-up place. A CTA takes a batch of lines of one span, and
// neighbouring CTAs take a stripe: the same lines of all spans.
struct VectorSpans {
  static constexpr int kMaxSpans = 4;
  static constexpr int kLineBytes = 48;  // of shared memory

  FastDivmod stripe_ctas;
  uint32_t line_rows, num_batches;
  // The stripes after the whole ones are short, so that a launch ends on all SMs at once. Counts of lines are
  // for a whole stripe and for a short one.
  uint32_t whole_stripes, stripe_lines[2];
  VectorSpan spans[kMaxSpans];  // those that are not used start past the stripe's CTAs
};

// One layer's tokens, between plain arrays of 16 bits and the slots of a narrower cache. Nothing but a slot
// is looked up. The CTAs along y are the parts, and a thread's number spells its token, its head and its
// lane.
struct TokenSpans {
  // Plain arrays have a block for each token.
  struct Rows {
    int64_t origin;
    uint32_t block_bytes, token_bytes, head_bytes, turn_bytes;
  };

  // A lane takes a few of a row's places, and one of its tail, so that a record is moved at one time.
  struct Part {
    FastDivmod lanes;
    uint32_t tail_places;
    Rows numbers[2], scales, tails[2];
    DType tail_types[2];
    VectorSpan span;
  };

  IndexArray<1> slots;
  uint32_t num_slots, num_tokens;
  FastDivmod block_size, heads;
  FaultSink faults;
  Part parts[2];
};

// Fills in the parts. False, with nothing launched, if the spans don't make any.
bool launch_row_tokens(const Launch& launch, TokenSpans& tokens, const VectorSpan* spans, int num_spans,
                       int src_bits, int dst_bits);
void launch_row_vectors(const Launch& launch, CopyGrid grid, const RowParams& params,
                        const VectorSpans& spans, int src_bits, int dst_bits);
void launch_row_scalars(const Launch& launch, CopyGrid grid, const RowParams& params, const SpanView& span);

}  // namespace kv::cuda
