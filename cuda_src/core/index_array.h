// Index arrays of several axes, as the MoE and sparse back ends read and write them.
#pragma once

#include <initializer_list>
#include <vector>

#include "core/view.h"

namespace kv {

// An index that a kernel has asked for but not yet looked at. Widening it at once would make the thread wait
// for this load before it starts the next.
struct FetchedIndex {
  int32_t low = -1, high = -1;
};

// The address and byte strides of an int32 or int64 array: small enough to be a kernel parameter.
template <int kAxes>
struct IndexTable {
  char* data = nullptr;
  int64_t strides[kAxes] = {};
  bool wide = false;

  IndexTable() = default;

  // A view with one axis too few gains one, of stride 0, at `missing_axis`.
  explicit IndexTable(const View& view, int missing_axis = 0) : data(view.data), wide(view.dtype == kInt64) {
    for (int axis = 0, given = 0; axis < kAxes; ++axis) {
      if (view.ndim == kAxes || axis != missing_axis) strides[axis] = view.strides[given++];
    }
  }

  template <class... Place>
  KV_HD char* at(Place... place) const {
    static_assert(sizeof...(Place) == kAxes);
    char* address = data;
    int axis = 0;
    ((address += int64_t(place) * strides[axis++]), ...);
    return address;
  }

  template <class... Place>
  KV_HD int64_t load(Place... place) const {
    return load_index(at(place...), wide);
  }

  // load() in two steps, for kernels. What was never fetched is -1.
  template <class... Place>
  KV_HD void fetch(FetchedIndex& index, Place... place) const {
    const int32_t* halves = reinterpret_cast<const int32_t*>(at(place...));
    index.low = halves[0];
    if (wide) index.high = halves[1];
  }

  KV_HD int64_t value_of(FetchedIndex index) const {
    return wide ? int64_t(uint64_t(index.high) << 32 | uint32_t(index.low)) : index.low;
  }

  // Results are always int32. On the host they may be misaligned.
  template <class... Place>
  KV_HD void store(int32_t value, Place... place) const {
#ifdef __CUDA_ARCH__
    *reinterpret_cast<int32_t*>(at(place...)) = value;
#else
    memcpy(at(place...), &value, 4);
#endif
  }
};

// Throws ValueError unless the view has these sizes; kAnySize matches any. `axes` is like "[tokens, topk]".
constexpr int64_t kAnySize = -1;
void require_axes(const char* op, const char* name, const View& view, const char* axes,
                  std::initializer_list<int64_t> sizes);

// Throws ValueError if `count` is past kMaxIndex.
void require_countable(const char* op, const char* what, int64_t count);

// A host array of one or two axes in row-major order. Throws IndexError unless each entry is -1 or in
// [0, limit). Working from this copy is safe even if the array changes, or is also a result.
std::vector<int32_t> checked_entries(const char* op, const char* name, const View& view, int64_t limit);

}  // namespace kv
