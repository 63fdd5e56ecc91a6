// From thread maps to kernel launches.
#include "copy/cuda/copy.h"

#include "copy/cuda/panels.h"
#include "copy/cuda/thread_map.h"
#include "core/explanation.h"
#include "runtime/device.h"
#include "runtime/memory.h"
#include "runtime/residence.h"

namespace kv::cuda {
namespace {

template <int kRoles>
void describe_axes(const ThreadMap& map, CopyParams<kRoles>& params) {
  const Move& move = map.plan.move;
  params.num_units = uint32_t(map.num_units());
  params.group_bits = map.group_bits;
  params.end_pair = map.end_pair;
  params.num_short = map.num_short;
  params.num_outer = 0;
  params.chunk_items = int32_t(map.chunk_items);
  params.num_chunks = FastDivmod::of(uint32_t(map.num_chunks()));
  for (int index = 0; index < move.axes.size(); ++index) {
    const MoveAxis& axis = move.axes[index];
    if (index <= map.num_short) {
      bool is_long = index == map.num_short;
      auto& inner = is_long ? params.long_axis : params.short_axes[index];
      inner = {int32_t(axis.size), int32_t(axis.tokens), is_long ? map.along_bits : bits_for(axis.size)};
      for (int role = 0; role < kRoles; ++role) inner.bytes[role] = int32_t(axis.steps[role].bytes);
    } else {
      auto& outer = params.outer[params.num_outer++];
      outer = {FastDivmod::of(uint32_t(axis.size)), int32_t(axis.pairs), int32_t(axis.tokens)};
      for (int role = 0; role < kRoles; ++role) {
        outer.entries[role] = int32_t(axis.steps[role].entries);
        outer.bytes[role] = axis.steps[role].bytes;
      }
    }
  }
  for (int role = 0; role < kRoles; ++role)
    params.turn_bytes[role] = map.long_axis().steps[role].bytes * (1 << map.along_bits);
}

template <int kRoles>
void describe_ids(const Move& move, const HostIds& host_ids, CopyParams<kRoles>& params) {
  using IdList = typename CopyParams<kRoles>::IdList;
  params.first_pair = int32_t(move.first_pair);
  params.first_token = int32_t(move.first_token);
  params.zero_missing = move.zero_missing;
  params.skip_equal_ids = move.skip_equal_ids;
  params.has_scales = move.operands[kSrcScale].present || move.operands[kDstScale].present;
  params.ids_pick_arrays = false;
  params.id_kind = move.lists[move.lists[kSrcIds].place == Ids::kAbsent ? kDstIds : kSrcIds].rule.kind;
  for (int role = 0; role < kRoles; ++role) {
    int place = params.num_digits[role] = move.operands[role].digits.size();
    params.digits[role][0] = {};
    for (const Digit& digit : move.operands[role].digits) {
      params.digits[role][--place] = {FastDivmod::of(uint32_t(digit.base)), int32_t(digit.step.entries),
                                      digit.step.bytes};
      params.ids_pick_arrays |= digit.step.entries != 0;
    }
  }
  bool inlined = host_ids.count <= kMaxInlineIds;
  for (int list = 0; list < kNumLists; ++list) {
    const Ids& ids = move.lists[list];
    auto& described = params.lists[list];
    described = {IdList::kInMemory, int32_t(ids.rule.high + (list != kTokenCounts)), ids.on_gpu};
    if (ids.place == Ids::kAbsent)
      described = {IdList::kAbsent, 1};  // it reads as id 0, which must pass the check
    else if (ids.place == Ids::kOnHost && inlined)
      described.place = IdList::kInline;
    else if (ids.place == Ids::kOnHost)
      described.array.strides[0] = sizeof(int32_t);
  }
  if (inlined) std::copy_n(host_ids.data, host_ids.count, params.inline_ids);
}

class Launcher {
 public:
  Launcher(Launch& launch, HostIds& ids, int max_sms)
      : launch_(launch),
        ids_(ids),
        max_sms_(max_sms && max_sms < device_info(launch.device).num_sms ? max_sms : 0) {}

  bool is_bounded() const { return max_sms_ != 0; }

  // A byte move waits for others of its shape, unless it is the last.
  void add(const ThreadMap& map, bool last) {
    if (num_pieces_ == CopyParams<2>::kMaxPieces || (num_pieces_ && !same_shape(first_, map)))
      launch_bytes(first_, false);
    if (map.plan.move.work != Work::kBytes) return launch_elements(map, last);
    if (!num_pieces_) open(bytes_, map);
    add_piece(bytes_, map.plan.move);
    if (last)
      launch_bytes(map, true);
    else if (num_pieces_ == 1)
      first_ = map;
  }

  void add(Panels& panels, bool last) {
    if (num_pieces_) launch_bytes(first_, false);
    panels.overlap = next_overlap(true, last);
    launch_panels(launch_, panels);
  }

 private:
  // Whether a launch loads as streaming.cuh says, where its kernel can.
  bool is_large_and_local(const Move& move, int item_bytes) const {
    return move.operands[kSrc].device == launch_.device &&
           move.count() * item_bytes * num_pieces_ >= kStreamedBytes;
  }

  Batch batch_for(const ThreadMap& map) const {
    Batch batch = batch_of(map, is_bounded());
    // A copy that narrows its numbers loses 5% by it.
    const Move& move = map.plan.move;
    batch.streams = map.reads_whole_rows() && is_large_and_local(move, map.item_bytes()) &&
                    move.element_bytes(kSrc) <= move.element_bytes(kDst);
    batch.prefetches_ends = move.operands[kDst].device == launch_.device && map.writes_parts_of_sectors();
    return batch;
  }

  // A bounded launch would take more SMs by overlapping, and scales that are computed alone are read next.
  Overlap overlap_for(const ThreadMap& map, bool last) {
    const Work work = map.plan.move.work;
    return next_overlap(!is_bounded() && (work == Work::kBytes || (map.batched && work != Work::kScalesOnly)),
                        last);
  }

  Overlap next_overlap(bool can, bool last) {
    const Overlap overlap{can && !last, can && has_leader_};
    has_leader_ = overlap.leads;
    return overlap;
  }

  void launch_bytes(const ThreadMap& map, bool last) {
    bytes_.overlap = overlap_for(map, last);
    const Plan& plan = map.plan;
    const Move& move = plan.move;
    if (map.batched) {
      const Batch batch = batch_for(map);
      const unsigned ctas = close(bytes_, map, batch.lines);
      if (map.vectors.interleaved)
        return launch_vectors(launch_, ctas, bytes_, batch, map.vectors, move.element_bytes(kSrc));
      return launch_lines(launch_, ctas, bytes_, batch, plan.width_bytes);
    }
    const bool streams = plan.reads_lines && is_large_and_local(move, plan.width_bytes);
    CopyGrid grid = close(bytes_, map);
    grid.streams = streams;
    if (plan.shape == Shape::kRuns) return launch_runs(launch_, grid, bytes_, plan.width_bytes);
    launch_tiles(launch_, grid, bytes_, {int(plan.run_bytes), {plan.tile_strides[0], plan.tile_strides[1]}});
  }

  void launch_elements(const ThreadMap& map, bool last) {
    const Move& move = map.plan.move;
    CopyParams<4> params;
    open(params, map);
    params.overlap = overlap_for(map, last);
    add_piece(params, move);
    const Conversion conversion = conversion_of(move, map.vectors);
    if (map.batched) {
      Batch batch = batch_for(map);
      const unsigned ctas = close_grid(params, map, taper(batch, params.num_units));
      return launch_convert(launch_, ctas, params, batch, conversion);
    }
    uint32_t row_units = 1;
    if (move.computes_scales()) {
      row_units = uint32_t(map.num_chunks());
      for (int axis = map.num_short + 1; axis < move.axes.size(); ++axis) {
        if (move.axes[axis].in_row) row_units *= uint32_t(move.axes[axis].size);
      }
    }
    params.num_units /= row_units;
    const CopyGrid grid = close(params, map);
    launch_scalars(launch_, grid, params, conversion, row_units);
  }

  template <int kRoles>
  void open(CopyParams<kRoles>& params, const ThreadMap& map) {
    describe_axes(map, params);
    describe_ids(map.plan.move, ids_, params);
    params.faults = fault_sink(launch_);
  }

  template <int kRoles>
  void add_piece(CopyParams<kRoles>& params, const Move& move) {
    auto& piece = params.pieces[num_pieces_++];
    for (int role = 0; role < kRoles; ++role) {
      const DeviceOrigin origin = device_origin(launch_, move.operands[role]);
      piece.tables[role] = origin.table;
      piece.origins[role] = origin.bytes;
    }
    for (int list = 0; list < kNumLists; ++list) piece.lists[list] = start_of(move.lists[list]);
  }

  // An address on the GPU, or an index into the inline ids.
  int64_t start_of(const Ids& ids) {
    if (ids.place != Ids::kOnHost) return reinterpret_cast<int64_t>(ids.on_gpu.data);
    if (ids_.count <= kMaxInlineIds) return ids.first_host_id;
    return reinterpret_cast<int64_t>(ids_.on_gpu(launch_) + ids.first_host_id);
  }

  // Leaves as many lines as the GPU holds at once to batches of one round, and returns the number of batches.
  unsigned taper(Batch& batch, uint32_t num_lines) const {
    const uint32_t resident = device_info(launch_.device).num_sms * (kMaxCtaThreads / batch.threads);
    const uint32_t last_lines = is_bounded() ? 0 : resident * batch.lines;
    batch.whole_batches = (num_lines - std::min(num_lines, last_lines)) / batch.lines;
    return batch.whole_batches +
           ceil_div(num_lines - batch.whole_batches * batch.lines, batch.round_lines.value);
  }

  // Ends a launch's pieces, and returns how many CTAs do the work of these many.
  template <int kRoles>
  unsigned close_grid(CopyParams<kRoles>& params, const ThreadMap& map, unsigned ctas) {
    params.num_pieces = FastDivmod::of(num_pieces_);
    params.num_units *= num_pieces_;
    num_pieces_ = 0;
    if (launch_.explanation) explain(map);
    return is_bounded() ? std::min<unsigned>(ctas, max_sms_) : ctas;
  }

  template <int kRoles>
  unsigned close(CopyParams<kRoles>& params, const ThreadMap& map, unsigned units_per_cta) {
    return close_grid(params, map, ceil_div(params.num_units * num_pieces_, units_per_cta));
  }

  template <int kRoles>
  CopyGrid close(CopyParams<kRoles>& params, const ThreadMap& map) {
    const unsigned threads = is_bounded() ? kMaxCtaThreads : tuning_for(map.plan, false).cta_threads;
    return {close(params, map, threads >> params.group_bits), threads, is_bounded()};
  }

  void explain(const ThreadMap& map) const {
    const Plan& plan = map.plan;
    explain_route(launch_, kKernelRoute, plan_text(plan),
                  is_bounded() ? concatenate(", on ", max_sms_, " SMs") : "");
    if (plan.shape == Shape::kRuns && plan.width_bytes < 16 && !map.vectors.interleaved)
      explain_reason(launch_, "16-byte accesses need runs and strides that are multiples of 16 bytes");
    if (plan.shape == Shape::kElements && !map.batched)
      explain_reason(launch_, "vectors need ", kVectorElements,
                     " contiguous, aligned elements on both sides");
  }

  Launch& launch_;
  HostIds& ids_;
  const int max_sms_;
  bool has_leader_ = false;  // the last launch lets the next overlap it
  // The launch that is gathering pieces.
  int num_pieces_ = 0;
  ThreadMap first_;
  CopyParams<2> bytes_;
};

}  // namespace

DeviceOrigin device_origin(Launch& launch, const Operand& operand) {
  const int64_t bytes = operand.origin.bytes;
  if (operand.is_constant())
    return {nullptr, bytes + reinterpret_cast<int64_t>(device_constants(launch, *operand.storage))};
  return {operand.storage ? device_table(launch, *operand.storage) + operand.origin.entries : nullptr, bytes};
}

void run_kernels(Launch& launch, const Move* moves, size_t count, HostIds& ids, int max_sms) {
  Launcher launcher(launch, ids, max_sms);
  Panels panels;
  for (const Move *move = moves, *const end = moves + count; move != end;) {
    const int in_panels = launcher.is_bounded() ? 0 : plan_panels(launch, move, end - move, ids, panels);
    if (in_panels) {
      move += in_panels;
      launcher.add(panels, move == end);
    } else {
      map_threads(*move, launcher.is_bounded(),
                  [&launcher, last = move + 1 == end](const ThreadMap& map) { launcher.add(map, last); });
      ++move;
    }
  }
}

}  // namespace kv::cuda
