// How a GPU reaches a cache's arrays.
#pragma once

#include "core/cache.h"
#include "core/launch.h"

namespace kv::cuda {

// The storage's list of arrays, or its constants, in the memory of the launch's GPU. The launch holds them.
char* const* device_table(Launch& launch, const Storage& storage);
char* device_constants(Launch& launch, const Storage& storage);

// Uploads those ahead of the first call.
void make_resident(const Storage& storage, int device);

// One layer, or all, of a part that lies on the launch's GPU (or of static scales), for a kernel.
PartView device_view(Launch& launch, const Part& part, int64_t layer);

// Whether a GPU can address all of these host bytes. Where they span several registrations, `seams` gains
// each address at which a later one starts.
bool is_pinned(const char* begin, const char* end, std::vector<const char*>* seams = nullptr);
bool is_pinned(const Storage& storage, std::vector<const char*>* seams = nullptr);

}  // namespace kv::cuda
