// Divides a move into the groups, turns and units of params.h.
#pragma once

#include <functional>

#include "copy/cuda/batch.h"

namespace kv::cuda {

// A plan whose axes count a kernel's items: first the short axes, then the long one, then the outer ones.
struct ThreadMap {
  Plan plan;
  int num_short;
  int group_bits;
  int along_bits;       // the bits of a member's number that count along the long axis
  int64_t chunk_items;  // of the long axis, in one unit
  int32_t end_pair;     // where a patch of pairs runs past the lists' end
  bool batched;         // a unit is a line of batch.h, and has no group of its own
  Vectors vectors;      // all zero unless the items are vectors

  const MoveAxis& long_axis() const { return plan.move.axes[num_short]; }
  int64_t num_chunks() const { return ceil_div(long_axis().size, chunk_items); }
  double num_units() const;

  // For a batched map: the bytes of a source's item, and whether each row or run is adjacent items of one
  // load.
  int item_bytes() const;
  bool reads_whole_rows() const;
  // And whether a line is a whole run, which may end inside a sector whose rest only another pair writes.
  bool writes_parts_of_sectors() const;
};

// The bits that an axis of this size takes.
inline int bits_for(int64_t size) { return size <= 1 ? 0 : 64 - __builtin_clzll(size - 1); }

// Emits the thread maps of a move: one, unless it is too large for a kernel's 32-bit counters or has too many
// axes. `bounded` says that few SMs will run it.
void map_threads(const Move& move, bool bounded, const std::function<void(const ThreadMap&)>& emit);

// How a CTA's threads share the lines of a batched map.
Batch batch_of(const ThreadMap& map, bool bounded);

// Whether two byte moves differ only in where they start, so that they can be pieces of one launch.
bool same_shape(const ThreadMap& a, const ThreadMap& b);

}  // namespace kv::cuda
