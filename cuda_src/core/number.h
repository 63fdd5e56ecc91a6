// Scalar conversions to and from float32, in integer and plain float arithmetic. They are branch-free, so
// that host loops over them vectorise, and they serve GPUs that lack a conversion in hardware.
#pragma once

#include <cstring>

#include "core/dtype.h"

namespace kv {

KV_HD uint32_t bits_of(float x) {
  uint32_t bits;
  memcpy(&bits, &x, 4);
  return bits;
}

KV_HD float float_of(uint32_t bits) {
  float x;
  memcpy(&x, &bits, 4);
  return x;
}

constexpr uint32_t kInfinityBits = 0x7f800000;
constexpr uint32_t kMagnitudeBits = 0x7fffffff;

// The largest finite value of a type that may have scales.
KV_HD constexpr float largest_of(DType type) {
  return type == kE4M3 ? 448.f : type == kE5M2 ? 57344.f : type == kE2M1 ? 6.f : 127.f;
}

// `a` where `pick` holds, else `b`. A mask, since compilers keep a `?:` over float arithmetic as a branch.
KV_HD uint32_t choose(bool pick, uint32_t a, uint32_t b) { return b ^ ((a ^ b) & (0u - uint32_t(pick))); }

// a * b, which a kernel does not fuse with an addition that follows.
KV_HD float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// The finite magnitudes of a float with kFraction fraction bits and exponent bias kBias.
template <int kFraction, int kBias>
struct SmallFloat {
  static constexpr int kShift = 23 - kFraction;
  static constexpr uint32_t kRebias = uint32_t(127 - kBias) << 23;
  // The float32 whose last place is worth the small type's least subnormal: adding it does the rounding.
  static constexpr uint32_t kAligner = uint32_t(127 - kBias + 1 + kShift) << 23;

  static KV_HD uint32_t widen(uint32_t code) {
    uint32_t subnormal = bits_of(float_of(kAligner + code) - float_of(kAligner));
    return choose(int32_t(code) < (1 << kFraction), subnormal, (code << kShift) + kRebias);
  }

  // Rounds to nearest even. A result past the type's range comes back as a code past its largest.
  static KV_HD uint32_t narrow(uint32_t magnitude) {
    uint32_t subnormal = bits_of(float_of(magnitude) + float_of(kAligner)) - kAligner;
    uint32_t normal = (magnitude - kRebias + (1u << (kShift - 1)) - 1 + (magnitude >> kShift & 1)) >> kShift;
    return choose(int32_t(magnitude) < int32_t(kRebias + (1u << 23)), subnormal, normal);
  }
};

// Number<type>::decode is exact. encode rounds to nearest even; the 8-bit types saturate.
template <DType kType>
struct Number;

template <>
struct Number<kFloat32> {
  using Bits = uint32_t;
  static KV_HD float decode(Bits bits) { return float_of(bits); }
  static KV_HD Bits encode(float x) { return bits_of(x); }
};

template <>
struct Number<kBFloat16> {
  using Bits = uint16_t;
  static KV_HD float decode(Bits bits) { return float_of(uint32_t(bits) << 16); }
  static KV_HD Bits encode(float x) {
    uint32_t bits = bits_of(x);
    bool nan = int32_t(bits & kMagnitudeBits) > int32_t(kInfinityBits);
    return Bits(choose(nan, bits | 0x400000, bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
};

template <>
struct Number<kFloat16> {
  using Bits = uint16_t;
  static KV_HD float decode(Bits bits) {
    uint32_t code = bits & 0x7fff;
    uint32_t wide =
        choose(int32_t(code) >= 0x7c00, kInfinityBits | code << 13, SmallFloat<10, 15>::widen(code));
    return float_of(wide | uint32_t(bits & 0x8000) << 16);
  }
  static KV_HD Bits encode(float x) {
    uint32_t magnitude = bits_of(x) & kMagnitudeBits;
    int32_t code = SmallFloat<10, 15>::narrow(magnitude);
    code = code < 0x7c00 ? code : 0x7c00;
    return Bits(choose(int32_t(magnitude) > int32_t(kInfinityBits), 0x7e00, code) |
                (bits_of(x) >> 16 & 0x8000));
  }
};

template <int kFraction, int kBias, int kLargestCode>
KV_HD uint8_t encode_fp8(float x) {
  uint32_t magnitude = bits_of(x) & kMagnitudeBits;
  int32_t code = SmallFloat<kFraction, kBias>::narrow(magnitude);
  code = code < kLargestCode ? code : kLargestCode;
  return uint8_t(choose(int32_t(magnitude) > int32_t(kInfinityBits), 0x7f, code | (bits_of(x) >> 24 & 0x80)));
}

template <>
struct Number<kE4M3> {
  using Bits = uint8_t;
  static KV_HD float decode(Bits bits) {
    uint32_t code = bits & 0x7f;
    return float_of(choose(code == 0x7f, 0x7fc00000, SmallFloat<3, 7>::widen(code)) | uint32_t(bits & 0x80)
                                                                                          << 24);
  }
  static KV_HD Bits encode(float x) { return encode_fp8<3, 7, 0x7e>(x); }
};

template <>
struct Number<kE5M2> {
  using Bits = uint8_t;
  static KV_HD float decode(Bits bits) { return Number<kFloat16>::decode(uint16_t(bits << 8)); }
  static KV_HD Bits encode(float x) { return encode_fp8<2, 15, 0x7b>(x); }
};

template <>
struct Number<kInt8> {
  using Bits = uint8_t;
  static KV_HD float decode(Bits bits) { return float(int8_t(bits)); }
  static KV_HD Bits encode(float x) {
    uint32_t bits = bits_of(x);
    int32_t magnitude = bits & kMagnitudeBits;
    int32_t bound = bits >> 31 ? 0x43000000 : 0x42fe0000;  // 128 and 127
    uint32_t clamped = (magnitude < bound ? magnitude : bound) | (bits & ~kMagnitudeBits);
    // Adding 1.5 * 2^23 leaves the rounded integer in the low bits.
    return Bits(choose(magnitude > int32_t(kInfinityBits), 0, bits_of(float_of(clamped) + 0x1.8p23f)));
  }
};

// The low four bits. It saturates, and NaN becomes 0.
template <>
struct Number<kE2M1> {
  using Bits = uint8_t;
  static KV_HD float decode(Bits bits) {
    return float_of(SmallFloat<1, 1>::widen(bits & 7) | uint32_t(bits & 8) << 28);
  }
  static KV_HD Bits encode(float x) {
    uint32_t magnitude = bits_of(x) & kMagnitudeBits;
    int32_t code = SmallFloat<1, 1>::narrow(magnitude);
    code = code < 7 ? code : 7;
    return Bits(choose(int32_t(magnitude) > int32_t(kInfinityBits), 0, code | (bits_of(x) >> 28 & 8)));
  }
};

// An exponent alone. Only normal powers of two are encoded.
template <>
struct Number<kE8M0> {
  using Bits = uint8_t;
  static KV_HD float decode(Bits bits) {
    return float_of(uint32_t(bits) << 23 | choose(bits == 0 || bits == 0xff, 0x400000, 0));
  }
  static KV_HD Bits encode(float x) { return Bits(bits_of(x) >> 23); }
};

// Calls visit(Number<type>{}) for a convertible type.
template <class Visit>
KV_HD auto with_number(DType type, Visit visit) {
  switch (type) {
    case kFloat16: return visit(Number<kFloat16>{});
    case kBFloat16: return visit(Number<kBFloat16>{});
    case kE4M3: return visit(Number<kE4M3>{});
    case kE5M2: return visit(Number<kE5M2>{});
    case kInt8: return visit(Number<kInt8>{});
    default: return visit(Number<kFloat32>{});
  }
}

// One element of a convertible type, at any alignment.
KV_HD float load_number(const void* at, DType type) {
  return with_number(type, [at](auto number) {
    typename decltype(number)::Bits bits;
    memcpy(&bits, at, sizeof bits);
    return number.decode(bits);
  });
}

// One weight of any float type, at any alignment.
KV_HD float load_weight(const char* at, DType type) {
  if (type != kFloat64) return load_number(at, type);
  double weight;
  memcpy(&weight, at, sizeof weight);
  return float(weight);
}

KV_HD void store_number(void* at, DType type, float x) {
  with_number(type, [at, x](auto number) {
    auto bits = number.encode(x);
    memcpy(at, &bits, sizeof bits);
  });
}

}  // namespace kv
