// Finds the keys or the values of a panel (panels.h) in a move.
#pragma once

#include "copy/cuda/panels.h"

namespace kv::cuda {

struct PanelPart {
  // Once named, its axes are a layer, a pair, a token and a head, in the order of AxisName.
  Move move;
  int64_t width = 1;
  PanelSide sides[2] = {};

  bool has_sheets() const {
    return sides[kSrc].order != PanelSide::kRows || sides[kDst].order != PanelSide::kRows;
  }

  // Whether its pairs are single tokens of its sheets. Ask before the axes are named.
  bool has_slots() const;
};

// These two steps work on `part.move`, and return false if a panel can't take it. The first takes a row's
// axes out of it, and finds the order of each side. The second names its other axes.
bool find_panel_rows(PanelPart& part);
bool name_panel_axes(PanelPart& part, bool has_slots);

}  // namespace kv::cuda
