// What a cache's bytes mean: a type of number, and how the numbers are scaled.
#pragma once

#include <string>

#include "core/scale_rule.h"

namespace kv {

enum ScaleKind : int {
  kNoScales,      // 1
  kUniformScale,  // Format::scale
  kStaticScales,  // an array that varies with layer and head alone
  kLiveScales,    // the same in the caller's memory, which each call reads afresh and the host can't look at
  kTokenScales,   // an array with one for each token and head, or each group in it, written with the numbers
};

// A number is its stored value times its scale. Code asks these questions, and leaves `scale_kind` to those
// who build a format.
struct Format {
  DType dtype = kFloat32;
  int itemsize = 4;
  ScaleKind scale_kind = kNoScales;
  float scale = 1;  // the uniform scale: of the numbers, or of their e4m3 token scales; else 1
  // Of token scales.
  DType scale_dtype = kFloat32;
  bool has_groups = false;  // a head has more than one
  ScaleRule rule;

  static Format plain(DType dtype, int itemsize) { return {dtype, itemsize}; }

  KV_HD bool is_scaled() const { return scale_kind != kNoScales; }
  KV_HD bool has_head_scales() const { return scale_kind == kStaticScales || has_live_scales(); }
  KV_HD bool has_live_scales() const { return scale_kind == kLiveScales; }
  KV_HD bool has_token_scales() const { return scale_kind == kTokenScales; }
  KV_HD bool has_scale_arrays() const { return has_head_scales() || has_token_scales(); }

  // Whether an element holds two numbers.
  KV_HD bool is_packed() const { return dtype == kE2M1; }
  int bits() const { return 8 * itemsize >> is_packed(); }  // of a number

  // Whether each number has an element, and a head at most one scale, of float32. Code that knows no more
  // than that reads a cache directly; other code goes through core/number_view.h.
  KV_HD bool is_basic() const { return !is_packed() && !has_groups && scale_dtype == kFloat32; }

  bool has_numbers() const { return is_convertible(dtype) || is_packed(); }
  // Whether the bytes stand for real numbers. Those of int8 and e2m1 do so only with scales.
  bool has_values() const { return has_numbers() && (is_scaled() || (dtype != kInt8 && !is_packed())); }
};

// Throws unless numbers can be converted from the first format to the second. `names` are their arguments.
void check_conversion(const Format& src, const Format& dst, const char* op, const char* const names[2]);

// Such as "int8 with token scales".
std::string format_text(const Format& format);

}  // namespace kv
