#include "core/row_convert.h"

#include <algorithm>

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

// Pairs of e2m1, in contiguous bytes.
KV_VECTORISED void decode_pairs(const char* __restrict in, float scale, float* __restrict out,
                                int64_t pairs) {
  for (int64_t index = 0; index < pairs; ++index) {
    out[2 * index] = Number<kE2M1>::decode(in[index]) * scale;
    out[2 * index + 1] = Number<kE2M1>::decode(uint8_t(in[index]) >> 4) * scale;
  }
}

KV_VECTORISED void encode_pairs(const float* __restrict in, float scale, char* __restrict out,
                                int64_t pairs) {
  for (int64_t index = 0; index < pairs; ++index) {
    out[index] = char(Number<kE2M1>::encode(in[2 * index] / scale) |
                      Number<kE2M1>::encode(in[2 * index + 1] / scale) << 4);
  }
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

void read_numbers(const NumberView& view, HeadIndex index, int64_t first, int64_t count, float* out) {
  const NumberView::Row row = view.row(index);
  const Axis& dims = view.numbers.axes[kDim];
  const int64_t end = first + count, group = view.format.has_token_scales() ? view.group.value : end;
  for (int64_t dim = first, run; dim < end; dim += run, out += run) {
    run = std::min(end - dim, group - dim % group);
    const float scale = view.scale(row, dim);
    if (dims.is_strided() && !view.format.is_packed()) {
      decode_row(view.address(row, dim), dims.step.bytes, view.format.dtype, scale, out, run);
    } else if (dims.is_strided() && dims.step.bytes == 1 && (dim | run) % 2 == 0) {
      decode_pairs(view.address(row, dim), scale, out, run / 2);
    } else {
      for (int64_t at = 0; at < run; ++at) out[at] = view.stored(row, dim + at) * scale;
    }
  }
}

void write_numbers(const NumberView& view, HeadIndex index, int64_t first, int64_t count, const float* in) {
  const NumberView::Row row = view.row(index);
  const Axis& dims = view.numbers.axes[kDim];
  const bool computes = view.format.has_token_scales(), packed = view.format.is_packed();
  const int64_t run = computes ? view.group.value : count;
  for (int64_t dim = first; dim < first + count; dim += run, in += run) {
    const float scale = computes ? view.store_scale(row, dim, largest_finite(in, run)) : row.static_scale;
    const bool in_loop = dims.is_strided() && scale != 0;
    if (in_loop && !packed) {
      encode_row(in, scale, view.address(row, dim), dims.step.bytes, view.format.dtype, run);
    } else if (in_loop && dims.step.bytes == 1) {
      encode_pairs(in, scale, view.address(row, dim), run / 2);
    } else {
      for (int64_t at = 0; at < run; at += 1 + packed)
        view.store(row, dim + at, in[at], in[at + packed], scale);
    }
  }
}

}  // namespace kv::cpu
