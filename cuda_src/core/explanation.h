// What kv.explain shows of a call: its routes, its kernels, and why a slower one was chosen.
#pragma once

#include <string>
#include <vector>

#include "core/error.h"
#include "core/launch.h"

namespace kv {

struct Explanation {
  enum Kind : int { kRoute, kKernel, kReason };
  struct Line {
    Kind kind;
    std::string name, detail;  // a reason has its text in `name`
  };

  std::vector<Line> lines;  // in the order of the work
  size_t scratch_bytes = 0;
};

// One way to do a call's work. Define each at namespace scope, beside the code that takes it: it then appears
// in route_names(), and the conformance suite demands a case that reaches it.
struct Route {
  explicit Route(const char* name);
  const char* name;
};

// The usual route of every family on a GPU.
extern const Route kKernelRoute;

std::vector<std::string> route_names();

// Every kernel of the operations, with its template arguments. It needs no GPU.
std::vector<std::string> kernel_names();

// Whether the call is only being explained, in which case the route is noted and nothing may run or be
// written. Launching a kernel and taking scratch memory see to that themselves.
template <class... Detail>
bool explain_route(const Launch& launch, const Route& route, const Detail&... detail) {
  if (!launch.explanation) return false;
  launch.explanation->lines.push_back({Explanation::kRoute, route.name, concatenate(detail...)});
  return true;
}

// Notes the condition that ruled out something faster.
template <class... Text>
void explain_reason(const Launch& launch, const Text&... text) {
  if (launch.explanation)
    launch.explanation->lines.push_back({Explanation::kReason, concatenate(text...), {}});
}

// What memory stands at in an explained call, which allocates none. It is aligned as real memory would be.
inline char* placeholder_address() { return reinterpret_cast<char*>(int64_t{1} << 40); }

// A kernel as kernel_names() knows it; see device/launch.cuh.
class KernelName {
 public:
  // `signature` is the compiler's name for a function template whose one argument is the kernel.
  explicit KernelName(const char* signature);
  std::string name() const;

 private:
  const char* signature_;
};

}  // namespace kv
