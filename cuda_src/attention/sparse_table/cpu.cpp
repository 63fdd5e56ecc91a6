#include "attention/sparse_table/cpu.h"

#include <algorithm>

#include "runtime/threads.h"

namespace kv::cpu {
namespace {

// The fewest picks and table entries that are worth waking a thread for.
constexpr int64_t kGrainEntries = 1 << 15;

// Lengths and offsets were checked, but are clamped again in case a result overlaps them.
void shorten(const SparsePlan& plan, int64_t head, int64_t sequence, std::vector<uint8_t>& marked) {
  const uint32_t length = uint32_t(std::clamp<int64_t>(plan.seq_lens.load(sequence), 0, plan.max_length));
  const uint32_t units = plan.pieces(length, plan.granularity), blocks = plan.pieces(length, plan.block_size);
  int64_t begin = 0, end = plan.num_picks;
  if (plan.offsets.data) {
    begin = std::max(begin, plan.offsets.load(sequence));
    end = std::min(end, plan.offsets.load(sequence + 1));
  }

  marked.assign(plan.pieces(length, plan.cell_size), 0);
  for (int64_t pick = begin; pick < end; ++pick) {
    const uint64_t index = plan.indices.load(head, sequence, pick);
    if (index >= units) continue;
    const CellRange cells = plan.cells_of(uint32_t(index), plan.granularity, length);
    marked[cells.first] = marked[cells.last] = 1;
  }

  uint32_t count = 0;
  bool picked = false;
  for (uint32_t block = 0; block < blocks; ++block) {
    const CellRange cells = plan.cells_of(block, plan.block_size, length);
    picked = marked[cells.first] || marked[cells.last];
    if (!picked) continue;
    for (uint32_t plane = 0; plane < plan.planes; ++plane) {
      plan.table.store(int32_t(plan.block_table.load(sequence, plane, block)), head, sequence, plane, count);
    }
    ++count;
  }
  plan.lens.store(plan.picked_length(count, picked, length), head, sequence);
  for (uint32_t plane = 0; plane < plan.planes; ++plane) {
    for (uint32_t place = count; place < plan.width; ++place)
      plan.table.store(-1, head, sequence, plane, place);
  }
}

}  // namespace

void sparse_block_table(const SparseJob& job) {
  const int64_t batch = job.batch(), lists = job.lens.size();
  const int64_t entries_per_list = 1 + job.width() + job.indices.size() / lists;
  parallel_for(lists, ceil_div(kGrainEntries, entries_per_list), [&](int64_t begin, int64_t end) {
    const SparsePlan plan(job);
    std::vector<uint8_t> marked;
    for (int64_t list = begin; list < end; ++list) shorten(plan, list / batch, list % batch, marked);
  });
}

}  // namespace kv::cpu
