#include "copy/cuda/batch.h"

namespace kv::cuda {

int64_t good_divisor(int64_t size, int64_t places) {
  int64_t divisor = 1;
  for (int64_t next = 2; divisor * places < kGoodLine && next * places <= kLongestLine && next <= size;
       ++next) {
    if (size % next == 0) divisor = next;
  }
  return divisor;
}

uint32_t fullest_teams(uint32_t team_threads) {
  uint32_t teams = ceil_div<uint32_t>(kBatchThreads, team_threads);
  while (teams * team_threads < kGoodWarpUse * (ceil_div(teams * team_threads, 32u) * 32)) ++teams;
  return teams;
}

Batch make_batch(const BatchShape& shape) {
  const uint32_t places = uint32_t(shape.places), turns = batch_turns(shape.item_bytes);
  // Each row needs a thread of its own.
  const uint32_t team_threads = std::max(places, turns * shape.line_rows);
  const uint32_t most_teams = shape.most_threads / team_threads;
  uint32_t teams = shape.bounded ? most_teams : fullest_teams(team_threads);
  uint32_t low_teams = shape.interleaved ? kInterleavedLines : shape.far_rows ? teams : 1;
  while (low_teams > most_teams) low_teams /= 2;
  teams = std::min(ceil_div(teams, low_teams), most_teams / low_teams) * low_teams;

  Batch batch{};
  batch.threads = ceil_div(teams * team_threads, 32u) * 32;
  batch.teams = teams;
  batch.round_lines = FastDivmod::of(teams * turns);
  batch.lines = teams * turns * std::min<uint32_t>(shape.rounds, batch.threads / (teams * turns));
  batch.rows = teams * turns * shape.line_rows;
  batch.low_teams = FastDivmod::of(low_teams);
  batch.low_places = FastDivmod::of(shape.far_rows ? places / shape.line_rows : 1);
  batch.high_places = FastDivmod::of(places / batch.low_places.value);
  batch.line_rows = FastDivmod::of(shape.line_rows);
  batch.row_places = FastDivmod::of(places / shape.line_rows);
  std::fill_n(batch.short_sizes, kMaxShortAxes, FastDivmod::of(1));
  return batch;
}

Conversion conversion_of(const Move& move, const Vectors& vectors) {
  return {move.work,
          {move.formats[kSrc], move.formats[kDst]},
          {move.operands[kSrcScale].present, move.operands[kDstScale].present},
          vectors};
}

}  // namespace kv::cuda
