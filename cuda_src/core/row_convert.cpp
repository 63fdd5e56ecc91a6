#include "core/row_convert.h"

#include <algorithm>

#include "core/number.h"

namespace kv::cpu {
namespace {

// Each is inlined twice, so that the loop over contiguous elements sees a constant stride and vectorises.
template <class N>
KV_HD void decode_loop(const char* __restrict in, int64_t stride, float scale, float* __restrict out,
                       int64_t count) {
  for (int64_t index = 0; index < count; ++index) {
    typename N::Bits bits;
    memcpy(&bits, in + index * stride, sizeof bits);
    out[index] = N::decode(bits);
  }
  if (scale == 1) return;
  for (int64_t index = 0; index < count; ++index) out[index] *= scale;
}

template <class N, bool kScaled>
KV_HD void encode_loop(const float* __restrict in, float scale, char* __restrict out, int64_t stride,
                       int64_t count) {
  for (int64_t index = 0; index < count; ++index) {
    typename N::Bits bits = N::encode(kScaled ? in[index] / scale : in[index]);
    memcpy(out + index * stride, &bits, sizeof bits);
  }
}

template <class N>
KV_VECTORISED void decode_as(const char* in, int64_t stride, float scale, float* out, int64_t count) {
  constexpr int64_t bytes = sizeof(typename N::Bits);
  if (stride == bytes)
    decode_loop<N>(in, bytes, scale, out, count);
  else
    decode_loop<N>(in, stride, scale, out, count);
}

template <class N>
KV_VECTORISED void encode_as(const float* in, float scale, char* out, int64_t stride, int64_t count) {
  constexpr int64_t bytes = sizeof(typename N::Bits);
  if (stride != bytes)
    encode_loop<N, true>(in, scale, out, stride, count);
  else if (scale == 1)
    encode_loop<N, false>(in, scale, out, bytes, count);
  else
    encode_loop<N, true>(in, scale, out, bytes, count);
}

}  // namespace

void decode_row(const char* in, int64_t stride_bytes, DType type, float scale, float* out, int64_t count) {
  with_number(type, [&](auto number) { decode_as<decltype(number)>(in, stride_bytes, scale, out, count); });
}

void encode_row(const float* in, float scale, char* out, int64_t stride_bytes, DType type, int64_t count) {
  with_number(type, [&](auto number) { encode_as<decltype(number)>(in, scale, out, stride_bytes, count); });
}

KV_VECTORISED float largest_finite(const float* values, int64_t count) {
  int32_t largest = 0;
  for (int64_t index = 0; index < count; ++index) {
    int32_t magnitude = bits_of(values[index]) & kMagnitudeBits;
    largest = std::max<int32_t>(largest, choose(magnitude < int32_t(kInfinityBits), magnitude, 0));
  }
  return float_of(largest);
}

}  // namespace kv::cpu
