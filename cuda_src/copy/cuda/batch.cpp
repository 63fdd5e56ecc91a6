#include "copy/cuda/batch.h"

namespace kv::cuda {

Batch make_batch(const BatchShape& shape) {
  const uint32_t places = uint32_t(shape.places), turns = batch_turns(shape.item_bytes);
  // Each line needs a thread to locate it.
  const uint32_t row_threads = std::max(places, turns), most_rows = kMaxCtaThreads / row_threads;
  static const int kBatchThreads_ = 0;  // TUNING
  uint32_t rows = shape.bounded ? most_rows
                                : ceil_div<uint32_t>(knob("KV_THREADS", kBatchThreads + kBatchThreads_),
                                                     row_threads);  // TUNING
  // Whole fours of rows start each turn on a sector, and fill more of the last warp.
  const uint32_t four = knob("KV_INTERLEAVE", kInterleavedLines);  // TUNING
  const bool in_fours = most_rows >= four && (shape.interleaved || rows > 2);
  if (in_fours) rows = std::min(ceil_div(rows, four), most_rows / four) * four;

  Batch batch{};
  batch.threads = ceil_div(rows * row_threads, 32u) * 32;
  batch.lines = rows * turns;
  batch.low_rows = FastDivmod::of(in_fours && shape.interleaved ? four : 1);
  batch.places = FastDivmod::of(places);
  batch.rows = rows;
  batch.row_lines = shape.transposes ? turns : 1;
  batch.turn_lines = shape.transposes ? 1 : rows;
  std::fill_n(batch.short_sizes, kMaxShortAxes, FastDivmod::of(1));
  return batch;
}

}  // namespace kv::cuda
