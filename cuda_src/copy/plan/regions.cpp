#include "copy/plan/regions.h"

#include <tuple>

#include "copy/plan/cache_copy.h"
#include "copy/plan/lines.h"
#include "copy/plan/pairs.h"
#include "copy/plan/plan.h"
#include "copy/plan/spans.h"
#include "core/error.h"

namespace kv {
namespace {

struct Run {
  const char* array;  // runs merge only within one
  int64_t rank;       // of that array in the cache
  Region region;
};

// Whether each array of one storage shares bytes with that of the other.
bool interleave(const Storage& first, const Storage& second) {
  if (first.arrays.size() != second.arrays.size()) return false;
  for (size_t entry = 0; entry < first.arrays.size(); ++entry) {
    int64_t gap =
        reinterpret_cast<int64_t>(second.arrays[entry]) - reinterpret_cast<int64_t>(first.arrays[entry]);
    if (gap + second.end_offset <= first.lowest_offset || gap + second.lowest_offset >= first.end_offset)
      return false;
  }
  return true;
}

// The storage of numbers whose arrays hold those of `storage`, which are token scales or a joined cache's; or
// null.
const Storage* host_of(const Cache& cache, const Storage* storage) {
  for (const Cache& member : cache.joined) {
    if (interleave(*member.parts[0].storage, *storage)) return member.parts[0].storage;
  }
  for (int part = 0; cache.format.has_token_scales() && part < cache.num_parts; ++part) {
    if (storage == cache.scales[part].storage && interleave(*cache.parts[part].storage, *storage))
      return cache.parts[part].storage;
  }
  return nullptr;
}

}  // namespace

std::vector<Region> list_regions(const Cache& cache, const View& block_ids, const char* op) {
  PairLists lists;
  Ids ids = lists.add(block_ids, IndexRule::ids(kBadBlockId, cache.size(kBlock)), op, "block_ids");

  // A block's runs are those of a copy from it to itself.
  CacheCopy copy{{cache, cache}, {ids, ids}, 1, false, cache.size(kToken)};
  std::vector<Move> moves;
  keep_formats(copy);
  append_moves(copy, moves);
  std::vector<Plan> plans(moves.size());
  std::vector<const Storage*> storages;
  bool is_interleaved = false;
  double runs_per_block = 0;
  for (size_t index = 0; index < moves.size(); ++index) {
    moves[index].skip_equal_ids = false;
    make_plan(moves[index], {kDst, 0, 0, true}, plans[index]);
    runs_per_block += double(count_items(plans[index].move, 0));
    const Storage* storage = moves[index].operands[kDst].storage;
    const Storage* host = host_of(cache, storage);
    is_interleaved |= host != nullptr;
    storages.push_back(host ? host : storage);
  }
  if (runs_per_block * double(block_ids.shape[0]) > double(kMaxRegions)) {
    fail(ErrorKind::kValue, op, "one call lists at most ", kMaxRegions, " runs; got ", block_ids.shape[0],
         " blocks of ", runs_per_block);
  }

  std::vector<Region> regions;
  std::vector<Run> runs;
  for (int64_t pair = 0; pair < block_ids.shape[0]; ++pair) {
    runs.clear();
    for (size_t index = 0; index < plans.size(); ++index) {
      Move& move = plans[index].move;
      move.first_pair = pair;
      int64_t first_rank = (std::find(storages.begin(), storages.end(), storages[index]) - storages.begin())
                           << 32;
      for_each_line(move, lists.host_ids().data(), 0, 0, count_items(move, 0), [&](const Line& line) {
        int64_t entry =
            move.operands[kDst].storage ? line.entries[kDst] : moves[index].operands[kDst].origin.entries;
        for (int64_t item = 0; item < line.count; ++item) {
          uint64_t address = reinterpret_cast<uint64_t>(line.at[kDst] + item * line.strides[kDst]);
          runs.push_back({storages[index]->arrays[entry],
                          first_rank + entry,
                          {address, uint64_t(plans[index].run_bytes)}});
        }
      });
    }
    if (is_interleaved) {
      std::sort(runs.begin(), runs.end(), [](const Run& a, const Run& b) {
        return std::tie(a.rank, a.region.address) < std::tie(b.rank, b.region.address);
      });
    }
    for (size_t index = 0; index < runs.size(); ++index) {
      const Region& region = runs[index].region;
      bool adjoins = index && runs[index - 1].array == runs[index].array &&
                     regions.back().address + regions.back().bytes == region.address;
      if (adjoins)
        regions.back().bytes += region.bytes;
      else
        regions.push_back(region);
    }
  }
  return regions;
}

}  // namespace kv
