// How a CTA shares a batch of lines, which keeps all lanes busy whatever the lines' length.
//
// A line is some items at fixed steps from one looked-up place, such as a head's vectors. The CTA's first
// threads each locate one line, and leave its addresses in shared memory. Then every thread takes one place
// in the lines, and a line in each of its turns. Neighbouring threads take neighbouring places, and go on
// into the next line. So a line's lookup and its scales are the work of one thread, not of all that move its
// items.
#pragma once

#include "copy/cuda/tuning.h"
#include "core/fast_divmod.h"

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
  // In shared memory, for each line: its two ends; with a conversion, its scales; with computed scales, each
  // place's largest magnitude.
  static constexpr uint32_t kRecordBytes = 16;

  uint32_t threads, lines;
  // A thread's number spells its place between the low and the high digit of its row of lines.
  FastDivmod low_rows, places;
  uint32_t rows;
  uint32_t row_lines, turn_lines;  // from one row's lines to the next row's, and one turn's to the next
  // A place spells the short axes and then the long one. Steps are for the source and the destination.
  FastDivmod short_sizes[kMaxShortAxes];
  int32_t short_bytes[kMaxShortAxes][2], long_bytes[2];

  KV_HD uint32_t odd_places() const { return places.value | 1; }  // a stride free of bank conflicts
  size_t copy_shared_bytes() const { return 2 * kRecordBytes * lines; }
  size_t convert_shared_bytes(bool computes_scales) const {
    return (3 * kRecordBytes + (computes_scales ? odd_places() * sizeof(float) : 0)) * lines;
  }
};

struct BatchShape {
  int64_t places;            // up to kMaxCtaThreads
  int item_bytes;            // of the source
  bool interleaved = false;  // on one side, neighbouring lines lie closer than neighbouring places
  bool transposes = false;   // a thread's turns must take consecutive lines
  bool bounded = false;      // few SMs will run it
};

// A batch whose lines have no short axes, and whose steps are left to the caller.
Batch make_batch(const BatchShape& shape);

// How a conversion's vectors lie in memory.
struct Vectors {
  int num_line_axes;
  bool interleaved;  // as in BatchShape
  bool in_words[2];  // 8-bit vectors that are aligned to only 4 bytes
  // A transposed side is contiguous from line to line, and has this step from one element of a vector to the
  // next.
  bool transposed[2];
  int32_t element_steps[2];

  bool transposes() const { return transposed[kSrc] || transposed[kDst]; }
};

struct Conversion {
  Work work;
  Format formats[2];
  bool has_scales[2];  // in arrays
  Vectors vectors;

  KV_HD bool computes_scales() const { return work != Work::kConvert; }
};

}  // namespace kv::cuda
