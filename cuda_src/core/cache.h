// A KV cache as native code sees it: for keys and for values, a map from five indices to an address.
#pragma once

#include <atomic>
#include <cstdlib>
#include <memory>
#include <vector>

#include "core/format.h"
#include "core/view.h"

namespace kv {

// A distance in a cache: some entries along its list of arrays, and some bytes within an array.
struct Step {
  int64_t bytes, entries;

  KV_HD Step operator+(Step other) const { return {bytes + other.bytes, entries + other.entries}; }
  KV_HD Step operator-(Step other) const { return {bytes - other.bytes, entries - other.entries}; }
  KV_HD Step operator*(int64_t count) const { return {bytes * count, entries * count}; }
  KV_HD bool operator==(Step other) const { return bytes == other.bytes && entries == other.entries; }
  KV_HD bool operator!=(Step other) const { return !(*this == other); }

  // For putting axes in memory order. Other arrays count as farthest, and then a broadcast.
  uint64_t distance() const {
    if (entries) return (uint64_t{1} << 63) + std::abs(entries);
    return bytes ? std::abs(bytes) : UINT64_MAX;
  }
};

enum AxisName : int { kLayer, kBlock, kToken, kHead, kDim, kNumAxes };

// One logical axis. Most are linear: index i lies i * step away.
//
// An axis that a layout names twice is split: index i has position first + i * pace, whose digits in base
// `split` count `outer_step` and `step`. Only a selection from a split axis changes `first` and `pace`.
struct Axis {
  int64_t size = 1;
  Step step = {0, 0};
  int64_t split = 0;
  Step outer_step = {0, 0};
  int64_t first = 0, pace = 1;

  KV_HD Step offset(int64_t index) const {
    if (split == 0) return step * index;
    uint32_t position = uint32_t(first + index * pace), base = uint32_t(split);
    return outer_step * (position / base) + step * (position % base);
  }

  // Whether index i lies i * step.bytes away, in the same array.
  KV_HD bool is_strided() const { return split == 0 && step.entries == 0; }

  bool operator==(const Axis& other) const;
};

// Builds an axis from its outer and inner part, as a linear one wherever it is.
Axis make_axis(int64_t outer_size, Step outer_step, int64_t inner_size, Step inner_step);

// What a back end remembers about a Storage: device copies of its tables, and whether it is pinned.
struct Residence {
  virtual ~Residence() = default;
};

// The arrays under a cache, which share shape and strides; or a cache's static scales.
struct Storage {
  std::vector<char*> arrays;                  // the address of each one's first element
  int64_t lowest_offset = 0, end_offset = 0;  // the bytes that an array spans, from that address
  int64_t address_bits = 0;                   // the addresses ORed together, for their alignment
  int device = kHost;
  bool always_pinned = false;    // the library allocated it so, and it needs no checks
  std::vector<float> constants;  // if not empty, the one array is this, and each GPU gets its own copy
  mutable std::atomic<Residence*> residence{nullptr};

  ~Storage() { delete residence.load(); }
};

// Keys, values, or the scales of either.
struct Part {
  const Storage* storage = nullptr;  // null for a lone array, whose address is origin.bytes
  Step origin = {0, 0};
  Axis axes[kNumAxes];

  // Where an offset from the origin lies, for a part whose arrays the caller can address.
  char* address(Step offset) const {
    Step at = origin + offset;
    return reinterpret_cast<char*>((storage ? reinterpret_cast<int64_t>(storage->arrays[at.entries]) : 0) +
                                   at.bytes);
  }

  // Keeps `count` indices of an axis, from `start` on and `pace` apart.
  void select(AxisName axis, int64_t start, int64_t pace, int64_t count);
  bool same_axes(const Part& other) const;
  bool same_memory(const Part& other) const;
};

// A Part that a kernel can follow.
struct PartView {
  char* const* table;  // null where all of the part lies in one array; origin.bytes is then an address
  Step origin;
  Axis axes[kNumAxes];

  KV_HD char* address(Step offset) const {
    Step at = origin + offset;
    return reinterpret_cast<char*>((table ? reinterpret_cast<int64_t>(table[at.entries]) : 0) + at.bytes);
  }

  // In a view of one layer.
  KV_HD char* address(int64_t block, int64_t token, int64_t head, int64_t dim) const {
    return address(axes[kBlock].offset(block) + axes[kToken].offset(token) + axes[kHead].offset(head) +
                   axes[kDim].offset(dim));
  }
};

constexpr int64_t kAllLayers = -1;

// One layer of a part or all, for host code. runtime/residence.h has the same for kernels.
PartView host_view(const Part& part, int64_t layer);

// The most caches that are joined into one.
constexpr int kMaxMembers = 8;

struct Cache {
  int num_parts = 1;  // 2 with values
  Part parts[2];      // their dim counts elements
  Format format;
  int device = kHost;
  Part scales[2];  // where the format has scale arrays; the dim counts a head's groups
  // For each part, the static scales of e4m3 token scales, unless format.scale serves all.
  std::vector<Part> scales_of_scales;
  int spare_bytes = 0;  // that follow a head's token scales, and are written as 0
  // Caches without values, whose keys end to end are this one's. Of parts[0], only the sizes then count.
  std::vector<Cache> joined;

  int64_t size(AxisName axis) const { return axis == kDim ? width(0) : parts[0].axes[axis].size; }
  int64_t num_slots() const { return size(kBlock) * size(kToken); }

  // In numbers.
  int64_t width(int part) const { return parts[part].axes[kDim].size << format.is_packed(); }
  int64_t scale_group(int part) const { return width(part) / scales[part].axes[kDim].size; }

  // The caches that hold a part: those that are joined, or this one.
  int num_members(int part) const { return part == 0 && !joined.empty() ? int(joined.size()) : 1; }
  const Cache& member(int part, int index) const {
    return part == 0 && !joined.empty() ? joined[index] : *this;
  }

  // Appends another cache's keys. This cache is new, or was built so.
  void join(const Cache& other);

  // Of one token in all layers, token scales included.
  int64_t token_bytes() const;

  // Not along kDim.
  void select(AxisName axis, int64_t start, int64_t pace, int64_t count);
  bool same_memory(const Cache& other) const;

  // The scales that vary with layer and head alone, of the numbers or of their token scales; or null.
  const Part* static_scales(int part) const {
    if (format.has_head_scales()) return &scales[part];
    return scales_of_scales.empty() ? nullptr : &scales_of_scales[part];
  }
  // One of those, or the uniform scale. Not for live scales.
  float static_scale(int part, int64_t layer, int64_t head) const;

  // Calls visit(part, element bytes) for the numbers and for the scales in the caller's memory.
  template <class Visit>
  void for_each_array(Visit visit) const {
    for (int part = 0; part < num_parts; ++part) {
      for (int index = 0; index < num_members(part); ++index) {
        const Cache& own = member(part, index);
        visit(own.parts[part], own.format.itemsize);
        if (own.format.has_token_scales() || own.format.has_live_scales())
          visit(own.scales[part], scale_bytes_of(own.format.scale_dtype));
      }
    }
  }
};

}  // namespace kv
