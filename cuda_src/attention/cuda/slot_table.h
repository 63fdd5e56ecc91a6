// Picked tokens as a paged call, which the decode and prefill kernels take as it is.
//
// The cache is described anew, with blocks of one token. In most layouts the tokens are not evenly spaced, so
// those blocks lie at a step that divides all their distances, and only some of them are tokens. One small
// kernel checks the slots, and turns them into a table of such blocks.
#pragma once

#include "attention/problem.h"
#include "core/launch.h"

namespace kv {

// What a call with slots needs for that and lacks, or null.
const char* slot_table_obstacle(const AttentionCall& call);

class SlotTable {
 public:
  // For a call without an obstacle. The table takes scratch_bytes() of `scratch`, which is null for planning.
  SlotTable(const AttentionCall& call, void* scratch);
  SlotTable(const SlotTable&) = delete;

  const AttentionCall& paged_call() const { return paged_; }
  size_t scratch_bytes() const;

  // Writes the table, and lengths that leave out the -1s at the end of each list.
  void fill(Launch& launch) const;

  // How many of the new blocks lie between the cache's own blocks, and between its tokens.
  struct Pitch {
    int64_t block, token;
  };

 private:
  const AttentionCall& picked_;
  const Pitch pitch_;
  Cache cache_;
  AttentionCall paged_;
};

}  // namespace kv
