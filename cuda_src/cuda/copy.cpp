// From moves to kernel launches: which axes make a row, how many lanes share it, and how large the grid is.
#include "cuda/copy.h"

#include <cstdlib>

#include "core/knob.h"
#include "cuda/memory.h"
#include "cuda/residence.h"
#include "cuda/runtime.h"
#include "cuda/walk.h"
#include "plan/plan.h"

namespace kv::cuda {
namespace {

constexpr int kCtaThreads = 256;
// A row stops taking in axes once it has this many items; each further axis costs a division for each item.
constexpr int64_t kEnoughRowItems = 512;
// A row shorter than this may take in axes out of memory order.
constexpr int64_t kShortRowItems = 32;
// Lanes of a group, as powers of two. Eight 16-byte lanes fill a cache line.
constexpr int kFewestLaneBits = 3, kMostLaneBits = 5;

// A plan cut into rows, chunks and lanes.
struct Cut {
  Plan plan;
  int num_inner, lane_bits;
  int64_t row_items, chunks_per_row;

  double num_units() const {
    double units = double(chunks_per_row);
    for (int axis = num_inner; axis < plan.move.axes.size(); ++axis)
      units *= double(plan.move.axes[axis].size);
    return units;
  }
};

bool can_be_inner(const MoveAxis& axis) {
  auto fits = [](Step step) { return std::abs(step.bytes) <= INT32_MAX; };
  return axis.is_plain() && std::all_of(axis.steps, axis.steps + kNumRoles, fits);
}

// Plans a move so that its axes count the kernel's items.
void plan_items(const Move& original, Plan& plan) {
  // Across the link, the host's side decides the order: its transactions are the scarce ones.
  Role lead = original.operands[kSrc].device == kHost ? kSrc : kDst;
  if (KV_KNOB("KV_FLIP", 0)) lead = Role(1 - lead);
  make_plan(original, {lead, KV_KNOB("KV_PATCH", 128), 16}, plan);
  Move& move = plan.move;
  if (plan.shape == Shape::kRuns && plan.run_bytes > plan.width_bytes) {
    move.axes.insert(0, {plan.run_bytes / plan.width_bytes, {{plan.width_bytes}, {plan.width_bytes}}});
  } else if (plan.shape == Shape::kElements && plan.vector_elements > 1) {
    move.axes[0] = move.axes[0].coarsened(plan.vector_elements);
  }
}

void choose_row(Cut& cut) {
  Move& move = cut.plan.move;
  cut.num_inner = 0;
  cut.row_items = 1;
  for (int index = 0; index < move.axes.size() && cut.num_inner < kMaxInnerAxes; ++index) {
    if (move.computes_scales() ? index >= cut.plan.num_row_axes : cut.row_items >= kEnoughRowItems) break;
    if (!can_be_inner(move.axes[index])) {
      if (cut.row_items >= kShortRowItems) break;
      continue;
    }
    cut.row_items *= move.axes[index].size;
    move.axes.move_to(index, cut.num_inner++);
  }
}

void choose_lanes(Cut& cut) {
  const Plan& plan = cut.plan;
  int64_t items = plan.shape == Shape::kRuns    ? run_items(plan.width_bytes)
                  : plan.shape == Shape::kTiles ? 1
                                                : kConvertItems;
  int most = plan.move.computes_scales() ? 5 : KV_KNOB("KV_LANES", kMostLaneBits);
  // The widest group that leaves under a fifth of its places idle, or failing that the narrowest allowed.
  cut.lane_bits = most;
  auto places = [&] { return ceil_div(cut.row_items, items << cut.lane_bits) * (items << cut.lane_bits); };
  while (cut.lane_bits > kFewestLaneBits && (places() - cut.row_items) * 5 > places()) --cut.lane_bits;
  while (cut.lane_bits > 0 && (int64_t{1} << (cut.lane_bits - 1)) >= cut.row_items) --cut.lane_bits;
  cut.chunks_per_row = plan.move.computes_scales() ? 1 : ceil_div(cut.row_items, items << cut.lane_bits);
}

// Whether two byte moves differ only in where they start, so that they can be pieces of one launch.
bool same_shape(const Cut& a, const Cut& b) {
  const Plan &p = a.plan, &q = b.plan;
  const Move &m = p.move, &n = q.move;
  if (m.work != Work::kBytes || p.shape != q.shape || p.run_bytes != q.run_bytes ||
      p.width_bytes != q.width_bytes ||
      (p.shape == Shape::kTiles && !std::equal(p.tile_strides, p.tile_strides + 2, q.tile_strides)) ||
      m.first_pair != n.first_pair || m.first_token != n.first_token ||
      m.skip_equal_ids != n.skip_equal_ids) {
    return false;
  }
  auto same_axis = [](const MoveAxis& x, const MoveAxis& y) {
    return x.size == y.size && x.pairs == y.pairs && x.tokens == y.tokens &&
           std::equal(x.steps, x.steps + 2, y.steps);
  };
  auto same_list = [](const Ids& x, const Ids& y) {
    return x.place == y.place && x.wide == y.wide && x.stride == y.stride && x.limit == y.limit;
  };
  auto same_operand = [](const Operand& x, const Operand& y) {
    return x.device == y.device &&
           std::equal(x.digits.begin(), x.digits.end(), y.digits.begin(), y.digits.end(),
                      [](const Digit& c, const Digit& d) { return c.base == d.base && c.step == d.step; });
  };
  return std::equal(m.axes.begin(), m.axes.end(), n.axes.begin(), n.axes.end(), same_axis) &&
         std::equal(m.lists, m.lists + kNumLists, n.lists, same_list) &&
         std::equal(m.operands, m.operands + 2, n.operands, same_operand);
}

class Launcher {
 public:
  Launcher(Launch& launch, HostIds& ids, int max_sms) : launch_(launch), ids_(ids), max_sms_(max_sms) {}

  // Kernels count in 32 bits and unroll a fixed number of axes; a larger plan is halved until it fits.
  void add(Cut& cut) {
    Move& move = cut.plan.move;
    choose_row(cut);
    choose_lanes(cut);
    int outer = 0, smallest = -1;
    for (int axis = 0; axis < move.axes.size(); ++axis) {
      int64_t size = move.axes[axis].size;
      if (axis < cut.num_inner || size == 1) continue;
      if (!outer++ || size < move.axes[smallest].size) smallest = axis;
    }
    if (outer <= kMaxOuterAxes && cut.row_items <= kMostItems && cut.num_units() <= kMostUnits)
      return enqueue(cut);
    int axis = outer > kMaxOuterAxes ? smallest : axis_to_halve(cut);
    int64_t size = move.axes[axis].size;
    Cut rest = cut;
    move.slice(axis, 0, size / 2);
    rest.plan.move.slice(axis, size / 2, size - size / 2);
    add(cut);
    add(rest);
  }

  void flush() {
    if (!num_pieces_) return;
    const Plan& plan = first_.plan;
    if (plan.shape == Shape::kRuns)
      launch_runs(launch_, close(bytes_), bytes_, plan.width_bytes);
    else
      launch_tiles(launch_, close(bytes_), bytes_,
                   {int(plan.run_bytes), {plan.tile_strides[0], plan.tile_strides[1]}});
    num_pieces_ = 0;
  }

 private:
  static constexpr int64_t kMostItems = 1 << 30;
  static constexpr double kMostUnits = (1 << 30) / Walk<2>::kMaxPieces;

  // The longest axis of an overlong row, or else the longest outside it.
  static int axis_to_halve(const Cut& cut) {
    const auto& axes = cut.plan.move.axes;
    bool in_row = cut.row_items > kMostItems || cut.chunks_per_row > kMostUnits;
    auto longest = std::max_element(axes.begin() + (in_row ? 0 : cut.num_inner),
                                    in_row ? axes.begin() + cut.num_inner : axes.end(),
                                    [](const MoveAxis& a, const MoveAxis& b) { return a.size < b.size; });
    return int(longest - axes.begin());
  }

  void enqueue(const Cut& cut) {
    if (num_pieces_ == Walk<2>::kMaxPieces ||
        (num_pieces_ && (!same_shape(first_, cut) || KV_KNOB("KV_APART", 0))))
      flush();
    const Move& move = cut.plan.move;
    if (move.work == Work::kBytes) {
      if (!num_pieces_) first_ = cut, open(bytes_, cut);
      return add_piece(bytes_, move);
    }
    Walk<4> walk;
    open(walk, cut);
    add_piece(walk, move);
    Conversion conversion{move.work,
                          {move.types[0], move.types[1]},
                          {move.scales[0], move.scales[1]},
                          {move.operands[kSrcScale].present, move.operands[kDstScale].present},
                          cut.plan.vector_elements > 1};
    (move.computes_scales() ? launch_quantise : launch_convert)(launch_, close(walk), walk, conversion);
    num_pieces_ = 0;
  }

  template <int kRoles>
  void open(Walk<kRoles>& walk, const Cut& cut) {
    using IdList = typename Walk<kRoles>::IdList;
    const Move& move = cut.plan.move;
    walk.num_units = uint32_t(cut.num_units());
    walk.row_items = uint32_t(cut.row_items);
    walk.lane_bits = cut.lane_bits;
    walk.chunks_per_row = Divisor::of(uint32_t(cut.chunks_per_row));
    walk.first_pair = int32_t(move.first_pair);
    walk.first_token = int32_t(move.first_token);
    walk.zero_missing = move.zero_missing;
    walk.skip_equal_ids = move.skip_equal_ids;
    walk.faults = fault_sink(launch_);
    walk.num_inner = cut.num_inner;
    walk.num_outer = 0;
    walk.inner[0] = {};
    for (int index = 0; index < move.axes.size(); ++index) {
      const MoveAxis& axis = move.axes[index];
      Divisor size = Divisor::of(uint32_t(axis.size));
      if (index < cut.num_inner) {
        walk.inner[index] = {size, int32_t(axis.tokens)};
        for (int role = 0; role < kRoles; ++role)
          walk.inner[index].bytes[role] = int32_t(axis.steps[role].bytes);
      } else if (axis.size > 1) {
        auto& outer = walk.outer[walk.num_outer++] = {size, int32_t(axis.pairs), int32_t(axis.tokens)};
        for (int role = 0; role < kRoles; ++role) {
          outer.entries[role] = int32_t(axis.steps[role].entries);
          outer.bytes[role] = axis.steps[role].bytes;
        }
      }
    }
    for (int role = 0; role < kRoles; ++role) {
      walk.num_digits[role] = 0;
      walk.ids_pick_array[role] = false;
      for (const Digit& digit : move.operands[role].digits) {
        walk.digits[role][walk.num_digits[role]++] = {Divisor::of(uint32_t(digit.base)),
                                                      int32_t(digit.step.entries), digit.step.bytes};
        walk.ids_pick_array[role] |= digit.step.entries != 0;
      }
    }
    for (int list = 0; list < kNumLists; ++list) {
      const Ids& ids = move.lists[list];
      auto form = ids.place == Ids::kAbsent                                  ? IdList::kAbsent
                  : ids.place == Ids::kOnHost && ids_.count <= kMaxInlineIds ? IdList::kInline
                  : ids.wide                                                 ? IdList::kInt64
                                                                             : IdList::kInt32;
      // An absent list reads as id 0, which must pass the check.
      walk.lists[list] = {form, uint8_t(ids.kind), form == IdList::kAbsent ? 1 : int32_t(ids.limit),
                          ids.stride};
    }
    if (ids_.count <= kMaxInlineIds) std::copy_n(ids_.data, ids_.count, walk.inline_ids);
  }

  template <int kRoles>
  void add_piece(Walk<kRoles>& walk, const Move& move) {
    auto& piece = walk.pieces[num_pieces_++];
    for (int role = 0; role < kRoles; ++role) {
      const Operand& operand = move.operands[role];
      piece.origins[role] = operand.origin.bytes;
      piece.tables[role] = nullptr;
      if (operand.is_constant())
        piece.origins[role] += reinterpret_cast<int64_t>(device_constants(launch_, *operand.storage));
      else if (operand.storage)
        piece.tables[role] = device_table(launch_, *operand.storage) + operand.origin.entries;
    }
    for (int list = 0; list < kNumLists; ++list) {
      const Ids& ids = move.lists[list];
      piece.lists[list] = ids.start;
      if (ids.place != Ids::kOnHost) continue;
      if (ids_.count <= kMaxInlineIds) {
        piece.lists[list] /= sizeof(int32_t);
        continue;
      }
      if (!ids_.uploaded)
        ids_.uploaded = static_cast<const int32_t*>(upload(launch_, ids_.data, ids_.count * sizeof(int32_t)));
      piece.lists[list] += reinterpret_cast<int64_t>(ids_.uploaded);
    }
  }

  template <int kRoles>
  WalkGrid close(Walk<kRoles>& walk) {
    walk.num_pieces = Divisor::of(num_pieces_);
    walk.num_units *= num_pieces_;
    bool bounded = max_sms_ && max_sms_ < device_info(launch_.device).num_sms;
    unsigned threads =
        bounded ? KV_KNOB("KV_BOUNDED_THREADS", kMaxCtaThreads) : KV_KNOB("KV_THREADS", kCtaThreads);
    unsigned ctas = ceil_div(walk.num_units, threads >> walk.lane_bits);
    if (int cap = KV_KNOB("KV_CTAS", 0)) ctas = std::min<unsigned>(ctas, cap);
    return {bounded ? std::min<unsigned>(ctas, max_sms_) : ctas, threads};
  }

  Launch& launch_;
  HostIds& ids_;
  const int max_sms_;
  // The launch that is gathering pieces.
  int num_pieces_ = 0;
  Cut first_;
  Walk<2> bytes_;
};

}  // namespace

void run_kernels(Launch& launch, const Move* moves, size_t count, HostIds& ids, int max_sms) {
  Launcher launcher(launch, ids, max_sms);
  Cut cut;
  for (size_t index = 0; index < count; ++index) {
    plan_items(moves[index], cut.plan);
    launcher.add(cut);
  }
  launcher.flush();
}

}  // namespace kv::cuda
