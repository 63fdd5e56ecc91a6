#include "copy/cuda/panel_part.h"

namespace kv::cuda {
namespace {

constexpr int64_t kMostSheetTokens = kMaxTransposingThreads * kVectorElements;

// A row's axes, innermost first.
using Dims = InlineVector<MoveAxis, kMaxMoveAxes>;

// Takes them out of the move. False unless they are plain, and have one scale.
bool take_dims(PanelPart& part, Dims& dims) {
  auto& axes = part.move.axes;
  for (int index = axes.size() - 1; index >= 0; --index) {
    const MoveAxis axis = axes[index];
    if (!axis.in_row) continue;
    if (!axis.is_plain() || axis.tokens || axis.steps[kSrcScale].bytes || axis.steps[kDstScale].bytes)
      return false;
    dims.push_back(axis);
    part.width *= axis.size;
    axes.erase(index);
  }
  return part.width % kVectorElements == 0 && part.width <= kMaxTransposingThreads * kVectorElements;
}

// Whether a row's elements of `bytes` lie in runs of `run`, which are `run_bytes` apart.
bool lies_in_runs(const Dims& dims, Role side, int64_t bytes, int64_t run, int64_t run_bytes) {
  int64_t pace = 1;
  for (const MoveAxis& axis : dims) {
    const bool is_inner = pace < run;
    if (is_inner ? run % (pace * axis.size) : pace % run) return false;
    if (axis.steps[side].bytes != (is_inner ? pace * bytes : pace / run * run_bytes)) return false;
    pace *= axis.size;
  }
  return true;
}

// The step from a row's first run of so many elements to its second, or 0.
int64_t step_after(const Dims& dims, Role side, int64_t run) {
  int64_t pace = 1;
  for (const MoveAxis& axis : dims) {
    if (pace == run) return axis.steps[side].bytes;
    pace *= axis.size;
  }
  return 0;
}

// False if a side has none of the three orders, or is not aligned for its own.
bool find_order(PanelPart& part, const Dims& dims, Role side) {
  const int64_t bytes = part.move.element_bytes(side), bits = address_bits(part.move, side);
  if (lies_in_runs(dims, side, bytes, part.width, 0)) return bits % (bytes * kVectorElements) == 0;
  const int64_t token_bytes = dims[0].steps[side].bytes == bytes ? kChunkBytes : bytes;
  const int64_t run = token_bytes / bytes, run_bytes = step_after(dims, side, run);
  const int64_t tokens = run_bytes / token_bytes;
  if (tokens <= 0 || tokens > kMostSheetTokens || run_bytes % (kVectorElements * token_bytes) ||
      !lies_in_runs(dims, side, bytes, run, run_bytes) || part.width * bytes % kChunkBytes ||
      bits % token_bytes) {
    return false;
  }
  PanelSide& found = part.sides[side];
  found.order = run > 1 ? PanelSide::kPieces : PanelSide::kColumns;
  found.token_bytes = uint32_t(token_bytes);
  found.swizzle_shift = __builtin_ctzll(tokens);
  found.sheet_lines = FastDivmod::of(uint32_t(tokens));
  found.sheet_threads = FastDivmod::of(uint32_t(tokens * part.width / (kVectorElements * kVectorElements)));
  found.sheet_bytes = uint32_t(tokens * part.width * bytes);
  return true;
}

}  // namespace

bool PanelPart::has_slots() const {
  auto steps_by_token = [&](Role side) {
    return sides[side].order != PanelSide::kRows &&
           move.distance(move.axes[0], side) == sides[side].token_bytes;
  };
  return move.axes.size() && move.axes[0].pairs && (steps_by_token(kSrc) || steps_by_token(kDst));
}

bool find_panel_rows(PanelPart& part) {
  Move& move = part.move;
  Dims dims;
  move.drop_unit_axes();
  if (!take_dims(part, dims)) return false;
  for (int role = 0; role < move.num_roles(); ++role) {
    fold_table(move, role, false);
    if (role >= kSrcScale && address_bits(move, role) % sizeof(float)) return false;
  }
  return find_order(part, dims, kSrc) && find_order(part, dims, kDst);
}

// A move's axes come as a pair, a layer, a head and a token, without those of size 1. The last is taken for
// the tokens unless there are slots, and the one before it serves as the heads.
bool name_panel_axes(PanelPart& part, bool has_slots) {
  Move& move = part.move;
  auto& axes = move.axes;
  MoveAxis named[kDim] = {{1}, {1}, {1}, {1}};
  auto take = [&](AxisName name, int index) { named[name] = axes[index], axes.erase(index); };
  if (axes.size() && axes[0].pairs == 1) take(kBlock, 0);
  for (AxisName name : {kToken, kHead, kLayer}) {
    if (axes.size() && !(name == kToken && has_slots)) take(name, axes.size() - 1);
    if (named[name].pairs || (name != kToken && named[name].tokens)) return false;
  }
  const bool counts_tokens = move.lists[kTokenCounts].place != Ids::kAbsent;
  if (axes.size() || named[kToken].tokens != counts_tokens || move.first_token) return false;
  for (const MoveAxis& axis : named) axes.push_back(axis);

  // Neighbouring lines must be neighbours in the sheets.
  const MoveAxis& lines = named[has_slots ? kBlock : kToken];
  auto fills_sheets = [&](Role role) {
    const PanelSide& side = part.sides[role];
    return side.order == PanelSide::kRows || (move.distance(lines, role) == side.token_bytes &&
                                              (has_slots || lines.size == side.sheet_lines.value));
  };
  return fills_sheets(kSrc) && fills_sheets(kDst);
}

}  // namespace kv::cuda
