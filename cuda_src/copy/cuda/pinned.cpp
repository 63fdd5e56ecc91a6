#include "copy/cuda/copy.h"
#include "runtime/residence.h"

namespace kv::cuda {

bool is_pinned(const Move& move, int role, std::vector<const char*>* seams) {
  const Operand& operand = move.operands[role];
  if (operand.inline_scales && !is_pinned(*operand.inline_scales, seams)) return false;
  if (operand.storage) return is_pinned(*operand.storage, seams);
  // Without a storage there are one or two plain arrays: keys and values, a step of their axis apart.
  int64_t begin = operand.origin.bytes, end = begin + move.element_bytes(role), gap = 0;
  for (const MoveAxis& axis : move.axes) {
    if (axis.joins_parts)
      gap = axis.steps[role].bytes;
    else
      (axis.steps[role].bytes < 0 ? begin : end) += axis.steps[role].bytes * (axis.size - 1);
  }
  for (const Digit& digit : operand.digits)
    (digit.step.bytes < 0 ? begin : end) += digit.step.bytes * (digit.base - 1);
  auto pinned = [&](int64_t shift) {
    return is_pinned(reinterpret_cast<const char*>(begin + shift), reinterpret_cast<const char*>(end + shift),
                     seams);
  };
  return pinned(0) && (!gap || pinned(gap));
}

bool is_pinned(const Cache& cache) {
  bool pinned = true;
  cache.for_each_array([&](const Part& part, int itemsize) {
    if (part.storage) {
      pinned = pinned && is_pinned(*part.storage);
      return;
    }
    const char *begin = part.address({0, 0}), *end = begin + itemsize;
    for (const Axis& axis : part.axes)
      (axis.step.bytes < 0 ? begin : end) += axis.step.bytes * (axis.size - 1);
    pinned = pinned && is_pinned(begin, end);
  });
  return pinned;
}

}  // namespace kv::cuda
