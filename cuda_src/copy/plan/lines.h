// Visits a move's items from the host: for the CPU back end, the copy engines and regions.
#pragma once

#include "copy/plan/move.h"

namespace kv {

// `count` items, evenly spaced along the first visited axis.
struct Line {
  char* at[kNumRoles];
  int64_t strides[kNumRoles];
  int64_t entries[2];  // which array of each side
  int64_t count;
  bool zeros;  // there is no source
};

inline char* address_in(const Operand& operand, Step at) {
  int64_t base = operand.storage ? reinterpret_cast<int64_t>(operand.storage->arrays[at.entries]) : 0;
  return reinterpret_cast<char*>(base + at.bytes);
}

inline int64_t count_items(const Move& move, int first_axis) {
  int64_t count = 1;
  for (int axis = first_axis; axis < move.axes.size(); ++axis) count *= move.axes[axis].size;
  return count;
}

// Calls visit(line) for items [begin, end) of the axes from `first_axis` on, leaving out skipped pairs and
// tokens. The move's ids must be on the host, in `host_ids`.
template <class Visit>
void for_each_line(const Move& move, const int32_t* host_ids, int first_axis, int64_t begin, int64_t end,
                   Visit visit) {
  const int num_roles = move.num_roles(), num_axes = move.axes.size() - first_axis;
  const MoveAxis* axes = move.axes.begin() + first_axis;
  const bool in_lines = num_axes > 0 && axes[0].is_plain();
  int64_t counters[kMaxMoveAxes];
  for (int64_t axis = 0, rest = begin; axis < num_axes; rest /= axes[axis++].size)
    counters[axis] = rest % axes[axis].size;
  Line line{};
  for (int role = 0; in_lines && role < num_roles; ++role) line.strides[role] = axes[0].steps[role].bytes;

  while (begin < end) {
    int64_t length = in_lines ? std::min(end - begin, axes[0].size - counters[0]) : 1;
    int64_t pair = move.first_pair, token = move.first_token;
    for (int axis = 0; axis < num_axes; ++axis) {
      pair += counters[axis] * axes[axis].pairs;
      token += counters[axis] * axes[axis].tokens;
    }
    auto listed = [&](List list, int64_t otherwise) {
      const Ids& ids = move.lists[list];
      return ids.place == Ids::kAbsent ? otherwise : host_ids[ids.first_host_id + pair];
    };
    int64_t ids[2] = {listed(kSrcIds, 0), listed(kDstIds, 0)},
            tokens_left = listed(kTokenCounts, INT32_MAX) - token;
    line.zeros = ids[kSrc] < 0;
    if (tokens_left > 0 && ids[kDst] >= 0 && (!line.zeros || move.zero_missing) &&
        !(move.skip_equal_ids && ids[kSrc] == ids[kDst])) {
      for (int role = 0; role < num_roles; ++role) {
        const Operand& operand = move.operands[role];
        if (!operand.present || ids[role & 1] < 0) continue;
        Step at = operand.origin;
        for (int axis = 0; axis < num_axes; ++axis) at = at + axes[axis].steps[role] * counters[axis];
        uint32_t rest = uint32_t(ids[role & 1]);
        for (const Digit& digit : operand.digits) {
          at = at + digit.step * (rest % uint32_t(digit.base));
          rest /= uint32_t(digit.base);
        }
        line.at[role] = address_in(operand, at);
        if (role < 2) line.entries[role] = at.entries;
      }
      line.count =
          in_lines && axes[0].tokens ? std::min(length, ceil_div(tokens_left, axes[0].tokens)) : length;
      visit(line);
    }
    begin += length;
    for (int64_t axis = 0, carry = length; axis < num_axes && (counters[axis] += carry) == axes[axis].size;
         carry = 1) {
      counters[axis++] = 0;
    }
  }
}

}  // namespace kv
