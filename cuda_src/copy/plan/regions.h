#pragma once

#include <vector>

#include "core/cache.h"

namespace kv {

struct Region {
  uint64_t address, bytes;
};

// The most regions that one call lists: 4 GiB of them.
constexpr int64_t kMaxRegions = int64_t{1} << 28;

// The runs of each block in turn, in memory order, then those of its token scales. Scales that lie inside
// the data's arrays are merged in where they lie. `block_ids` is on the host.
std::vector<Region> list_regions(const Cache& cache, const View& block_ids, const char* op);

}  // namespace kv
