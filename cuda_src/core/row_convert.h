// Vectorised conversion of strided rows to and from float32.
#pragma once

#include "core/number_view.h"

namespace kv::cpu {

// out[i] = in[i] * scale, for a convertible type at any alignment. Scale 1 is exact for NaN too.
void decode_row(const char* in, int64_t stride_bytes, DType type, float scale, float* out, int64_t count);

// out[i] = in[i] / scale, rounded as core/number.h does.
void encode_row(const float* in, float scale, char* out, int64_t stride_bytes, DType type, int64_t count);

// The largest finite magnitude, or 0.
float largest_finite(const float* values, int64_t count);

// Numbers [first, first + count) of a row, times their scales.
void read_numbers(const NumberView& view, HeadIndex index, int64_t first, int64_t count, float* out);

// The inverse, which computes token scales. The numbers must be whole groups and whole elements.
void write_numbers(const NumberView& view, HeadIndex index, int64_t first, int64_t count, const float* in);

}  // namespace kv::cpu
