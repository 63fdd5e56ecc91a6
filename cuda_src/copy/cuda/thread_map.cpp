#include "copy/cuda/thread_map.h"

#include <cstdlib>

#include "copy/cuda/params.h"
#include "copy/cuda/vectors.h"

namespace kv::cuda {
namespace {

constexpr int64_t kMostAxisItems = 1 << 30;
constexpr double kMostUnits = (1 << 30) / CopyParams<2>::kMaxPieces;

// Plans bytes as vectors, if their runs are short and only a lookup can tell that they lie side by side, as
// with the tokens of split keys. False, with nothing changed, for any others.
bool plan_bytes_as_vectors(const Move& original, Role lead, ThreadMap& map) {
  const int bytes = original.element_bytes(kSrc);
  if (map.plan.shape == Shape::kTiles || map.plan.run_bytes > 16 || bytes > 2) return false;
  Plan plan;
  make_plan(original, {lead, 0, 0, false, true}, plan);
  if (plan.run_bytes > bytes)
    plan.move.axes.insert(0, {plan.run_bytes / bytes, {{bytes}, {bytes}}, 0, 0, true});
  Vectors vectors;
  if (!find_vectors(plan.move, vectors) || !vectors.interleaved) return false;
  if (!vectors.transposes() && !plan.move.axes[vectors.num_line_axes].pairs) return false;
  map.plan = plan;
  map.vectors = vectors;
  return true;
}

// Goes through the pairs a patch at a time, if a later axis steps between their items.
void visit_pairs_in_patches(ThreadMap& map) {
  Move& move = map.plan.move;
  int index = 0;
  while (index < move.axes.size() && !move.axes[index].pairs) ++index;
  if (index == move.axes.size() || move.axes[index].size <= kPatchPairs) return;
  MoveAxis& pairs = move.axes[index];
  auto steps_between = [&](const MoveAxis& axis) {
    auto is_nearer = [&](Role side) {
      return move.distance(axis, side) < std::min<uint64_t>(move.distance(pairs, side), kNearBytes);
    };
    return is_nearer(kSrc) || is_nearer(kDst);
  };
  const bool are_interleaved = map.vectors.interleaved && index == map.vectors.num_line_axes;
  if (!are_interleaved && std::none_of(&pairs + 1, move.axes.end(), steps_between)) return;
  const int64_t end_pair = move.first_pair + pairs.size * pairs.pairs;
  if (end_pair > kMostAxisItems) return;
  map.end_pair = int32_t(end_pair);
  MoveAxis patches = pairs.coarsened(kPatchPairs);
  patches.size = ceil_div(pairs.size, kPatchPairs);
  pairs.size = kPatchPairs;
  move.axes.push_back(patches);
}

// Plans a move so that its axes count the kernel's items.
void plan_items(const Move& original, bool bounded, ThreadMap& map) {
  // Across the link, the host's side decides the order: its transactions are the scarce ones.
  Role lead = original.operands[kSrc].device == kHost ? kSrc : kDst;
  Plan& plan = map.plan;
  make_plan(original, {lead, kPatchBytes, kPatchItems, false, !bounded}, plan);
  Move& move = plan.move;
  map.vectors = {};
  map.end_pair = INT32_MAX;
  if (plan.shape == Shape::kElements) {
    find_vectors(move, map.vectors);
  } else if ((bounded || !plan_bytes_as_vectors(original, lead, map)) && plan.shape == Shape::kRuns &&
             plan.run_bytes > plan.width_bytes) {
    move.axes.insert(0, {plan.run_bytes / plan.width_bytes, {{plan.width_bytes}, {plan.width_bytes}}});
  }
  if (!bounded) visit_pairs_in_patches(map);
}

bool stays_in_group(const Move& move, const MoveAxis& axis) { return move.computes_scales() && axis.in_row; }

// Brings the innermost axes that a group's threads can count to the front, and returns how many there are: at
// least one.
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

// One way to lay a group of threads over the inner axes.
struct GroupShape {
  int group_bits, num_short, along_bits;
  int64_t chunk_items;
  double use;  // the share of its threads' turns that have an item
};

// The group in which the first `num_short` axes are short and the next is long. Its use is 0 if there is
// none.
GroupShape shape_group(const Move& move, int group_bits, int num_short, int64_t turns) {
  GroupShape shape{group_bits, num_short, group_bits};
  int64_t short_items = 1;
  for (int axis = 0; axis < num_short; ++axis) {
    short_items *= move.axes[axis].size;
    shape.along_bits -= bits_for(move.axes[axis].size);
    if (shape.along_bits < 0) return shape;
  }
  const int64_t long_items = move.axes[num_short].size, items = short_items * long_items;
  // A group narrower than a cache line is only for what it covers in one turn.
  if (group_bits < kFewestGroupBits && items > 1 << group_bits) return shape;
  shape.chunk_items = turns << shape.along_bits;
  shape.use = double(items) / double(ceil_div(long_items, shape.chunk_items) * (turns << group_bits));
  return shape;
}

// The widest group that is well used, or failing that the best used.
GroupShape best_group(const Move& move, int num_inner, int widest_bits, int64_t turns) {
  GroupShape best{};
  for (int group_bits = widest_bits; group_bits >= 0; --group_bits) {
    const int most_short = group_bits > kWarpBits ? 0 : num_inner - 1;
    for (int num_short = 0; num_short <= most_short; ++num_short) {
      const GroupShape shape = shape_group(move, group_bits, num_short, turns);
      if (shape.use >= kGoodUse) return shape;
      if (shape.use > best.use) best = shape;
    }
  }
  return best;
}

// Makes a line of the first `num_axes` axes. Unless it must be whole, the last of them may be cut.
void choose_line(ThreadMap& map, int num_axes, bool whole) {
  map.batched = true;
  map.num_short = num_axes - 1;
  map.group_bits = map.along_bits = 0;
  int64_t short_items = 1;
  for (int axis = 0; axis < map.num_short; ++axis) short_items *= map.plan.move.axes[axis].size;
  const int64_t size = map.long_axis().size;
  whole = whole || short_items * size <= kLongestLine;
  map.chunk_items = whole ? size : ceil_div(kCutLine, short_items);
}

// Whether runs are better taken as lines than by the best group: its lanes idle, or locate too few bytes.
bool prefers_lines(const Plan& plan, const GroupShape& shape) {
  if (plan.shape != Shape::kRuns || plan.width_bytes < 4 || plan.move.count() < kFewestBatchedItems)
    return false;
  const MoveAxis& run = plan.move.axes[0];
  if (run.size < kShortestLine || run.steps[kSrc].bytes != plan.width_bytes ||
      run.steps[kDst].bytes != plan.width_bytes || run.tokens) {
    return false;
  }
  return plan.width_bytes < 16 || shape.use < kGoodRunUse;
}

void choose_group(ThreadMap& map, bool bounded) {
  Move& move = map.plan.move;
  if (const Vectors& vectors = map.vectors; vectors.num_line_axes) {
    const bool whole = move.computes_scales() || vectors.interleaved || vectors.line_rows > 1;
    return choose_line(map, vectors.num_line_axes, whole);
  }
  move.drop_unit_axes();
  const int num_inner = gather_inner_axes(move);
  const Tuning tuning = tuning_for(map.plan, bounded);
  const int64_t turns = tuning.items * (bounded || move.count() >= kManyItems ? tuning.rounds : 1);
  const GroupShape shape = best_group(move, num_inner, tuning.group_bits, turns);
  if (!bounded && prefers_lines(map.plan, shape)) return choose_line(map, 1, false);
  map.batched = false;
  map.num_short = shape.num_short;
  map.group_bits = shape.group_bits;
  map.along_bits = shape.along_bits;
  map.chunk_items = shape.chunk_items;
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

// Chooses the group, and halves the move until a kernel can take each half.
void fit(ThreadMap& map, bool bounded, const std::function<void(const ThreadMap&)>& emit) {
  Move& move = map.plan.move;
  choose_group(map, bounded);
  int axis = axis_to_halve(map);
  if (axis < 0) return emit(map);
  const int64_t size = move.axes[axis].size;
  const bool is_outer = axis > map.num_short;
  ThreadMap rest = map;
  move.slice(axis, 0, size / 2);
  rest.plan.move.slice(axis, size / 2, size - size / 2);
  for (ThreadMap* half : {&map, &rest}) {
    if (is_outer && half->plan.move.axes[axis].size == 1) half->plan.move.axes.erase(axis);
    fit(*half, bounded, emit);
  }
}

}  // namespace

double ThreadMap::num_units() const {
  double units = double(num_chunks());
  for (int axis = num_short + 1; axis < plan.move.axes.size(); ++axis)
    units *= double(plan.move.axes[axis].size);
  return units;
}

int ThreadMap::item_bytes() const {
  return vectors.num_line_axes ? plan.move.element_bytes(kSrc) * kVectorElements : plan.width_bytes;
}

bool ThreadMap::reads_whole_rows() const {
  const int num_row_axes = num_short + 1 - (vectors.line_rows > 1);
  return num_row_axes == 1 && plan.move.axes[0].steps[kSrc].bytes == item_bytes() && item_bytes() <= 16 &&
         !vectors.interleaved && !vectors.in_words[kSrc] && plan.move.work != Work::kScalesOnly;
}

bool ThreadMap::writes_parts_of_sectors() const {
  const Move& move = plan.move;
  if (move.work != Work::kBytes || vectors.interleaved || num_chunks() > 1 || move.axes.size() < 2)
    return false;
  auto adjoins = [&](const MoveAxis& axis) { return axis.steps[kDst] == Step{plan.run_bytes, 0}; };
  return move.axes[1].pairs && (address_bits(move, kDst, 0) | plan.run_bytes) % kSectorBytes &&
         std::none_of(move.axes.begin(), move.axes.end(), adjoins);
}

void map_threads(const Move& move, bool bounded, const std::function<void(const ThreadMap&)>& emit) {
  ThreadMap map;
  plan_items(move, bounded, map);
  fit(map, bounded, emit);
}

Batch batch_of(const ThreadMap& map, bool bounded) {
  const Move& move = map.plan.move;
  BatchShape shape{map.chunk_items};
  for (int axis = 0; axis < map.num_short; ++axis) shape.places *= move.axes[axis].size;
  shape.item_bytes = map.item_bytes();
  shape.line_rows = std::max(map.vectors.line_rows, 1);
  shape.interleaved = map.vectors.interleaved;
  if (move.work != Work::kBytes && (bounded || move.count() >= kManyItems)) shape.rounds = kBatchRounds;
  shape.bounded = bounded;
  if (shape.line_rows > 1 && !shape.interleaved && map.num_short + 1 < move.axes.size()) {
    const Role side = move.operands[kDst].present ? kDst : kSrc;
    shape.far_rows = move.distance(move.axes[map.num_short + 1], side) < move.distance(map.long_axis(), side);
  }
  if (move.work != Work::kBytes && map.vectors.transposes()) shape.most_threads = kMaxTransposingThreads;
  Batch batch = make_batch(shape);
  for (int index = 0; index <= map.num_short; ++index) {
    const MoveAxis& axis = move.axes[index];
    const bool is_long = index == map.num_short;
    if (!is_long) batch.short_sizes[index] = FastDivmod::of(uint32_t(axis.size));
    for (Role side : {kSrc, kDst})
      (is_long ? batch.long_bytes : batch.short_bytes[index])[side] = int32_t(axis.steps[side].bytes);
  }
  for (int side : {kSrc, kDst})
    batch.row_scale_bytes[side] = int32_t(map.long_axis().steps[kSrcScale + side].bytes);
  return batch;
}

namespace {

bool same_items(const Plan& a, const Plan& b) {
  return a.shape == b.shape && a.run_bytes == b.run_bytes && a.width_bytes == b.width_bytes &&
         a.reads_lines == b.reads_lines &&
         (a.shape != Shape::kTiles || std::equal(a.tile_strides, a.tile_strides + 2, b.tile_strides));
}

bool same_axis(const MoveAxis& a, const MoveAxis& b) {
  return a.size == b.size && a.pairs == b.pairs && a.tokens == b.tokens &&
         std::equal(a.steps, a.steps + 2, b.steps);
}

bool same_kind_of_list(const Ids& a, const Ids& b) {
  return a.place == b.place && a.on_gpu.same_layout(b.on_gpu) && a.rule.high == b.rule.high;
}

bool same_digits(const Operand& a, const Operand& b) {
  auto same_digit = [](const Digit& x, const Digit& y) { return x.base == y.base && x.step == y.step; };
  return a.device == b.device &&
         std::equal(a.digits.begin(), a.digits.end(), b.digits.begin(), b.digits.end(), same_digit);
}

bool same_loops(const Move& a, const Move& b) {
  return a.first_pair == b.first_pair && a.first_token == b.first_token &&
         a.skip_equal_ids == b.skip_equal_ids &&
         std::equal(a.axes.begin(), a.axes.end(), b.axes.begin(), b.axes.end(), same_axis) &&
         std::equal(a.lists, a.lists + kNumLists, b.lists, same_kind_of_list) &&
         std::equal(a.operands, a.operands + 2, b.operands, same_digits);
}

}  // namespace

bool same_shape(const ThreadMap& a, const ThreadMap& b) {
  // Pieces would come between lines that must be neighbours.
  if (a.vectors.interleaved || b.vectors.interleaved || a.end_pair != b.end_pair) return false;
  return a.plan.move.work == Work::kBytes && b.plan.move.work == Work::kBytes && a.num_short == b.num_short &&
         a.batched == b.batched && a.group_bits == b.group_bits && a.chunk_items == b.chunk_items &&
         same_items(a.plan, b.plan) && same_loops(a.plan.move, b.plan.move);
}

}  // namespace kv::cuda
