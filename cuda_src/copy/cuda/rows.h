// A RowCopy as its kernels take it.
#pragma once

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
    auto entries = [&](uint32_t pair, int32_t (&checked)[kNumLists]) {
      int64_t given[kNumLists] = {};
#pragma unroll
      for (int index = 0; index < kNumLists; ++index) {
        const List& list = lists[index];
        if (list.present && list.array.data) given[index] = list.array.load_constant_at(list.array.at(pair));
        if (list.present && !list.array.data) given[index] = inline_ids[list.first_inline + pair];
      }
#pragma unroll
      for (int index = 0; index < kNumLists; ++index) {
        const List& list = lists[index];
        if (!list.present) continue;
        checked[index] = index == kTokenCounts
                             ? int32_t(faults.clamped(list.kind, given[index], -1, list.high))
                             : faults.checked(list.kind, given[index], list.high + int64_t{1});
      }
    };
    return row < loop.num_rows && loop.find(row, entries, found);
  }
#endif
};

// With more, a thread's items would not fit its registers.
constexpr unsigned kMaxRowThreads = 768;

// An item is what a thread converts at once: one 16-byte vector of a 16-bit destination, or two of a 16-bit
// source if the destination is narrower.
KV_HD constexpr int item_numbers(int dst_bits) { return dst_bits <= 8 ? 16 : 8; }

// The items that a thread keeps in flight.
KV_HD constexpr int row_turns(int src_bits, int dst_bits) {
  const int item_bytes = item_numbers(dst_bits) * src_bits / 8;
  return item_bytes >= 64 ? 2 : item_bytes <= 8 && dst_bits > 8 ? 8 : 4;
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
  // The source's scale of item i is number (first_src_item + i) / src_group_items of its row.
  FastDivmod src_group_items;
  uint32_t first_src_item;
  // A row has `places` threads. Each of the destination's groups takes 2^lane_bits of them, of which the
  // first `group_items` have an item.
  FastDivmod places;
  uint32_t lane_bits, group_items;
  int32_t spare_start, spare_bytes;  // from the destination's scales
  bool is_tail, unchanged;
};

// A CTA takes the same `rows` rows of each span.
struct VectorSpans {
  static constexpr int kMaxSpans = 4;
  static constexpr int kRowBytes = 40;  // of shared memory, for each span

  FastDivmod rows;
  uint32_t count, num_batches;
  VectorSpan spans[kMaxSpans];
};

void launch_row_vectors(const Launch& launch, CopyGrid grid, const RowParams& params,
                        const VectorSpans& spans, int src_bits, int dst_bits);
void launch_row_scalars(const Launch& launch, CopyGrid grid, const RowParams& params, const SpanView& span);

}  // namespace kv::cuda
