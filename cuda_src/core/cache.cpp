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
  if (layer != kAllLayers) part.select(kLayer, layer, 1, 1);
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

void Cache::join(const Cache& other) {
  const int64_t total = (joined.empty() ? 0 : width(0)) + other.width(0);
  for (int index = 0; index < other.num_members(0); ++index) joined.push_back(other.member(0, index));
  format = Format::plain(kJoined, 1);
  device = other.device;
  for (int axis = 0; axis < kNumAxes; ++axis)
    parts[0].axes[axis] = {axis == kDim ? total : other.parts[0].axes[axis].size};
}

int64_t Cache::token_bytes() const {
  int64_t bytes = 0;
  for (int part = 0; part < num_parts; ++part) {
    for (int index = 0; index < num_members(part); ++index) {
      const Cache& own = member(part, index);
      bytes += own.parts[part].axes[kDim].size * own.format.itemsize;
      if (own.format.has_token_scales())
        bytes += own.scales[part].axes[kDim].size * scale_bytes_of(own.format.scale_dtype) + own.spare_bytes;
    }
  }
  return bytes * size(kLayer) * size(kHead);
}

void Cache::select(AxisName axis, int64_t start, int64_t pace, int64_t count) {
  for (int part = 0; part < num_parts; ++part) {
    parts[part].select(axis, start, pace, count);
    if (format.has_scale_arrays()) scales[part].select(axis, start, pace, count);
  }
  for (Part& table : scales_of_scales) table.select(axis, start, pace, count);
  for (Cache& member : joined) member.select(axis, start, pace, count);
}

bool Cache::same_memory(const Cache& other) const {
  if (num_parts != other.num_parts || device != other.device) return false;
  for (int part = 0; part < num_parts; ++part) {
    if (!parts[part].same_memory(other.parts[part])) return false;
  }
  return std::equal(joined.begin(), joined.end(), other.joined.begin(), other.joined.end(),
                    [](const Cache& ours, const Cache& theirs) { return ours.same_memory(theirs); });
}

float Cache::static_scale(int part, int64_t layer, int64_t head) const {
  if (!static_scales(part)) return format.scale;
  const Part& table = *static_scales(part);
  Step at = table.origin + table.axes[kLayer].offset(layer) + table.axes[kHead].offset(head);
  return table.storage->constants[at.bytes / sizeof(float)];
}

}  // namespace kv
