#include <optional>

#include "copy/cpu/copy.h"
#include "copy/cuda/copy.h"
#include "core/explanation.h"
#include "runtime/device.h"
#include "runtime/memory.h"

namespace kv::cuda {
namespace {

constexpr int64_t kBufferBytes = 16 << 20;
// Each packing kernel may have to wait for a matrix product to end, so there should be few.
constexpr int64_t kPackBytes = 128 << 20;
constexpr int64_t kAlignBytes = 256;
constexpr int kScaleSms = 8;

const Route kStagedRoute("staged"), kPackedRoute("packed");

bool is_written(const Move& move, int role) {
  return role == kDst || (role == kDstScale && move.computes_scales());
}

// A scale holds for a whole row, so it is staged once for each.
bool varies_along(int role, const MoveAxis& axis) { return role < kSrcScale || !axis.in_row; }

int64_t staged_bytes(const Move& move, int role) {
  if (!move.operands[role].staged) return 0;
  int64_t bytes = move.element_bytes(role);
  for (const MoveAxis& axis : move.axes) bytes *= varies_along(role, axis) ? axis.size : 1;
  return ceil_div(bytes, kAlignBytes) * kAlignBytes;
}

int64_t staged_bytes(const Move& move) {
  int64_t bytes = 0;
  for (int role = 0; role < kNumRoles; ++role) bytes += staged_bytes(move, role);
  return bytes;
}

// Points an operand of `on_gpu` at packed memory, and returns the CPU's move between that and the real one.
// Both keep every list of ids, and so skip the same pairs and tokens.
Move redirect(Move& on_gpu, int role, char* buffer, int device) {
  bool written = is_written(on_gpu, role);
  Role real = written ? kDst : kSrc, staged = Role(1 - real);
  Move on_cpu;
  on_cpu.formats[kSrc].itemsize = on_gpu.element_bytes(role);
  std::copy_n(on_gpu.lists, kNumLists, on_cpu.lists);
  on_cpu.first_pair = on_gpu.first_pair;
  on_cpu.first_token = on_gpu.first_token;
  on_cpu.zero_missing = written && on_gpu.zero_missing;
  // An operand goes by the ids of its side, and a destination's scales are read in the role of a source.
  if ((role & 1) != real) std::swap(on_cpu.lists[kSrcIds], on_cpu.lists[kDstIds]);
  if (on_cpu.zero_missing) on_cpu.lists[kSrcIds] = Ids();

  Operand packed;
  packed.present = true;
  packed.device = device;
  packed.origin = {reinterpret_cast<int64_t>(buffer), 0};
  on_cpu.operands[real] = on_gpu.operands[role];
  on_cpu.operands[staged] = on_gpu.operands[role] = packed;
  int64_t stride = on_cpu.element_bytes(kSrc);
  for (MoveAxis& axis : on_gpu.axes) {
    if (!varies_along(role, axis)) continue;
    MoveAxis loop{axis.size, {}, axis.pairs, axis.tokens};
    loop.steps[real] = axis.steps[role];
    loop.steps[staged] = axis.steps[role] = {stride, 0};
    on_cpu.axes.push_back(loop);
    stride *= axis.size;
  }
  return on_cpu;
}

// Slices the outermost axes until each slice fits a buffer. An explanation shows the first slice alone.
template <class Visit>
void for_each_slice(const Launch& launch, const Move& move, int64_t buffer_bytes, const Visit& visit) {
  int64_t bytes = staged_bytes(move);
  if (bytes <= buffer_bytes) return visit(move);
  int axis = move.axes.size() - 1;
  while (move.axes[axis].size == 1 || (move.computes_scales() && move.axes[axis].in_row)) --axis;
  int64_t size = move.axes[axis].size;
  int64_t steps = std::clamp<int64_t>(buffer_bytes / ceil_div(bytes, size), 1, size - 1);
  // Whole groups of 16 keep the vectors and tiles that the uncut axis allowed.
  if (steps > 16) steps -= steps % 16;
  for (int64_t start = 0; start < size; start += steps) {
    Move slice = move;
    slice.slice(axis, start, std::min(steps, size - start));
    for_each_slice(launch, slice, buffer_bytes, visit);
    if (launch.explanation) return;
  }
}

class Stager {
 public:
  Stager(Launch& launch, const HostIds& ids, int64_t buffer_bytes,
         const std::function<void(const Move&)>& on_gpu)
      : launch_(launch), ids_(ids), buffer_bytes_(buffer_bytes), on_gpu_(on_gpu) {}

  void run(Move move) {
    Stage& stage = stages_[count_++ % 2];
    if (stage.buffer) {
      empty(stage);
    } else if (!launch_.explanation) {
      launch_.held.push_back(stage.buffer = borrow_pinned(buffer_bytes_, launch_.op));
      stage.done.emplace(launch_.device, launch_.op);
    }
    char* free_space = launch_.explanation ? placeholder_address() : stage.buffer.get();
    for (int role = 0; role < kNumRoles; ++role) {
      int64_t bytes = staged_bytes(move, role);
      if (!bytes) continue;
      Move on_cpu = redirect(move, role, free_space, kHost);
      if (is_written(move, role))
        stage.afterwards.push_back(on_cpu);
      else
        cpu::run_move(launch_, on_cpu, ids_.data);
      free_space += bytes;
    }
    on_gpu_(move);
    if (stage.done) stage.done->record(launch_.stream);
  }

  void finish() {
    for (int turn = 0; turn < 2; ++turn) {
      Stage& stage = stages_[(count_ + turn) % 2];
      if (!stage.afterwards.empty()) empty(stage);
    }
  }

 private:
  struct Stage {
    std::shared_ptr<char> buffer;
    std::optional<Event> done;
    std::vector<Move> afterwards;
  };

  void empty(Stage& stage) {
    if (stage.done) stage.done->wait();
    for (const Move& move : stage.afterwards) cpu::run_move(launch_, move, ids_.data);
    stage.afterwards.clear();
  }

  Launch& launch_;
  const HostIds& ids_;
  const int64_t buffer_bytes_;
  const std::function<void(const Move&)>& on_gpu_;
  Stage stages_[2];
  int64_t count_ = 0;
};

}  // namespace

void run_staged(Launch& launch, const Move& original, const HostIds& ids,
                const std::function<void(const Move&)>& on_gpu) {
  // The buffers take the pageable side's order, so that the CPU only copies long runs.
  Move move = original;
  move.sort_axes(move.operands[kSrc].device == kHost ? kSrc : kDst);
  int64_t buffer_bytes = std::min(kBufferBytes, staged_bytes(move));
  explain_route(launch, kStagedRoute, "through two pinned buffers of ", buffer_bytes, " bytes");
  explain_reason(launch, "a GPU can't address pageable memory");
  Stager stager(launch, ids, buffer_bytes, on_gpu);
  for_each_slice(launch, move, buffer_bytes, [&](const Move& slice) { stager.run(slice); });
  stager.finish();
}

bool run_packed(Launch& launch, const Move& original, HostIds& ids, PackBuffer& buffer) {
  Move move = original;
  Role host = move.operands[kSrc].device == kHost ? kSrc : kDst;
  move.sort_axes(host);
  move.operands[host].staged = true;
  const int scales = kSrcScale + host;
  move.operands[scales].staged = move.operands[scales].present && !move.operands[scales].is_constant();
  if (!buffer.data) {
    if (host == kDst) buffer.link_stream = nullptr;
    buffer.bytes = std::min(kPackBytes / (buffer.link_stream ? 2 : 1), staged_bytes(move));
    try {
      buffer.data = static_cast<char*>(scratch(launch, buffer.bytes * (buffer.link_stream ? 2 : 1)));
    } catch (const Error& error) {
      if (error.kind == ErrorKind::kMemory) return false;
      throw;
    }
    for (auto& free : buffer.free) {
      if (buffer.link_stream) free.emplace(launch.device, launch.op).record(launch.stream);
    }
  }
  explain_route(launch, kPackedRoute, "through a GPU buffer of ", buffer.bytes, " bytes");
  for_each_slice(launch, move, buffer.bytes, [&](Move slice) {
    int turn = buffer.link_stream ? buffer.turns++ % 2 : 0;
    std::optional<Event>& free = buffer.free[turn];
    char* const start = buffer.data + turn * buffer.bytes;
    // The host's scales lie in runs too short for the copy engines, so a brief kernel moves them.
    std::optional<Move> scales_across;
    if (slice.operands[scales].staged)
      scales_across = redirect(slice, scales, start + staged_bytes(slice, host), launch.device);
    const bool writes_scales = is_written(slice, scales);
    if (scales_across && !writes_scales) run_kernels(launch, &*scales_across, 1, ids, kScaleSms);
    Move across = redirect(slice, host, start, launch.device);
    if (host == kSrc && free) {
      Launch on_link{launch.op, launch.device, buffer.link_stream};
      free->hold_back(on_link.stream);
      run_dma(on_link, across, ids, buffer.turns == 1);
      order_streams(launch.device, on_link.stream, launch.device, launch.stream, launch.op);
    } else if (host == kSrc) {
      run_dma(launch, across, ids);
    }
    run_kernels(launch, &slice, 1, ids, 0);
    if (scales_across && writes_scales) run_kernels(launch, &*scales_across, 1, ids, kScaleSms);
    if (host == kDst) run_dma(launch, across, ids);
    if (free) free->record(launch.stream);
  });
  return true;
}

}  // namespace kv::cuda
