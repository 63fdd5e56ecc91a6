#include "copy/plan/move.h"

namespace kv {

MoveAxis MoveAxis::coarsened(int64_t count) const {
  MoveAxis coarse = *this;
  coarse.size = size / count;
  for (Step& step : coarse.steps) step = step * count;
  coarse.pairs *= count;
  coarse.tokens *= count;
  return coarse;
}

int64_t Move::count() const {
  int64_t count = 1;
  for (const MoveAxis& axis : axes) count *= axis.size;
  return count;
}

void Move::slice(int index, int64_t start, int64_t size) {
  MoveAxis& axis = axes[index];
  for (int role = 0; role < kNumRoles; ++role) {
    operands[role].origin = operands[role].origin + axis.steps[role] * start;
  }
  first_pair += axis.pairs * start;
  first_token += axis.tokens * start;
  axis.size = size;
}

void Move::drop_unit_axes() {
  auto end = std::remove_if(axes.begin(), axes.end(), [](const MoveAxis& axis) { return axis.size == 1; });
  axes.truncate(int(end - axes.begin()));
}

uint64_t Move::distance(const MoveAxis& axis, Role role) const {
  const auto& digits = operands[role].digits;
  return (axis.pairs && digits.size() ? digits[0].step : axis.steps[role]).distance();
}

void Move::sort_axes(Role lead) {
  uint64_t keys[kMaxMoveAxes];
  for (int from = 0; from < axes.size(); ++from) {
    uint64_t key = distance(axes[from], lead);
    int to = from;
    for (; to > 0 && keys[to - 1] > key; --to) keys[to] = keys[to - 1];
    keys[to] = key;
    if (to != from) axes.move_to(from, to);
  }
}

Move move_between(const View& src, const View& dst) {
  Move move;
  move.formats[kSrc] = move.formats[kDst] = Format::plain(src.dtype, src.itemsize);
  for (Role role : {kSrc, kDst}) {
    const View& view = role == kSrc ? src : dst;
    move.operands[role].present = true;
    move.operands[role].device = view.device;
    move.operands[role].origin = {reinterpret_cast<int64_t>(view.data), 0};
  }
  for (int axis = src.ndim - 1; axis >= 0; --axis) {
    if (src.shape[axis] != 1)
      move.axes.push_back({src.shape[axis], {{src.strides[axis]}, {dst.strides[axis]}}});
  }
  return move;
}

}  // namespace kv
