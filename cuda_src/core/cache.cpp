#include "core/cache.h"

#include <algorithm>
#include <type_traits>

namespace kv {

bool Axis::operator==(const Axis& other) const {
  return size == other.size && step == other.step && split == other.split && outer_step == other.outer_step &&
         first == other.first && pace == other.pace;
}

Axis make_axis(int64_t outer_size, Step outer_step, int64_t inner_size, Step inner_step) {
  int64_t size = outer_size * inner_size;
  if (size <= 1) return {size};
  if (inner_size == 1) return {size, outer_step};
  if (outer_size == 1 || outer_step == inner_step * inner_size) return {size, inner_step};
  return {size, inner_step, inner_size, outer_step};
}

void Part::select(AxisName name, int64_t start, int64_t pace, int64_t count) {
  Axis& axis = axes[name];
  if (count == 0) {
    axis = {0};
    return;
  }
  int64_t first = axis.first + start * axis.pace, last = first + (count - 1) * pace * axis.pace;
  if (axis.split == 0 || first / axis.split == last / axis.split || pace * axis.pace % axis.split == 0) {
    origin = origin + axis.offset(start);
    axis = count == 1 ? Axis{} : Axis{count, axis.offset(start + pace) - axis.offset(start)};
  } else {
    axis.size = count;
    axis.first = first;
    axis.pace *= pace;
  }
}

bool Part::same_axes(const Part& other) const {
  static_assert(std::has_unique_object_representations_v<Axis>);
  return memcmp(axes, other.axes, sizeof axes) == 0;
}

bool Part::same_memory(const Part& other) const {
  return origin == other.origin && same_axes(other) &&
         (storage == other.storage || (storage && other.storage && storage->arrays == other.storage->arrays));
}

PartView host_view(const Part& whole, int64_t layer) {
  Part part = whole;
  part.select(kLayer, layer, 1, 1);
  PartView view{nullptr, part.origin};
  std::copy_n(part.axes, kNumAxes, view.axes);
  if (!part.storage) return view;
  auto crosses_arrays = [](const Axis& axis) { return axis.step.entries || axis.outer_step.entries; };
  if (std::any_of(part.axes, part.axes + kNumAxes, crosses_arrays)) {
    view.table = part.storage->arrays.data();
  } else {
    view.origin = {reinterpret_cast<int64_t>(part.address({0, 0})), 0};
  }
  return view;
}

void Cache::select(AxisName axis, int64_t start, int64_t pace, int64_t count) {
  for (int part = 0; part < num_parts; ++part) {
    parts[part].select(axis, start, pace, count);
    if (format.has_scale_arrays()) scales[part].select(axis, start, pace, count);
  }
}

bool Cache::same_memory(const Cache& other) const {
  if (num_parts != other.num_parts || device != other.device) return false;
  for (int part = 0; part < num_parts; ++part) {
    if (!parts[part].same_memory(other.parts[part])) return false;
  }
  return true;
}

float Cache::static_scale(int part, int64_t layer, int64_t head) const {
  if (!format.has_head_scales()) return format.scale;
  const Part& table = scales[part];
  Step at = table.origin + table.axes[kLayer].offset(layer) + table.axes[kHead].offset(head);
  return table.storage->constants[at.bytes / sizeof(float)];
}

}  // namespace kv
