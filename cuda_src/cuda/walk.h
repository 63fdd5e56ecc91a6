// A plan as the copy kernels take it.
//
// The innermost axes make a row of items. A row is cut into chunks, and a unit is one chunk of one row of one
// piece. A group of 2^lane_bits neighbouring threads takes a unit: each finds the row's addresses, then moves
// items lane, lane + lanes, ... of the chunk. Pieces are moves of one shape that share a launch (the ranks of
// a reshard); they alternate fastest, so that the heads of one token are read at the same time.
#pragma once

#include "core/divisor.h"
#include "core/launch.h"
#include "plan/move.h"

namespace kv::cuda {

constexpr int kMaxInnerAxes = 4;
constexpr int kMaxOuterAxes = 6;
// Up to this many host ids travel in the kernel's parameters, which saves an upload.
constexpr int kMaxInlineIds = 128;
// A bounded launch puts one such CTA on each of its SMs.
constexpr int kMaxCtaThreads = 1024;

template <int kRoles>
struct Walk {
  static constexpr int kMaxPieces = kRoles == 2 ? 8 : 1;

  struct Inner {
    Divisor size;
    int32_t tokens;
    int32_t bytes[kRoles];
  };
  struct Outer {
    Divisor size;
    int32_t pairs, tokens;
    int32_t entries[kRoles];
    int64_t bytes[kRoles];
  };
  struct Place {
    Divisor base;
    int32_t entries;
    int64_t bytes;
  };
  struct IdList {
    enum Form : uint8_t { kAbsent, kInline, kInt32, kInt64 } form;
    uint8_t fault_kind;
    int32_t limit;
    int64_t stride;
  };
  struct Piece {
    int64_t origins[kRoles];
    char* const* tables[kRoles];  // null where the origin is an address
    int64_t lists[kNumLists];     // an address, or an index into inline_ids
  };

  uint32_t num_units, row_items;
  int lane_bits, num_inner, num_outer;
  int32_t first_pair, first_token;
  bool zero_missing, skip_equal_ids;
  uint8_t num_digits[kRoles];
  bool ids_pick_array[kRoles];
  Divisor num_pieces, chunks_per_row;
  FaultSink faults;
  IdList lists[kNumLists];
  Inner inner[kMaxInnerAxes];
  Outer outer[kMaxOuterAxes];
  Place digits[kRoles][kMaxDigits];
  Piece pieces[kMaxPieces];
  int32_t inline_ids[kMaxInlineIds];
};

struct Tiling {
  int element_bytes;
  int64_t strides[2];
};

struct Conversion {
  Work work;
  DType types[2];
  float scales[2];
  bool has_scales[2];
  bool vectors;
};

struct WalkGrid {
  unsigned ctas, threads;
};

// Items that a thread keeps in flight.
int run_items(int width_bytes);
constexpr int kConvertItems = 4;

void launch_runs(const Launch& launch, WalkGrid grid, const Walk<2>& walk, int width_bytes);
void launch_tiles(const Launch& launch, WalkGrid grid, const Walk<2>& walk, const Tiling& tiling);
void launch_convert(const Launch& launch, WalkGrid grid, const Walk<4>& walk, const Conversion& conversion);
void launch_quantise(const Launch& launch, WalkGrid grid, const Walk<4>& walk, const Conversion& conversion);

}  // namespace kv::cuda
