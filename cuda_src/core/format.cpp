#include "core/format.h"

#include "core/error.h"

namespace kv {

void check_conversion(const Format& src, const Format& dst, const char* op, const char* const names[2]) {
  const Format* formats[] = {&src, &dst};
  for (int side = 0; side < 2; ++side) {
    if (formats[side]->has_numbers()) continue;
    fail(ErrorKind::kType, op, names[0], " and ", names[1], " differ in dtype, so ", names[side],
         " must be float32, float16, bfloat16, float8_e4m3fn, float8_e5m2, int8 or e2m1; got ",
         name_of(formats[side]->dtype));
  }
  for (int side = 0; side < 2; ++side) {
    if (formats[side]->has_values()) continue;
    fail(ErrorKind::kValue, op, "converting ", side ? "to " : "from ", name_of(formats[side]->dtype),
         " needs scales, but ", names[side], " has none");
  }
}

std::string format_text(const Format& format) {
  const char* type = name_of(format.dtype);
  switch (format.scale_kind) {
    case kUniformScale: return concatenate(type, " at scale ", format.scale);
    case kStaticScales: return concatenate(type, " with static scales");
    case kLiveScales: return concatenate(type, " with live scales");
    case kTokenScales:
      return concatenate(type, " with ",
                         format.scale_dtype == kFloat32 ? "token" : name_of(format.scale_dtype), " scales");
    default: return type;
  }
}

}  // namespace kv
