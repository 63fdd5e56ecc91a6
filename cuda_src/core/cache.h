// A KV cache as native code sees it: for keys and for values, a map from five indices to an address.
#pragma once

#include <atomic>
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

// One layer of a part, for host code. runtime/residence.h has the same for kernels.
PartView host_view(const Part& part, int64_t layer);

struct Cache {
  int num_parts = 1;  // 2 with values
  Part parts[2];
  Format format;
  int device = kHost;
  Part scales[2];  // where the format has scale arrays: float32, with a dim of size 1

  int64_t size(AxisName axis) const { return parts[0].axes[axis].size; }
  int64_t num_slots() const { return size(kBlock) * size(kToken); }
  void select(AxisName axis, int64_t start, int64_t pace, int64_t count);
  bool same_memory(const Cache& other) const;

  // Not for token scales or live ones.
  float static_scale(int part, int64_t layer, int64_t head) const;
};

}  // namespace kv
