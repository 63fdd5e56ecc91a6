#include "core/dtype.h"

#include <deque>
#include <mutex>
#include <string>

namespace kv {
namespace {

std::mutex mutex;
std::deque<std::string>& names = *new std::deque<std::string>{
    "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2",    "int8", "int32",
    "int64",   "float64", "uint32",   "uint64",        "float8_e8m0fnu", "e2m1", "joined"};

}  // namespace

const char* name_of(DType type) {
  std::lock_guard lock(mutex);
  return size_t(type) < names.size() ? names[type].c_str() : "an unknown dtype";
}

void add_opaque_name(const char* name) {
  std::lock_guard lock(mutex);
  names.emplace_back(name);
}

}  // namespace kv
