#include "core/explanation.h"

#include <algorithm>

namespace kv {
namespace {

// Filled while the library loads, in no fixed order of files.
template <class Entry>
std::vector<const Entry*>& registry() {
  static std::vector<const Entry*> entries;
  return entries;
}

}  // namespace

const Route kKernelRoute("kernel");

Route::Route(const char* name) : name(name) { registry<Route>().push_back(this); }

KernelName::KernelName(const char* signature) : signature_(signature) {
  registry<KernelName>().push_back(this);
}

// From "... [with auto kFunction = kv::cuda::{anonymous}::convert<2, 1>]" to "convert<2, 1>".
std::string KernelName::name() const {
  std::string signature = signature_, name;
  size_t begin = signature.find(" = ") + 3;
  for (char letter : signature.substr(begin, signature.rfind(']') - begin)) {
    if (letter == ':') {
      name.erase(name.find_last_of("<, ") + 1);  // what came since was a namespace
    } else if (letter != '&') {
      if (letter == '>' && name.back() == ' ') name.pop_back();
      name += letter;
    }
  }
  return name;
}

std::vector<std::string> route_names() {
  std::vector<std::string> names;
  for (const Route* route : registry<Route>()) names.push_back(route->name);
  std::sort(names.begin(), names.end());
  return names;
}

std::vector<std::string> kernel_names() {
  std::vector<std::string> names;
  for (const KernelName* kernel : registry<KernelName>()) names.push_back(kernel->name());
  std::sort(names.begin(), names.end());
  return names;
}

}  // namespace kv
