// The copy kernels' tuning, from sweeps on Hopper.
#pragma once

#include "copy/plan/plan.h"

namespace kv::cuda {

struct Tuning {
  int items;       // that a thread keeps in flight
  int rounds;      // of them for each lookup, where there are threads to spare
  int group_bits;  // the widest group has 2^this threads
  int cta_threads;
};

// A bounded launch puts one CTA on each of its SMs, and needs all the loads in flight that it can get.
constexpr int kMaxCtaThreads = 1024;
// A conversion that transposes spills unless it has the 72 registers that this allows.
constexpr int kMaxTransposingThreads = 896;
constexpr Tuning kBoundedRuns = {.items = 4, .rounds = 2, .group_bits = 5, .cta_threads = kMaxCtaThreads};

constexpr Tuning kWideRuns = {.items = 2, .rounds = 2, .group_bits = 7, .cta_threads = 128};
constexpr Tuning kNarrowRuns = {.items = 8, .rounds = 2, .group_bits = 5, .cta_threads = 128};
constexpr Tuning kTiles = {.items = 1, .rounds = 2, .group_bits = 5, .cta_threads = 128};
constexpr Tuning kConvertScalars = {.items = 4, .rounds = 2, .group_bits = 5, .cta_threads = 128};
// A row's group must lie in one warp.
constexpr Tuning kQuantiseScalars = {.items = 4, .rounds = 1, .group_bits = 5, .cta_threads = 128};

// A batch's CTA has at least about this many threads.
constexpr int kBatchThreads = 128;
// It locates the lines of this many rounds at once, where there are threads to spare.
constexpr int kBatchRounds = 2;
// It takes more teams until this share of its threads has one.
constexpr double kGoodWarpUse = 0.88;
// A line takes several rows if that is what gives it this many vectors.
constexpr int64_t kGoodLine = 32;
// Pairs are taken this many at a time where, on one side, other heads or layers lie this near between them.
constexpr int64_t kPatchPairs = 64, kNearBytes = 4096;
// A run of up to this many items is one line. A longer one is cut into lines of the second length.
constexpr int64_t kLongestLine = 128, kCutLine = 32;
// A smaller byte move is too short for idle lanes to matter.
constexpr int64_t kFewestBatchedItems = 1 << 19;
// Runs of fewer items don't repay locating each as a line.
constexpr int64_t kShortestLine = 4;
// Where a side's lines are interleaved, this many neighbouring threads take the same place of different
// lines.
constexpr int kInterleavedLines = 4;

// A panel takes more heads until a line has this many vectors, unless its CTA would pass this many threads.
constexpr int64_t kGoodPanelLine = 24, kGoodBytePanelLine = 16, kGoodPanelThreads = 256;
// It takes more blocks until its CTA has this many threads. Fuller warps don't repay larger images.
constexpr int64_t kFewestPanelThreads = 96;

// The items that a batch's thread keeps in flight.
KV_HD constexpr int batch_turns(int item_bytes) { return item_bytes <= 4 ? 16 : item_bytes <= 16 ? 8 : 4; }

constexpr unsigned kTokenWriteThreads = 64;

// A copy that reads this much from its own GPU, in whole rows or cache lines, loads them as streaming.cuh
// says.
constexpr int64_t kStreamedBytes = 64 << 20;
// From this many items on there are threads to spare.
constexpr int64_t kManyItems = 1 << 21;
// A group that is wider than a warp pays only along one long run.
constexpr int kWarpBits = 5;
// L2 keeps track of this many bytes at a time.
constexpr int kSectorBytes = 32;
// Eight threads of 16 bytes fill a cache line.
constexpr int kFewestGroupBits = 3;
// A shape that keeps this share of its threads and turns busy is taken without looking further.
constexpr double kGoodUse = 0.8;
// Below this share, a large copy of runs is faster as lines.
constexpr double kGoodRunUse = 0.99;
// Where the sides' orders differ, two sectors of one side are visited at a time.
constexpr int64_t kPatchBytes = 64, kPatchItems = 16;

inline Tuning tuning_for(const Plan& plan, bool bounded) {
  if (plan.shape == Shape::kElements) return plan.move.computes_scales() ? kQuantiseScalars : kConvertScalars;
  if (plan.shape == Shape::kTiles) return kTiles;
  return plan.width_bytes < 16 ? kNarrowRuns : bounded ? kBoundedRuns : kWideRuns;
}

}  // namespace kv::cuda
