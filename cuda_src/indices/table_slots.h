// The slots of a batch's positions, as both back ends see them.
#pragma once

#include "core/fast_divmod.h"
#include "core/index_array.h"

namespace kv {

struct SlotsJob {
  View block_table, positions, rows;
  bool has_rows;
  int64_t block_size;
  View slots;
};

struct SlotsPlan {
  IndexArray<2> block_table;
  IndexArray<2> positions, slots;  // [n, k]
  IndexArray<1> rows;              // its data is null without any
  FastDivmod block_size, columns;  // k
  uint32_t count;                  // n * k
  int64_t row_limit, position_limit, block_limit;

  explicit SlotsPlan(const SlotsJob& job);

  KV_HD int64_t row_of(uint32_t entry) const { return rows.data ? rows.load(entry) : entry; }

  // Finds and stores one slot. `checked(kind, index, limit)` gives the index if it is in [0, limit), else -1.
  template <class Checked>
  KV_HD void fill(uint32_t item, Checked checked) const {
    const uint32_t column = columns.take_digit(item);
    const int64_t any_row = row_of(item), any_position = positions.load(item, column);
    const int32_t row = checked(kBadRow, any_row, row_limit);
    const int32_t position = checked(kBadPosition, any_position, position_limit);
    int64_t slot = -1;
    if (row >= 0 && position >= 0) {
      uint32_t place = uint32_t(position);
      const uint32_t token = block_size.take_digit(place);
      const int32_t block = checked(kBadBlockId, block_table.load(row, place), block_limit);
      if (block >= 0) slot = int64_t(block) * block_size.value + token;
    }
    slots.store_in_own_type(slot, item, column);
  }
};

}  // namespace kv
