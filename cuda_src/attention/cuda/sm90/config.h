// The shapes and the tuning of the persistent kernel, as both the host and the kernel know them.
#pragma once

#include "core/fast_divmod.h"

namespace kv::sm90 {

constexpr int kWarpgroupRows = 64;
constexpr int kConsumerGroups = 2;
constexpr int kTileRows = kConsumerGroups * kWarpgroupRows;
constexpr int kConsumerWarps = 4 * kConsumerGroups;
constexpr int kThreads = 128 * (1 + kConsumerGroups);

// A CTA keeps the cost of each distinct item in its ring, before that is in use.
constexpr int kMaxDistinctItems = 32 << 10;

// The keys that one TMA copy brings. A block is a multiple of it.
constexpr int kBoxKeys = 16;
constexpr uint32_t kWholeBox = (1u << kBoxKeys) - 1;  // a bit for each

// Head sizes are padded to those of the first shape that holds them. The stages fill shared memory.
struct TileShape {
  int key_dim, value_dim, keys, stages;
};

constexpr TileShape kTileShapes[] = {
    {.key_dim = 64, .value_dim = 64, .keys = 128, .stages = 6},
    {.key_dim = 96, .value_dim = 96, .keys = 128, .stages = 3},
    {.key_dim = 128, .value_dim = 128, .keys = 128, .stages = 3},
    {.key_dim = 192, .value_dim = 128, .keys = 128, .stages = 2},
    {.key_dim = 256, .value_dim = 256, .keys = 80, .stages = 2},
};

// The time that an item takes, in any unit: one tile of rows of one KV head, with its keys.
struct ItemCost {
  int fixed;        // for loading the queries, filling the pipeline and storing the result
  int per_tile;     // of keys
  int least_tiles;  // that are worth a split of their own
};

// For an item whose rows fill at most one warpgroup, and for one that has rows for both.
KV_HD constexpr ItemCost item_cost(bool is_full) {
  return {.fixed = is_full ? 20 : 8, .per_tile = is_full ? 8 : 6, .least_tiles = is_full ? 2 : 1};
}

// A share is at least this times the root of the largest item's cost: more splits would take longer to merge.
constexpr float kLeastShareFactor = 1.7f;
// If no item can have more keys than this, none is cut.
constexpr int kMostUncutKeys = 512;

// What the host works out about the division of a call among the CTAs; see work.cuh.
struct WorkPlan {
  int shape;  // in kTileShapes
  int ctas;
  double per_cta;   // 1 / ctas
  int decode_rows;  // sequences of up to this many rows are left to the decode kernel
  int num_items;
  FastDivmod items_per_head;
  FastDivmod distinct_items;  // that of one head, if all heads have the same lengths
  FastDivmod fixed_splits;    // the caller's num_splits, or 1
  FastDivmod rounds;          // the items of each CTA, if all cost the same
  bool cuts_items;            // whether a CTA's share may end inside an item
};

}  // namespace kv::sm90
