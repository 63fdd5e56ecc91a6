// Copies to and from split keys, and any cache whose blocks have their tokens inside their dims.
//
// A panel is some tokens of a few heads, and a CTA moves its keys, its values or both in turn. A line is one
// token of it. Each thread has the same eight dims of eight lines in its registers, and so a warp reaches a
// side of plain rows in that side's order. Any other side passes through an image of its bytes in shared
// memory (panel_image.cuh).
#pragma once

#include "copy/cuda/rows.h"

namespace kv::cuda {

constexpr int kChunkBytes = 16;

// The arrays of a part, which are its keys or its values. Only a side of 8 bits can have scales.
constexpr int kPanelScales = 2, kPanelArrays = 3;

// One side of a part. Unless it has rows, each head of a block is one run of bytes: a sheet.
struct PanelSide {
  enum Order : int32_t {
    kRows,     // dim is innermost
    kPieces,   // "dim token dim", with a chunk innermost
    kColumns,  // "dim token"
  };

  Order order;
  uint32_t token_bytes, swizzle_shift, image_start;
  FastDivmod sheet_lines, sheet_threads;
  uint32_t sheet_bytes;
};

struct PanelShape {
  uint32_t num_parts, num_panels;
  bool parts_apart;                 // the keys and the values have a CTA each
  FastDivmod lines, heads, places;  // a row has a place for each vector
  uint32_t rows, busy_threads, threads;
  // Shared memory holds the lines' addresses, and then from these bytes on: the scales that are given, the
  // rows' dividers, and each vector's largest magnitude. The images come last.
  uint32_t scales_start, dividers_start, largest_start, shared_bytes;
  // A line's number spells its token and its pair. A panel's spells its heads, and then its layer and its
  // pairs in either order.
  FastDivmod pair_lines, head_panels, middle_panels;
  uint32_t panel_pairs, num_pairs;
  bool layers_are_near;

  KV_HD uint32_t odd_places() const { return places.value | 1; }  // a stride free of bank conflicts
};

struct Panels {
  Overlap overlap;
  PanelShape shape;
  PanelSide sides[2][2];  // for each part
  LinearRows arrays[2][kPanelArrays];
  Conversion conversion;
  RowParams ids;  // its loop has no counters
};

// Plans the first of some moves as panels, and with it the second if that has its values. Returns how many
// moves that covers, which may be 0. `overlap` is left to the caller.
int plan_panels(Launch& launch, const Move* moves, size_t count, HostIds& ids, Panels& panels);

void launch_panels(const Launch& launch, const Panels& panels);

}  // namespace kv::cuda
