// How kernels report an index that is out of range.
#pragma once

#include "core/config.h"

namespace kv {

enum FaultKind : int {
  kBadBlockId,
  kBadSlot,
  kBadTokenCount,
  kBadLength,
  kBadOffset,
  kBadIndex,
  kBadRow,
  kBadToken,
  kBadExpertId,
  kBadPosition,
};

constexpr const char* name_of(FaultKind kind) {
  constexpr const char* names[] = {"block id", "slot", "token count", "sequence length", "offset",
                                   "index",    "row",  "token",       "expert id",       "position"};
  return names[kind];
}

// In pinned memory, so that the host reads it without waiting. One 16-byte store fills it.
struct alignas(16) FaultRecord {
  int64_t value;
  uint64_t tag;  // 0 while empty; else the address of the operation's name, with the kind in the top byte
};

// A kernel parameter, from cuda::fault_sink(launch).
struct FaultSink {
  FaultRecord* record;
  uint64_t op;

#ifdef __CUDACC__
  __device__ __forceinline__ void report(FaultKind kind, int64_t value) const {
    if (*reinterpret_cast<volatile uint64_t*>(&record->tag) != 0) return;
    *reinterpret_cast<longlong2*>(record) = make_longlong2(value, op | uint64_t(kind) << 56);
  }

  // The index if it lies in [0, limit); else -1, and anything but -1 is reported.
  __device__ __forceinline__ int32_t checked(FaultKind kind, int64_t index, int64_t limit) const {
    if (uint64_t(index) < uint64_t(limit)) return int32_t(index);
    if (index != -1) report(kind, index);
    return -1;
  }

  // The value clamped to [low, high], and reported if that changes it.
  __device__ __forceinline__ int64_t clamped(FaultKind kind, int64_t value, int64_t low, int64_t high) const {
    if (value >= low && value <= high) return value;
    report(kind, value);
    return value < low ? low : high;
  }
#endif
};

}  // namespace kv
