// Block ids, slots, lengths and the like, as every family reads them, and their one check on the host.
#pragma once

#include <vector>

#include "core/fault.h"
#include "core/view.h"

namespace kv {

// An index that a kernel has asked for but not yet looked at. Widening it at once would make the thread wait
// for this load before it starts the next.
struct FetchedIndex {
  int32_t low = -1, high = -1;
};

// The address and byte strides of an int32 or int64 array: small enough to be a kernel parameter. On the host
// its entries may be misaligned. Unsigned entries read as signed ones, so they first pass check_indices() on
// the host, or kernel_indices() (indices/api.h) on a GPU.
template <int kAxes>
struct IndexArray {
  char* data = nullptr;
  int64_t strides[kAxes] = {};
  bool wide = false;  // int64

  IndexArray() = default;

  // A view with too few axes gains some, of stride 0, from `missing_axis` on.
  explicit IndexArray(const View& view, int missing_axis = 0) : data(view.data), wide(is_64bit(view.dtype)) {
    for (int axis = 0, given = 0; axis < kAxes; ++axis) {
      if (axis < missing_axis || axis >= missing_axis + kAxes - view.ndim)
        strides[axis] = view.strides[given++];
    }
  }

  bool same_layout(const IndexArray& other) const {
    return wide == other.wide && memcmp(strides, other.strides, sizeof strides) == 0;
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
    return load_at(at(place...));
  }

  KV_HD int64_t load_at(const char* address) const {
    return wide ? read<int64_t>(address) : read<int32_t>(address);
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

#ifdef __CUDACC__
  // load_at() through the read-only cache, for indices that nothing writes while the kernel runs.
  __device__ __forceinline__ int64_t load_constant_at(const char* address) const {
    return wide ? __ldg(reinterpret_cast<const long long*>(address))
                : __ldg(reinterpret_cast<const int32_t*>(address));
  }
#endif

  // For int32 results.
  template <class... Place>
  KV_HD void store(int32_t value, Place... place) const {
    write(at(place...), value);
  }

  template <class... Place>
  KV_HD void store_in_own_type(int64_t value, Place... place) const {
    wide ? write(at(place...), value) : write(at(place...), int32_t(value));
  }

 private:
  template <class Integer>
  static KV_HD void write(char* address, Integer value) {
#ifdef __CUDA_ARCH__
    *reinterpret_cast<Integer*>(address) = value;
#else
    memcpy(address, &value, sizeof value);
#endif
  }

  template <class Integer>
  static KV_HD Integer read(const char* address) {
#ifdef __CUDA_ARCH__
    return *reinterpret_cast<const Integer*>(address);
#else
    Integer value;
    memcpy(&value, address, sizeof value);
    return value;
#endif
  }
};

// What the entries of an index array may be: from `low` to `high`, both included. A `low` of -1 admits
// "nothing here".
struct IndexRule {
  FaultKind kind;
  int64_t low, high;

  // Names of things, such as blocks or rows, of which there are `count`.
  static IndexRule ids(FaultKind kind, int64_t count) { return {kind, -1, count - 1}; }
  static IndexRule token_counts(int64_t most) { return {kBadTokenCount, -1, most}; }
  static IndexRule lengths(int64_t most) { return {kBadLength, 0, most}; }
  // Each is also at least the one before it.
  static IndexRule offsets(int64_t total) { return {kBadOffset, 0, total}; }

  bool admits(int64_t entry) const { return entry >= low && entry <= high; }
};

// Some entries along an array's last axis. Rows count through the other axes in row-major order.
struct IndexSpan {
  int64_t row, begin, end;
};

// Throws IndexError for the first entry of a host array that breaks the rule. Where `copy` is not null, the
// entries go there: working from the copy is safe even if the array changes, or is also a result.
void check_indices(const char* op, const char* name, const View& view, IndexRule rule, IndexSpan span,
                   int32_t* copy = nullptr);

// The same for all entries, in row-major order.
void check_indices(const char* op, const char* name, const View& view, IndexRule rule,
                   int32_t* copy = nullptr);

// Copies the entries of a host array, as they are, into contiguous memory.
void pack_indices(const View& view, char* packed);

}  // namespace kv
