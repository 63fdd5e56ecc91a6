#pragma once

#include "core/config.h"

namespace kv {

// The types that native code interprets. Every other type has a number from kFirstOpaque up, and is only
// ever moved.
enum DType : int {
  kFloat32,
  kFloat16,
  kBFloat16,
  kE4M3,
  kE5M2,
  kInt8,
  kInt32,
  kInt64,
  kFloat64,
  kFirstOpaque
};

KV_HD constexpr bool is_convertible(DType type) { return type <= kInt8; }
KV_HD constexpr bool is_8bit(DType type) { return type >= kE4M3 && type <= kInt8; }

// Not for opaque types.
KV_HD constexpr int bytes_of(DType type) {
  return is_8bit(type) ? 1 : type == kFloat16 || type == kBFloat16 ? 2 : type >= kInt64 ? 8 : 4;
}

const char* name_of(DType type);

// Names the next opaque type, for messages.
void add_opaque_name(const char* name);

}  // namespace kv
