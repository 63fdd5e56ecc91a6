#pragma once

#include <sstream>
#include <stdexcept>

namespace kv {

// One for each Python exception that the library raises.
enum class ErrorKind { kType, kValue, kIndex, kMemory, kCuda };

struct Error : std::runtime_error {
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind(kind) {}
  ErrorKind kind;
};

template <class... Pieces>
__attribute__((noinline, cold)) std::string concatenate(const Pieces&... pieces) {
  std::ostringstream text;
  ((text << pieces), ...);
  return text.str();
}

// Throws "<op>: <pieces>". Say which argument, what was expected and what came.
template <class... Pieces>
[[noreturn]] __attribute__((noinline, cold)) void fail(ErrorKind kind, const char* op,
                                                       const Pieces&... pieces) {
  throw Error(kind, concatenate(op, ": ", pieces...));
}

}  // namespace kv
