// The numbers of a cache one at a time, in any layout and format, for the host and for kernels.
#pragma once

#include "core/cache.h"
#include "core/fast_divmod.h"

namespace kv {

// One head of one token.
struct HeadIndex {
  uint32_t layer, block, token, head;
};

// Where the static scale of each layer and head lies, unless one serves all.
struct StaticScales {
  const char* at = nullptr;
  int64_t layer_bytes = 0, head_bytes = 0;

  KV_HD float of(HeadIndex row, const Format& format) const {
    return at ? load_number(at + row.layer * layer_bytes + row.head * head_bytes, kFloat32) : format.scale;
  }
};

// The keys or the values of a cache that is not joined. A `dim` counts numbers.
struct NumberView {
  PartView numbers, scales;  // the second with token scales
  StaticScales static_scales;
  Format format;
  FastDivmod group;  // the numbers that share a token scale; 1 without any
  int spare_bytes;

  struct Row {
    Step numbers, scales;
    float static_scale;
  };

  KV_HD Row row(HeadIndex index) const {
    return {offset(numbers, index), format.has_token_scales() ? offset(scales, index) : Step{0, 0},
            static_scales.of(index, format)};
  }

  // Of the element that holds a number.
  KV_HD char* address(const Row& row, int64_t dim) const {
    return numbers.address(row.numbers + numbers.axes[kDim].offset(dim >> format.is_packed()));
  }

  KV_HD char* scale_address(const Row& row, int64_t dim) const {
    return scales.address(row.scales + scales.axes[kDim].offset(group.quotient(uint32_t(dim))));
  }

  KV_HD float stored(const Row& row, int64_t dim) const {
    const char* at = address(row, dim);
    if (!format.is_packed()) return load_number(at, format.dtype);
    return Number<kE2M1>::decode(uint8_t(*at) >> (dim & 1) * 4);
  }

  KV_HD float scale(const Row& row, int64_t dim) const {
    if (!format.has_token_scales()) return row.static_scale;
    return decode_scale(load_scale_bits(scale_address(row, dim), format.scale_dtype), format.scale_dtype,
                        row.static_scale);
  }

  KV_HD float load(const Row& row, int64_t dim) const {
    return rounded_product(stored(row, dim), scale(row, dim));
  }

  // Computes and stores the scale of the group that starts at `dim`, and returns it as it will be read.
  KV_HD float store_scale(const Row& row, int64_t dim, float largest) const {
    const DType type = format.scale_dtype;
    const uint32_t bits = encode_scale(format.rule.scale_for(largest, format.dtype), type, row.static_scale);
    char* at = scale_address(row, dim);
    if (type == kFloat32)
      memcpy(at, &bits, sizeof bits);
    else
      *at = char(bits);
    if (group.quotient(uint32_t(dim)) + 1 == scales.axes[kDim].size) {
      for (int spare = 0; spare < spare_bytes; ++spare) at[scale_bytes_of(type) + spare] = 0;
    }
    return decode_scale(bits, type, row.static_scale);
  }

  // Stores the element that starts with number `dim`: `first`, and where it is packed `second` too.
  KV_HD void store(const Row& row, int64_t dim, float first, float second, float scale) const {
    auto divided = [&](float x) { return scale == 0 && format.has_token_scales() ? 0 : x / scale; };
    char* at = address(row, dim);
    if (format.is_packed())
      *at = char(Number<kE2M1>::encode(divided(first)) | Number<kE2M1>::encode(divided(second)) << 4);
    else
      store_number(at, format.dtype, divided(first));
  }

 private:
  static KV_HD Step offset(const PartView& part, HeadIndex index) {
    return part.axes[kLayer].offset(index.layer) + part.axes[kBlock].offset(index.block) +
           part.axes[kToken].offset(index.token) + part.axes[kHead].offset(index.head);
  }
};

// `view_of(part)` gives a PartView.
template <class ViewOf>
NumberView number_view(const Cache& cache, int part, ViewOf view_of) {
  NumberView view{view_of(cache.parts[part]), {}, {}, cache.format, FastDivmod::of(1), cache.spare_bytes};
  if (cache.format.has_token_scales()) {
    view.scales = view_of(cache.scales[part]);
    view.group = FastDivmod::of(uint32_t(cache.scale_group(part)));
  }
  if (const Part* table = cache.static_scales(part)) {
    const PartView found = view_of(*table);
    view.static_scales = {found.address({0, 0}), found.axes[kLayer].step.bytes, found.axes[kHead].step.bytes};
  }
  return view;
}

}  // namespace kv
