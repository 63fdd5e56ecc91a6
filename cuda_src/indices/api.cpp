#include "indices/api.h"

#include <algorithm>

#include "core/error.h"
#include "core/explanation.h"
#include "indices/cuda.h"
#include "runtime/device.h"
#include "runtime/memory.h"
#include "runtime/threads.h"

namespace kv {
namespace {

const Route kCpuRoute("cpu table slots");

// The fewest positions that are worth waking a thread for.
constexpr int64_t kGrainPositions = 1 << 15;

// The table's entries are checked where the host can tell which of them are read.
void check_host_inputs(const SlotsJob& job, const SlotsPlan& plan, const char* op) {
  const bool knows_rows = !job.has_rows || job.rows.device == kHost;
  if (job.has_rows && knows_rows)
    check_indices(op, "rows", job.rows, IndexRule::ids(kBadRow, plan.row_limit));
  if (job.positions.device != kHost) return;
  check_indices(op, "positions", job.positions, IndexRule::ids(kBadPosition, plan.position_limit));
  if (!knows_rows || job.block_table.device != kHost) return;
  for (uint32_t item = 0; item < plan.count; ++item) {
    uint32_t entry = item;
    const uint32_t column = plan.columns.take_digit(entry);
    const int64_t row = plan.row_of(entry), position = plan.positions.load(entry, column);
    if (uint64_t(row) >= uint64_t(plan.row_limit) || uint64_t(position) >= uint64_t(plan.position_limit))
      continue;
    const int64_t place = plan.block_size.quotient(uint32_t(position));
    if (uint64_t(plan.block_table.load(row, place)) < uint64_t(plan.block_limit)) continue;
    check_indices(op, "block_table", job.block_table, IndexRule::ids(kBadBlockId, plan.block_limit),
                  {row, place, place + 1});
  }
}

// The indices were checked, but are bounded again in case the result overlaps them.
void fill_on_cpu(const SlotsPlan& plan) {
  auto bounded = [](FaultKind, int64_t index, int64_t limit) {
    return uint64_t(index) < uint64_t(limit) ? int32_t(index) : -1;
  };
  cpu::parallel_for(plan.count, kGrainPositions, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) plan.fill(uint32_t(item), bounded);
  });
}

}  // namespace

View kernel_indices(Launch& launch, const View& indices, const char* argument) {
  const View there = cuda::on_device(launch, indices, argument);
  return is_unsigned(there.dtype) && there.size() ? cuda::widen_indices(launch, there) : there;
}

SlotsPlan::SlotsPlan(const SlotsJob& job)
    : block_table(job.block_table),
      positions(job.positions, 1),
      slots(job.slots, 1),
      rows(job.has_rows ? IndexArray<1>(job.rows) : IndexArray<1>()),
      block_size(FastDivmod::of(uint32_t(job.block_size))),
      columns(FastDivmod::of(job.positions.ndim == 2 && job.positions.size() ? job.positions.shape[1] : 1)),
      count(uint32_t(job.positions.size())),
      row_limit(job.block_table.shape[0]),
      position_limit(std::min(job.block_table.shape[1] * job.block_size, kMaxIndex + 1)),
      // Each of a block's slots must fit the result's type.
      block_limit((kMaxIndex + 1) / (slots.wide ? 1 : job.block_size)) {}

void plan_table_slots(const SlotsJob& job, const char* op) {
  require_axes(op, "block_table", job.block_table, "[batch, width]", {kAnySize, kAnySize});
  if (job.positions.ndim != 1 && job.positions.ndim != 2)
    fail(ErrorKind::kValue, op, "positions must be [n] or [n, k]; got shape ", shape_text(job.positions));
  require_countable(op, "block_table's rows", job.block_table.shape[0]);
  require_countable(op, "block_table's columns", job.block_table.shape[1]);
  require_countable(op, "positions", job.positions.size());
  if (job.has_rows) {
    require_axes(op, "rows", job.rows, "[n]", {job.positions.shape[0]});
  } else if (job.positions.shape[0] > job.block_table.shape[0]) {
    fail(ErrorKind::kValue, op, "without rows, positions may have at most block_table's ",
         job.block_table.shape[0], " rows; got shape ", shape_text(job.positions));
  }
}

void table_slots(SlotsJob& job, Launch& launch) {
  const SlotsPlan given(job);
  check_host_inputs(job, given, launch.op);
  if (given.count == 0) return;
  if (launch.device == kHost) {
    if (!explain_route(launch, kCpuRoute)) fill_on_cpu(given);
    return;
  }
  if ((reinterpret_cast<int64_t>(job.slots.data) | given.slots.strides[0] | given.slots.strides[1]) %
      job.slots.itemsize) {
    fail(ErrorKind::kValue, launch.op, "out on the GPU must be aligned to its ", job.slots.itemsize,
         " bytes");
  }
  explain_route(launch, kKernelRoute);
  cuda::DeviceScope scope(launch);
  job.block_table = kernel_indices(launch, job.block_table, "block_table");
  job.positions = kernel_indices(launch, job.positions, "positions");
  if (job.has_rows) job.rows = kernel_indices(launch, job.rows, "rows");
  cuda::table_slots(launch, SlotsPlan(job));
}

}  // namespace kv
