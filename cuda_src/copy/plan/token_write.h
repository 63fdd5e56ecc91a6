// The write that an engine makes for every layer of every step, described without the general planner.
//
// At a few dozen tokens, planning a Move takes the host longer than the GPU takes to run it. At many, this
// form's kernel gains from knowing that the source does not depend on the slots.
#pragma once

#include "core/cache.h"
#include "core/fast_divmod.h"
#include "core/index_array.h"

namespace kv {

constexpr int kTokenItemBytes = 16;  // of the source
constexpr int kTokenTurns = 4;       // the items of a thread, which lie a fixed step apart in one token
constexpr int kMostHeadItems = 1024;

// A thread's number spells its token, its first head and its first place in the head. Where heads don't
// divide into turns, or have scales of their own, the write goes in lines (cuda/batch.h): a thread's number
// is then that of the head which it locates.
struct TokenWrite {
  struct Part {
    const char* src;
    char* dst;
    int64_t src_token_bytes, src_head_bytes, src_turn_bytes;
    int64_t dst_block_bytes, dst_token_bytes, dst_head_bytes, dst_turn_bytes;
    FastDivmod places, heads;
    uint32_t num_threads;
    float scale;
    const kv::Part* scales;  // for the host: the cache's, unless `scale` serves all heads
    int64_t layer;
  };

  Part parts[2];
  IndexArray<1> slots;
  int num_parts, num_slots;
  FastDivmod block_size;
  DType src_type, dst_type;  // equal, or of 16 and 8 bits
  bool in_lines, computes_scales;
  bool in_words;  // the cache's 8-bit heads are aligned to only 4 bytes
};

// For write_tokens' checked arguments. Returns null, or else what the direct write needs and they lack.
const char* plan_token_write(const Cache& cache, int64_t layer, const View& key, const View& value,
                             const View& slots, TokenWrite& write);

// The same for a key that comes as several arrays, which are then the parts.
const char* plan_joined_write(const Cache& cache, int64_t layer, const View* keys, int num_keys,
                              const View& slots, TokenWrite& write);

}  // namespace kv
