#pragma once

#include "core/config.h"

namespace kv {

// Divides numbers below 2^31 by a fixed one (1 to 2^31) with a multiplication and a shift.
struct FastDivmod {
  uint32_t value, magic, shift;

  static FastDivmod of(uint32_t value) {
    if ((value & (value - 1)) == 0) return {value, 0, uint32_t(__builtin_ctz(value))};
    uint32_t shift = 32 - __builtin_clz(value);
    return {value, uint32_t((((uint64_t{1} << shift) - value) << 32) / value + 1), shift};
  }

  KV_HD uint32_t quotient(uint32_t n) const { return (uint32_t(uint64_t(n) * magic >> 32) + n) >> shift; }

  // Returns n's lowest digit in this base, and leaves the higher ones in n.
  KV_HD uint32_t take_digit(uint32_t& n) const {
    uint32_t rest = quotient(n), digit = n - rest * value;
    n = rest;
    return digit;
  }
};

}  // namespace kv
