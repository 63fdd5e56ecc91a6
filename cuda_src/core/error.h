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

// Throws "<op>: <parts>". Say which argument, what was expected and what came.
template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(ErrorKind kind, const char* op,
                                                       const Parts&... parts) {
  std::ostringstream message;
  message << op << ": ";
  (message << ... << parts);
  throw Error(kind, message.str());
}

}  // namespace kv
