// The work of the vector kernel. It comes in sections, each of which takes one array of 16-bit heads to its
// destination: the query, each array of the key, and the value.
//
// A head is spread over some lanes, each with two vectors of 8 numbers. The first lanes hold the numbers to
// be rotated, a vector from either half of them, so that no pair spans two lanes. The others hold the rest
// likewise.
#pragma once

#include "core/fast_divmod.h"
#include "core/launch.h"
#include "core/scale_rule.h"
#include "rotary/plan.h"

namespace kv::cuda {

constexpr int kMaxSections = 4;
constexpr int kLaneNumbers = 16;
constexpr int kRotateThreads = 128;

// Where the heads of a cache's slots lie, or those of an array's tokens.
struct HeadPlaces {
  char* data;
  int64_t block_bytes, token_bytes, head_bytes;

  KV_HD char* at(uint32_t block, uint32_t token, uint32_t head) const {
    return data + block * block_bytes + token * token_bytes + head * head_bytes;
  }
};

// A thread's number in its section spells its token, its group of heads and its lane in a head.
struct Section {
  FastDivmod lanes, head_groups;
  uint32_t heads;
  uint32_t first_rotated, half_rotated, half_rest;  // these count numbers
  const char* src;
  uint32_t src_token_bytes, src_head_bytes;
  const char* weights;  // null without a norm
  float inverse_dim;
  bool wide_weights;  // float32
  bool to_cache, quantises;
  bool in_words;  // the cache's 8-bit heads are aligned to only 4 bytes
  HeadPlaces dst;
  HeadPlaces scales;  // its data is null where one scale serves all heads
};

struct Sections {
  uint32_t first_ctas[kMaxSections];
  uint32_t tokens, num_positions, num_slots;
  FastDivmod block_size;
  IndexArray<1> positions, slots;  // every section reads both, so without a cache they are the same
  const char* cos_sin;
  uint32_t position_bytes;
  float eps, scale;
  bool wide_cos_sin, interleaved, computes_scales;
  DType cache_type;
  ScaleRule rule;
  Section each[kMaxSections];
  FaultSink faults;
  uint32_t resident_tokens[kMaxSections];  // how many the GPU works on at once
};

// Divides the first `count` sections among the threads, which sets `head_groups`, `resident_tokens` and
// `first_ctas`, and launches.
void launch_sections(Launch& launch, Sections& sections, int count, DType type);

}  // namespace kv::cuda
