// Which moves make panels, and of what shape.
#include <numeric>

#include "copy/cuda/panel_part.h"
#include "core/explanation.h"
#include "runtime/device.h"
#include "runtime/residence.h"

namespace kv::cuda {
namespace {

constexpr int64_t kMostCount = 1 << 29;  // of pairs, and of panels

bool has_kernel(const Move& move, int device) {
  const int src_bytes = move.element_bytes(kSrc), dst_bytes = move.element_bytes(kDst);
  if (move.work == Work::kScalesOnly || move.operands[kSrc].device != device ||
      move.operands[kDst].device != device) {
    return false;
  }
  return move.work == Work::kBytes ? src_bytes <= 2 : src_bytes + dst_bytes == 3;
}

// A quick answer for most moves.
bool has_plain_rows(const Move& move) {
  return std::all_of(move.axes.begin(), move.axes.end(), [&](const MoveAxis& axis) {
    return !axis.in_row || (is_contiguous(axis, kSrc, move.element_bytes(kSrc)) &&
                            is_contiguous(axis, kDst, move.element_bytes(kDst)));
  });
}

bool same_list(const Ids& a, const Ids& b) {
  return a.place == b.place && a.rule.high == b.rule.high &&
         (a.place != Ids::kOnHost || a.first_host_id == b.first_host_id) &&
         (a.place != Ids::kOnGpu || (a.on_gpu.data == b.on_gpu.data && a.on_gpu.same_layout(b.on_gpu)));
}

// Whether two moves do the same with the same pairs.
bool same_work(const Move& a, const Move& b) {
  auto same_side = [&](Role side) {
    const Format &x = a.formats[side], &y = b.formats[side];
    return x.dtype == y.dtype && x.itemsize == y.itemsize && x.scale == y.scale &&
           a.operands[kSrcScale + side].present == b.operands[kSrcScale + side].present;
  };
  return a.work == b.work && same_side(kSrc) && same_side(kDst) && a.first_pair == b.first_pair &&
         a.zero_missing == b.zero_missing && a.skip_equal_ids == b.skip_equal_ids &&
         std::equal(a.lists, a.lists + kNumLists, b.lists, same_list);
}

bool same_sizes(const PanelPart& a, const PanelPart& b) {
  auto same_size = [](const MoveAxis& x, const MoveAxis& y) { return x.size == y.size; };
  const auto &x = a.move.axes, &y = b.move.axes;
  return a.width == b.width && std::equal(x.begin(), x.end(), y.begin(), y.end(), same_size);
}

class PanelPlanner {
 public:
  PanelPlanner(Launch& launch, PanelPart* parts, int num_parts, Panels& panels)
      : launch_(launch),
        parts_(parts),
        end_(parts + num_parts),
        first_(parts->move),
        has_slots_(parts->has_slots() || end_[-1].has_slots()),
        panels_(panels),
        shape_(panels.shape) {}

  // False if panels can't take the parts, or would gain nothing.
  bool run(HostIds& ids) {
    if (!gains() || !all_parts([&](PanelPart& part) { return name_panel_axes(part, has_slots_); }) ||
        !describe_pairs() || !choose_shape() || !count_panels() || !lay_out_shared_memory()) {
      return false;
    }
    for (int part = 0; parts_ + part != end_; ++part) {
      for (int array = 0; array < kPanelArrays; ++array)
        panels_.arrays[part][array] = rows_of(parts_[part].move, role_of(array));
    }
    describe_lists(launch_, first_, ids, panels_.ids);
    panels_.conversion = conversion_of(first_);
    if (launch_.explanation) explain();
    return true;
  }

 private:
  template <class Test>
  bool all_parts(Test test) const {
    return std::all_of(parts_, end_, test);
  }

  int64_t size_of(AxisName name) const { return first_.axes[name].size; }

  // A small copy needs as many CTAs as it can get.
  bool is_small() const { return first_.count() * parts_->width < kManyItems; }

  Role role_of(int array) const {
    return array != kPanelScales ? Role(array) : first_.element_bytes(kSrc) == 1 ? kSrcScale : kDstScale;
  }

  // Whole blocks that keep their order and their bytes are better off as runs.
  bool gains() const {
    return !all_parts([&](const PanelPart& part) {
      const bool keeps_order = part.sides[kSrc].order == part.sides[kDst].order;
      return !part.has_sheets() || (first_.work == Work::kBytes && keeps_order && !has_slots_);
    });
  }

  // False unless an id's digits are a block, or for all arrays of its side the same token and block.
  bool describe_pairs() {
    RowLoop& loop = panels_.ids.loop = {};
    loop.first_pair = uint32_t(first_.first_pair);
    loop.by_token = has_slots_;
    loop.zero_missing = first_.zero_missing;
    loop.skip_equal_ids = first_.skip_equal_ids;
    for (Role side : {kSrc, kDst}) {
      int64_t block_size = 1;
      auto has_same_digits = [&](const Operand& operand) {
        if (operand.digits.size() <= 1) return true;
        if (block_size == 1) block_size = operand.digits[0].base;
        return has_slots_ && operand.digits.size() == 2 && operand.digits[0].base == block_size;
      };
      auto has_linear_rows = [&](const PanelPart& part) {
        return has_same_digits(part.move.operands[side]) &&
               has_same_digits(part.move.operands[kSrcScale + side]);
      };
      if (!all_parts(has_linear_rows)) return false;
      loop.block_sizes[side] = FastDivmod::of(uint32_t(block_size));
      loop.first_pairs[side] = loop.first_pair;
      loop.by_pair[side] = first_.lists[side].place == Ids::kAbsent;
    }
    return first_.first_pair + size_of(kBlock) <= kMostCount;
  }

  // A panel has whole blocks of both sides, and enough heads to repay the lookup of a line. False if its CTA
  // would be too large.
  bool choose_shape() {
    int64_t block_lines = 1;
    for (int part = 0; parts_ + part != end_; ++part) {
      for (Role role : {kSrc, kDst}) {
        const PanelSide& side = panels_.sides[part][role] = parts_[part].sides[role];
        if (side.order != PanelSide::kRows) block_lines = std::lcm(block_lines, side.sheet_lines.value);
      }
    }
    const int64_t places = parts_->width / kVectorElements,
                  head_threads = block_lines / kVectorElements * places;
    const int64_t heads = choose_heads(places, head_threads), block_threads = heads * head_threads;
    if (block_threads > kMaxTransposingThreads) return false;
    const int64_t block_pairs = block_lines / size_of(kToken);
    const int64_t wanted_blocks = ceil_div(is_small() ? 32 : kFewestPanelThreads, block_threads);
    const int64_t blocks = std::min(
        {wanted_blocks, kMaxTransposingThreads / block_threads, ceil_div(size_of(kBlock), block_pairs)});
    shape_ = {uint32_t(end_ - parts_)};
    shape_.parts_apart = shape_.num_parts == 2 && (is_small() || first_.work == Work::kBytes);
    shape_.lines = FastDivmod::of(uint32_t(blocks * block_lines));
    shape_.heads = FastDivmod::of(uint32_t(heads));
    shape_.places = FastDivmod::of(uint32_t(places));
    shape_.rows = shape_.lines.value * shape_.heads.value;
    shape_.busy_threads = uint32_t(blocks * block_threads);
    shape_.threads = ceil_div(shape_.busy_threads, 32u) * 32;
    shape_.panel_pairs = uint32_t(blocks * block_pairs);
    return true;
  }

  int64_t choose_heads(int64_t places, int64_t head_threads) const {
    if (is_small() || !all_parts([](const PanelPart& part) { return part.move.axes[kHead].is_plain(); }))
      return 1;
    const int64_t good_line = first_.work == Work::kBytes ? kGoodBytePanelLine : kGoodPanelLine;
    int64_t heads = 1;
    for (int64_t next = 2; heads * places < good_line && next * head_threads <= kGoodPanelThreads; ++next) {
      if (size_of(kHead) % next == 0) heads = next;
    }
    return heads;
  }

  // False if they are too many.
  bool count_panels() {
    const int64_t head_panels = size_of(kHead) / shape_.heads.value;
    const int64_t pair_panels = ceil_div<int64_t>(size_of(kBlock), shape_.panel_pairs);
    if (double(head_panels) * double(pair_panels) * double(size_of(kLayer)) > kMostCount) return false;
    const MoveAxis& layers = first_.axes[kLayer];
    shape_.layers_are_near =
        std::min(first_.distance(layers, kSrc), first_.distance(layers, kDst)) < kNearBytes;
    shape_.num_panels = uint32_t(head_panels * pair_panels * layers.size);
    shape_.pair_lines = FastDivmod::of(uint32_t(size_of(kToken)));
    shape_.head_panels = FastDivmod::of(uint32_t(head_panels));
    shape_.middle_panels = FastDivmod::of(uint32_t(shape_.layers_are_near ? layers.size : pair_panels));
    shape_.num_pairs = uint32_t(size_of(kBlock));
    return true;
  }

  // The parts share their images, but for a source's two that one CTA fills together. False if the GPU has
  // too little.
  bool lay_out_shared_memory() {
    auto take = [&](size_t bytes) {
      const uint32_t start = shape_.shared_bytes;
      shape_.shared_bytes += uint32_t(ceil_div<size_t>(bytes, kLineBytes) * kLineBytes);
      return start;
    };
    const bool converts = first_.work != Work::kBytes, narrows = converts && first_.element_bytes(kDst) == 1;
    take(shape_.num_parts * kPanelArrays * shape_.lines.value * sizeof(char*));
    shape_.scales_start = take(converts * shape_.num_parts * shape_.rows * sizeof(float));
    shape_.dividers_start = take(narrows * shape_.rows * kChunkBytes);
    shape_.largest_start = take(first_.computes_scales() * shape_.rows * shape_.odd_places() * sizeof(float));
    for (Role role : {kSrc, kDst}) {
      uint32_t start = 0;
      for (uint32_t part = 0; part < shape_.num_parts; ++part) {
        PanelSide& side = panels_.sides[part][role];
        if (side.order == PanelSide::kRows) continue;
        if (!start || (role == kSrc && !shape_.parts_apart))
          start = take(shape_.rows * parts_->width * first_.element_bytes(role));
        side.image_start = start;
      }
    }
    return shape_.shared_bytes <= uint32_t(device_info(launch_.device).max_shared_bytes);
  }

  LinearRows rows_of(const Move& move, Role role) const {
    const Operand& operand = move.operands[role];
    if (!operand.present) return {};
    Step steps[kDim];
    for (int name = 0; name < kDim; ++name) steps[name] = move.axes[name].steps[role];
    if (const auto& digits = operand.digits; digits.size()) {
      if (has_slots_) steps[kToken] = digits[0].step;
      steps[kBlock] =
          digits.size() > 1 ? digits[1].step : digits[0].step * panels_.ids.loop.block_sizes[role & 1].value;
    }
    const DeviceOrigin origin = device_origin(launch_, operand);
    LinearRows rows{origin.table, origin.bytes};
    for (int name = 0; name < kDim; ++name) {
      rows.bytes[name] = steps[name].bytes;
      rows.entries[name] = int32_t(steps[name].entries);
    }
    return rows;
  }

  void explain() const {
    const std::string conversion =
        concatenate(format_text(first_.formats[kSrc]), " to ", format_text(first_.formats[kDst]), ", in ");
    explain_route(launch_, kKernelRoute, first_.work == Work::kBytes ? "" : conversion, "panels of ",
                  shape_.lines.value, " tokens x ", shape_.heads.value, " heads");
  }

  Launch& launch_;
  PanelPart *const parts_, *const end_;
  const Move& first_;
  const bool has_slots_;  // the pairs are a panel's lines, and not blocks of them
  Panels& panels_;
  PanelShape& shape_;
};

}  // namespace

int plan_panels(Launch& launch, const Move* moves, size_t count, HostIds& ids, Panels& panels) {
  // The values are the first move's other half, or the second move.
  const Move& first = moves[0];
  auto joins_parts = [](const MoveAxis& axis) { return axis.joins_parts; };
  const int kv_axis =
      int(std::find_if(first.axes.begin(), first.axes.end(), joins_parts) - first.axes.begin());
  const bool has_both = kv_axis < first.axes.size();
  const bool has_next =
      !has_both && count > 1 && has_kernel(moves[1], launch.device) && same_work(first, moves[1]);
  const Move& second = moves[has_next];
  if (!has_kernel(first, launch.device) || (has_plain_rows(first) && has_plain_rows(second))) return 0;

  PanelPart parts[] = {{first}, {second}};
  for (int part = 0; has_both && part < 2; ++part) parts[part].move.slice(kv_axis, part, 1);
  if (!find_panel_rows(parts[0])) return 0;
  const bool has_values =
      (has_both || has_next) && find_panel_rows(parts[1]) && same_sizes(parts[0], parts[1]);
  if ((has_both && !has_values) || !PanelPlanner(launch, parts, 1 + has_values, panels).run(ids)) return 0;
  return 1 + (has_next && has_values);
}

}  // namespace kv::cuda
