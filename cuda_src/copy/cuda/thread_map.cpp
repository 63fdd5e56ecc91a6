#include "copy/cuda/thread_map.h"

#include <cstdlib>

#include "copy/cuda/params.h"

namespace kv::cuda {
namespace {

constexpr int64_t kMostAxisItems = 1 << 30;
constexpr double kMostUnits = (1 << 30) / CopyParams<2>::kMaxPieces;

// Plans a move so that its axes count the kernel's items.
void plan_items(const Move& original, Plan& plan) {
  // Across the link, the host's side decides the order: its transactions are the scarce ones.
  Role lead = original.operands[kSrc].device == kHost ? kSrc : kDst;
  make_plan(original, {lead, kPatchBytes, kPatchItems}, plan);
  Move& move = plan.move;
  if (plan.shape == Shape::kRuns && plan.run_bytes > plan.width_bytes) {
    move.axes.insert(0, {plan.run_bytes / plan.width_bytes, {{plan.width_bytes}, {plan.width_bytes}}});
  } else if (plan.shape == Shape::kElements && plan.vector_elements > 1) {
    move.axes[0] = move.axes[0].coarsened(plan.vector_elements);
  }
}

bool stays_in_group(const Move& move, const MoveAxis& axis) { return move.computes_scales() && axis.in_row; }

// Brings the innermost axes that lanes can count to the front, and returns how many there are: at least one.
int gather_inner_axes(Move& move) {
  auto fits = [](Step step) { return std::abs(step.bytes) <= INT32_MAX; };
  int count = 0;
  for (int index = 0; index < move.axes.size() && count <= kMaxShortAxes; ++index) {
    const MoveAxis& axis = move.axes[index];
    if (axis.is_plain() && std::all_of(axis.steps, axis.steps + kNumRoles, fits) &&
        (axis.in_row || !move.computes_scales())) {
      move.axes.move_to(index, count++);
    }
  }
  if (count == 0) move.axes.insert(count++, {1});
  return count;
}

// Takes the widest group that is well used, or failing that the best used.
void choose_group(ThreadMap& map, bool bounded) {
  const Plan& plan = map.plan;
  const int num_inner = gather_inner_axes(map.plan.move);
  const auto& axes = plan.move.axes;
  const Tuning tuning = tuning_for(plan, bounded);
  const int64_t turns = tuning.items * (bounded || plan.move.count() >= kManyItems ? tuning.rounds : 1);
  double best_use = 0;
  for (int group_bits = tuning.group_bits; group_bits >= 0; --group_bits) {
    int64_t short_items = 1;
    for (int num_short = 0, bits = group_bits; num_short < num_inner && bits >= 0; ++num_short) {
      int64_t size = axes[num_short].size, chunk = turns << bits;
      double use = double(short_items * size) / double(ceil_div(size, chunk) * (turns << group_bits));
      if (use > best_use && (group_bits >= kFewestGroupBits || short_items * size <= 1 << group_bits)) {
        best_use = use;
        map.num_short = num_short, map.group_bits = group_bits, map.along_bits = bits,
        map.chunk_items = chunk;
        if (use >= kGoodUse) return;
      }
      if (group_bits > kWarpBits) break;
      short_items *= size;
      bits -= bits_for(size);
    }
  }
}

// The axis to halve if a kernel can't take the map, else -1.
int axis_to_halve(const ThreadMap& map) {
  const Move& move = map.plan.move;
  if (map.long_axis().size > kMostAxisItems) return map.num_short;
  int shortest = -1, longest = -1;
  for (int index = map.num_short + 1; index < move.axes.size(); ++index) {
    if (stays_in_group(move, move.axes[index])) continue;
    if (shortest < 0 || move.axes[index].size < move.axes[shortest].size) shortest = index;
    if (longest < 0 || move.axes[index].size > move.axes[longest].size) longest = index;
  }
  if (move.axes.size() - map.num_short - 1 > kMaxOuterAxes) return shortest;
  if (map.num_units() <= kMostUnits) return -1;
  return longest < 0 ? map.num_short : longest;
}

void fit(ThreadMap& map, bool bounded, const std::function<void(const ThreadMap&)>& emit) {
  Move& move = map.plan.move;
  move.drop_unit_axes();
  choose_group(map, bounded);
  int axis = axis_to_halve(map);
  if (axis < 0) return emit(map);
  int64_t size = move.axes[axis].size;
  ThreadMap rest = map;
  move.slice(axis, 0, size / 2);
  rest.plan.move.slice(axis, size / 2, size - size / 2);
  fit(map, bounded, emit);
  fit(rest, bounded, emit);
}

}  // namespace

double ThreadMap::num_units() const {
  double units = double(num_chunks());
  for (int axis = num_short + 1; axis < plan.move.axes.size(); ++axis)
    units *= double(plan.move.axes[axis].size);
  return units;
}

void map_threads(const Move& move, bool bounded, const std::function<void(const ThreadMap&)>& emit) {
  ThreadMap map;
  plan_items(move, map.plan);
  fit(map, bounded, emit);
}

bool same_shape(const ThreadMap& a, const ThreadMap& b) {
  const Plan &p = a.plan, &q = b.plan;
  const Move &m = p.move, &n = q.move;
  if (m.work != Work::kBytes || a.num_short != b.num_short || a.group_bits != b.group_bits ||
      a.chunk_items != b.chunk_items || p.shape != q.shape || p.run_bytes != q.run_bytes ||
      p.width_bytes != q.width_bytes || p.reads_lines != q.reads_lines ||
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

}  // namespace kv::cuda
