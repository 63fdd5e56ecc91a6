#include "copy/plan/plan.h"

#include "core/error.h"

namespace kv {
namespace {

bool continues(const Move& move, const MoveAxis& inner, const MoveAxis& outer) {
  for (int role = 0; role < move.num_roles(); ++role) {
    if (outer.steps[role] != inner.steps[role] * inner.size) return false;
  }
  return outer.pairs == inner.pairs * inner.size && outer.tokens == inner.tokens * inner.size &&
         (inner.in_row == outer.in_row || !move.computes_scales());
}

void collapse(Move& move) {
  int kept = 0;
  for (const MoveAxis& axis : move.axes) {
    if (kept && continues(move, move.axes[kept - 1], axis))
      move.axes[kept - 1].size *= axis.size;
    else
      move.axes[kept++] = axis;
  }
  move.axes.truncate(kept);
}

// Keeps the first axis, and sorts the others by the shorter of their two sides' steps, in elements.
void interleave_orders(Move& move) {
  auto nearest = [&](int index) {
    auto elements = [&](Role side) {
      return move.distance(move.axes[index], side) / move.element_bytes(side);
    };
    return std::min(elements(kSrc), elements(kDst));
  };
  for (int from = 2; from < move.axes.size(); ++from) {
    int to = from;
    while (to > 1 && nearest(to - 1) > nearest(from)) --to;
    if (to != from) move.axes.move_to(from, to);
  }
}

// Tiles serve where each side is contiguous along a different axis.
bool try_tiles(Plan& plan) {
  Move& move = plan.move;
  int64_t bytes = plan.run_bytes;
  if (bytes > 4 || bytes == 3) return false;
  int along[2] = {find_contiguous(move, kSrc, bytes), find_contiguous(move, kDst, bytes)};
  int side = tile_side_for(bytes);
  for (Role role : {kSrc, kDst}) {
    if (along[role] < 0 || move.axes[along[role]].size % side ||
        address_bits(move, role, along[role]) % (side * bytes)) {
      return false;
    }
  }
  plan.shape = Shape::kTiles;
  plan.tile_side = side;
  for (Role role : {kSrc, kDst}) plan.tile_strides[role] = move.axes[along[1 - role]].steps[role].bytes;
  for (int index : along) move.axes[index] = move.axes[index].coarsened(side);
  return true;
}

// Reorders the innermost axes so that neighbouring items are close together on both sides.
void visit_in_patches(Move& move, const Engine& engine, int64_t item_bytes) {
  if (move.axes.size() < 2 || item_bytes >= engine.patch_bytes || !move.axes[0].is_plain()) return;
  Role other = Role(1 - engine.lead);
  int nearest = 0;
  for (int index = 1; index < move.axes.size(); ++index) {
    if (move.distance(move.axes[index], other) < move.distance(move.axes[nearest], other)) nearest = index;
  }
  if (nearest == 0 || !move.axes[nearest].is_plain()) return;
  move.axes.move_to(nearest, 1);
  int64_t most = std::min(engine.patch_items, ceil_div(engine.patch_bytes, item_bytes)), items = most;
  while (move.axes[0].size % items) --items;
  if (move.axes[0].size == items || 2 * items < most) return;
  move.axes.insert(2, move.axes[0].coarsened(items));
  move.axes[0].size = items;
}

void plan_bytes(Plan& plan, const Engine& engine) {
  Move& move = plan.move;
  plan.shape = Shape::kRuns;
  plan.run_bytes = move.element_bytes(kSrc);
  if (move.axes.size() && is_contiguous(move.axes[0], kSrc, plan.run_bytes) &&
      is_contiguous(move.axes[0], kDst, plan.run_bytes)) {
    plan.run_bytes *= move.axes[0].size;
    move.axes.erase(0);
  }
  int64_t src_bits = plan.run_bytes | address_bits(move, kSrc),
          bits = 16 | src_bits | address_bits(move, kDst);
  plan.reads_lines = src_bits % kLineBytes == 0;
  plan.width_bytes = int(bits & -bits);
  if (engine.patch_bytes == 0) return;
  bool tiled = try_tiles(plan);
  if (tiled) move.drop_unit_axes();
  visit_in_patches(move, engine, plan.run_bytes * (tiled ? plan.tile_side : 1));
}

void plan_elements(Plan& plan) {
  Move& move = plan.move;
  plan.shape = Shape::kElements;
  plan.num_row_axes = 0;
  for (int index = 0; move.computes_scales() && index < move.axes.size(); ++index) {
    if (move.axes[index].in_row) move.axes.move_to(index, plan.num_row_axes++);
  }
}

}  // namespace

bool is_contiguous(const MoveAxis& axis, int role, int64_t bytes) {
  return axis.is_plain() && !axis.tokens && axis.steps[role].bytes == bytes;
}

int find_contiguous(const Move& move, int role, int64_t bytes) {
  for (int index = 0; index < move.axes.size(); ++index) {
    if (is_contiguous(move.axes[index], role, bytes)) return index;
  }
  return -1;
}

int64_t address_bits(const Move& move, int role, int except_axis) {
  const Operand& operand = move.operands[role];
  int64_t bits = operand.origin.bytes | (operand.storage ? operand.storage->address_bits : 0);
  for (const Digit& digit : operand.digits) bits |= digit.step.bytes;
  for (int index = 0; index < move.axes.size(); ++index) {
    if (index != except_axis) bits |= move.axes[index].steps[role].bytes;
  }
  return bits;
}

void fold_table(Move& move, int role, bool may_span_two) {
  Operand& operand = move.operands[role];
  if (!operand.storage || operand.is_constant()) return;
  for (const Digit& digit : operand.digits) {
    if (digit.step.entries) return;
  }
  Step* across = nullptr;
  for (MoveAxis& axis : move.axes) {
    if (!axis.steps[role].entries) continue;
    if (across || axis.size != 2 || !may_span_two) return;
    across = &axis.steps[role];
  }
  auto address = [&](int64_t entry) { return reinterpret_cast<int64_t>(operand.storage->arrays[entry]); };
  int64_t first = address(operand.origin.entries);
  if (across) *across = {across->bytes + address(operand.origin.entries + across->entries) - first, 0};
  operand.origin = {first + operand.origin.bytes, 0};
  operand.storage = nullptr;
}

void make_plan(const Move& original, const Engine& engine, Plan& plan) {
  Move& move = plan.move = original;
  move.drop_unit_axes();
  for (int role = 0; role < move.num_roles(); ++role) fold_table(move, role, !engine.keeps_arrays_apart);
  move.sort_axes(move.operands[engine.lead].present ? engine.lead : kSrc);
  collapse(move);
  if (engine.serves_both) interleave_orders(move);
  if (move.work == Work::kBytes)
    plan_bytes(plan, engine);
  else
    plan_elements(plan);
}

std::string plan_text(const Plan& plan) {
  const Move& move = plan.move;
  if (plan.shape == Shape::kRuns)
    return concatenate("runs of ", plan.run_bytes, " bytes, aligned to ", plan.width_bytes);
  if (plan.shape == Shape::kTiles)
    return concatenate("tiles of ", plan.tile_side, " x ", plan.tile_side, " elements of ", plan.run_bytes,
                       " bytes");
  return concatenate(format_text(move.formats[kSrc]), " to ", format_text(move.formats[kDst]),
                     move.work == Work::kScalesOnly ? ", the scales alone" : "");
}

namespace {

// Numbers the axes of one side's contiguous run from 1, innermost first, and returns the run's bytes.
int64_t rank_run(const Move& move, Role role, int (&ranks)[kMaxMoveAxes]) {
  int64_t run_bytes = move.element_bytes(role);
  for (int rank = 1, index = 0; index < move.axes.size(); ++index) {
    const MoveAxis& axis = move.axes[index];
    if (ranks[index] || axis.pairs || axis.steps[role] != Step{run_bytes, 0}) continue;
    ranks[index] = rank++;
    run_bytes *= axis.size;
    index = -1;
  }
  return run_bytes;
}

}  // namespace

int64_t run_bytes_of(const Move& move, Role role) {
  int ranks[kMaxMoveAxes] = {};
  return rank_run(move, role, ranks);
}

bool has_one_order(const Move& move) {
  int ranks[2][kMaxMoveAxes] = {};
  for (Role role : {kSrc, kDst}) rank_run(move, role, ranks[role]);
  for (int a = 0; a < move.axes.size(); ++a) {
    for (int b = 0; b < move.axes.size(); ++b) {
      bool shared = ranks[kSrc][a] && ranks[kDst][b];
      if (shared && ranks[kSrc][a] < ranks[kSrc][b] && ranks[kDst][a] > ranks[kDst][b]) return false;
    }
  }
  return true;
}

}  // namespace kv
