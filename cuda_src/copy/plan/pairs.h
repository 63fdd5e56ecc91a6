// The index lists of a copy: checked and kept if they are on the host, described if they are on a GPU.
#pragma once

#include <vector>

#include "copy/plan/move.h"

namespace kv {

class PairLists {
 public:
  // A one-dimensional list of ids or token counts. Host entries are checked here.
  Ids add(const View& list, IndexRule rule, const char* op, const char* name);

  // Throws ValueError if the pairs, all on the host, write a block twice, or in one cache write a block that
  // another pair reads.
  void check_conflicts(const Ids (&lists)[kNumLists], int64_t num_pairs, bool same_cache,
                       const char* op) const;

  const std::vector<int32_t>& host_ids() const { return host_ids_; }

 private:
  std::vector<int32_t> host_ids_;
};

}  // namespace kv
