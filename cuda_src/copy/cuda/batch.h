// How a CTA shares a batch of lines, which keeps all lanes busy whatever the lines' length.
//
// A line is some items at fixed steps from one looked-up place: a run of bytes, or the vectors of a few rows.
// The CTA's first threads each locate one line, and leave its addresses in shared memory. Then the threads
// form teams, with a thread for each place in a line, and a team takes one line in each of its turns.
// Likewise one thread works out each row's scales. So what is done once for a line or a row is not done by
// all its threads.
#pragma once

#include "copy/cuda/tuning.h"
#include "core/fast_divmod.h"
#include "device/scale_finder.h"

namespace kv::cuda {

constexpr int kMaxShortAxes = 2;
constexpr int kVectorElements = 8;

// What a thread found for its line.
struct LocatedLine {
  char* at[kNumRoles] = {};
  int32_t count = 0;   // along the long axis; 0 or less if the line is skipped
  bool zeros = false;  // there is no source
};

struct Batch {
  // Shared memory holds three records for each line (its source, its destination and where its scales lie),
  // one for each row, and with computed scales a word for each item.
  static constexpr uint32_t kRecordBytes = 16;

  uint32_t threads, teams, lines;
  // The lines are located at once, and moved in rounds. These many lines and rows make one.
  FastDivmod round_lines;
  uint32_t rows;
  // The batches after these have one round, so that a launch ends on all SMs at once.
  uint32_t whole_batches;
  bool streams, prefetches_ends;  // see streaming.cuh
  // From its lowest digit up, a thread's number spells the low digit of its place and of its team, and then
  // their high ones.
  FastDivmod low_places, low_teams, high_places;
  // A place spells the short axes and then the long one. Steps are for the source and the destination.
  FastDivmod short_sizes[kMaxShortAxes];
  int32_t short_bytes[kMaxShortAxes][2], long_bytes[2];
  // A line of several rows has them along its long axis.
  FastDivmod line_rows, row_places;
  int32_t row_scale_bytes[2];

  KV_HD uint32_t first_line(uint32_t number) const {
    const uint32_t whole = number < whole_batches ? number : whole_batches;
    return whole * lines + (number - whole) * round_lines.value;
  }
  KV_HD uint32_t odd_row_places() const { return row_places.value | 1; }  // a stride free of bank conflicts
  size_t copy_shared_bytes() const { return 2 * kRecordBytes * lines; }
  size_t convert_shared_bytes(bool computes_scales) const {
    return kRecordBytes * (3 * lines + rows) +
           (computes_scales ? rows * odd_row_places() * sizeof(float) : 0);
  }
};

struct BatchShape {
  int64_t places;            // up to most_threads
  int item_bytes;            // of the source
  int line_rows = 1;         // which divide the places
  bool interleaved = false;  // on one side, neighbouring lines lie closer than neighbouring places
  int rounds = 1;            // at most
  bool bounded = false;      // few SMs will run it
  bool far_rows = false;     // neighbouring lines lie closer than a line's rows
  int most_threads = kMaxCtaThreads;
};

// The least divisor of `size` that makes a good line of so many times `places`, or failing that the greatest.
int64_t good_divisor(int64_t size, int64_t places);

// The fewest teams that make a CTA large enough, and leave little of its last warp idle.
uint32_t fullest_teams(uint32_t team_threads);

// A batch whose lines have no short axes, and whose steps are left to the caller.
Batch make_batch(const BatchShape& shape);

// How a move's vectors lie in memory.
struct Vectors {
  int num_line_axes, line_rows;
  bool interleaved;  // as in BatchShape
  bool in_words[2];  // 8-bit vectors that are aligned to only 4 bytes
  // On a transposed side a vector's elements lie a step apart, and it is the lines that may be adjacent. Only
  // their addresses tell whether they are, and aligned; `step_bits` are the steps within a line ORed
  // together.
  bool transposed[2];
  int32_t element_steps[2], step_bits[2];

  KV_HD bool transposes() const { return transposed[kSrc] || transposed[kDst]; }
};

struct Conversion {
  Work work;
  Format formats[2];
  bool has_scales[2];  // in arrays
  Vectors vectors;
  ScaleFinder finder{{}, formats[kDst].dtype};

  KV_HD bool computes_scales() const { return work == Work::kQuantise || work == Work::kScalesOnly; }
};

Conversion conversion_of(const Move& move, const Vectors& vectors = {});

}  // namespace kv::cuda
