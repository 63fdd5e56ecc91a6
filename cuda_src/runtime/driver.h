// Questions for the driver that must not start it or create a context, as the runtime's would.
#pragma once

namespace kv::cuda {

bool has_current_context();
bool has_primary_context(int device);

// The end of the page-locked range that holds this host address, or null if a GPU can't use the address.
const char* end_of_pinned_range(const char* address);

}  // namespace kv::cuda
