#pragma once

#include <memory>
#include <vector>

#include "core/config.h"

namespace kv {

struct Explanation;
struct FaultRecord;

// Where one call runs, and the library's own memory that its GPU work goes on using after it returns.
struct Launch {
  const char* op = "";  // a string literal: it is kept with a recorded fault
  int device = kHost;
  void* stream = nullptr;
  std::vector<std::shared_ptr<const void>> held;  // released once the stream has passed the call
  std::vector<void*> scratch;                     // freed in stream order when the call ends
  Explanation* explanation = nullptr;             // if set, the call describes its work there and does none
  FaultRecord* own_faults = nullptr;              // if set, it stands in for the process's record
};

}  // namespace kv
