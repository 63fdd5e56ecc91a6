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
  kUInt32,
  kUInt64,
  kE8M0,    // of scales alone
  kE2M1,    // of a cache alone: an element is a byte, which holds two numbers
  kJoined,  // of a cache whose members each have their own
  kFirstOpaque
};

KV_HD constexpr bool is_16bit_float(DType type) { return type == kFloat16 || type == kBFloat16; }
KV_HD constexpr bool is_fp8(DType type) { return type == kE4M3 || type == kE5M2; }

// The types that attention computes in and returns.
KV_HD constexpr bool is_compute_type(DType type) { return type == kFloat32 || is_16bit_float(type); }

KV_HD constexpr bool is_8bit(DType type) { return is_fp8(type) || type == kInt8; }

// The types that may have scales.
KV_HD constexpr bool is_scalable(DType type) { return is_8bit(type) || type == kE2M1; }

// The types that core/number.h converts to and from float32.
KV_HD constexpr bool is_convertible(DType type) { return is_compute_type(type) || is_8bit(type); }

KV_HD constexpr bool is_float(DType type) {
  return is_compute_type(type) || is_fp8(type) || type == kFloat64;
}

KV_HD constexpr bool is_unsigned(DType type) { return type == kUInt32 || type == kUInt64; }
KV_HD constexpr bool is_64bit(DType type) { return type == kInt64 || type == kUInt64 || type == kFloat64; }

// Not for opaque types, nor for those that only caches and scales have.
KV_HD constexpr int bytes_of(DType type) {
  return is_8bit(type) ? 1 : is_16bit_float(type) ? 2 : is_64bit(type) ? 8 : 4;
}

// Of a token scale.
KV_HD constexpr int scale_bytes_of(DType type) { return type == kFloat32 ? 4 : 1; }

const char* name_of(DType type);

// Names the next opaque type, for messages.
void add_opaque_name(const char* name);

}  // namespace kv
