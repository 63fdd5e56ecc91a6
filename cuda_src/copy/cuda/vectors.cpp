#include "copy/cuda/vectors.h"

#include <cstdlib>

namespace kv::cuda {
namespace {

// The transposed axis is never halved, so it must fit a kernel's counters.
constexpr int64_t kMostTransposedLines = 1 << 24;

// Whether a line can run along an axis: it needs no lookup, and keeps its token and its scales.
bool can_be_in_line(const Move& move, const MoveAxis& axis) {
  auto is_small = [](Step step) { return std::abs(step.bytes) <= INT32_MAX / kVectorElements; };
  return axis.is_plain() && !axis.tokens && !axis.steps[kSrcScale].bytes && !axis.steps[kDstScale].bytes &&
         is_small(axis.steps[kSrc]) && is_small(axis.steps[kDst]) && (axis.in_row || !move.computes_scales());
}

// The axis along which a side has aligned vectors, or -1.
int find_side(const Move& move, Role side, Vectors& vectors) {
  const int bytes = move.element_bytes(side), axis = find_contiguous(move, side, bytes);
  if (axis < 0 || move.axes[axis].size % kVectorElements) return -1;
  const int64_t bits = address_bits(move, side, axis);
  vectors.in_words[side] = bits % kVectorElements != 0;
  return bits % (bytes == 1 ? 4 : 16) ? -1 : axis;
}

// The axis of the vectors in registers, or -1. A side that is contiguous along another is transposed.
int find_vector_axis(const Move& move, const int (&contiguous)[2]) {
  if (contiguous[kSrc] == contiguous[kDst] && can_be_in_line(move, move.axes[contiguous[kSrc]]))
    return contiguous[kSrc];
  // Kernels transpose only between 16 and 8 bits.
  if (move.element_bytes(kSrc) + move.element_bytes(kDst) != 3) return -1;
  for (int index = 0; index < move.axes.size(); ++index) {
    const MoveAxis& axis = move.axes[index];
    const bool leaves_one_other =
        contiguous[kSrc] == contiguous[kDst] || index == contiguous[kSrc] || index == contiguous[kDst];
    if (leaves_one_other && axis.in_row && axis.size % kVectorElements == 0 && can_be_in_line(move, axis))
      return index;
  }
  return -1;
}

// Marks the axes of a line, given that of its vectors. False if a line must hold more than it can.
bool mark_line(const Move& move, int vector_axis, bool must_be_whole, bool (&in_line)[kMaxMoveAxes]) {
  in_line[vector_axis] = true;
  int64_t places = move.axes[vector_axis].size / kVectorElements;
  int count = places > 1;
  for (int index = 0; index < move.axes.size(); ++index) {
    const MoveAxis& axis = move.axes[index];
    if (in_line[index] || !axis.in_row) continue;
    const bool fits = count <= kMaxShortAxes && can_be_in_line(move, axis);
    if (move.computes_scales() && !fits) return false;
    if (!move.computes_scales() && (must_be_whole || !fits || places >= kCutLine)) continue;
    in_line[index] = true;
    places *= axis.size;
    ++count;
  }
  return !must_be_whole || places <= kMaxCtaThreads;
}

// Where a line is not one run on some side, the next line should be the one that lies between its items.
void interleave(Move& move, Vectors& vectors) {
  for (Role side : {kSrc, kDst}) {
    int64_t run_bytes = move.element_bytes(side) * kVectorElements;
    int index = 0;
    while (index < vectors.num_line_axes && move.axes[index].steps[side].bytes == run_bytes)
      run_bytes *= move.axes[index++].size;
    const int between = index < vectors.num_line_axes ? find_contiguous(move, side, run_bytes) : -1;
    if (between < vectors.num_line_axes) continue;
    move.axes.move_to(between, vectors.num_line_axes);
    vectors.interleaved = true;
    return;
  }
}

}  // namespace

bool find_vectors(Move& move, Vectors& result) {
  // Find each side's vectors.
  Vectors vectors{};
  int contiguous[2];
  for (Role side : {kSrc, kDst}) {
    contiguous[side] = move.operands[side].present ? find_side(move, side, vectors) : contiguous[kSrc];
    const Role scales = Role(kSrcScale + side);
    if (contiguous[side] < 0 || (move.operands[scales].present && address_bits(move, scales) % sizeof(float)))
      return false;
  }
  const int vector_axis = find_vector_axis(move, contiguous);
  if (vector_axis < 0) return false;
  int across = -1;
  for (Role side : {kSrc, kDst}) {
    vectors.transposed[side] = contiguous[side] != vector_axis;
    vectors.element_steps[side] = int32_t(move.axes[vector_axis].steps[side].bytes);
    if (vectors.transposed[side]) across = contiguous[side];
  }
  bool in_line[kMaxMoveAxes] = {};
  if (!mark_line(move, vector_axis, move.computes_scales() || across >= 0, in_line)) return false;
  if (across >= 0 && (in_line[across] || move.axes[across].size > kMostTransposedLines)) return false;

  // Put the axes in order.
  const auto axes = move.axes;
  move.axes.truncate(0);
  const MoveAxis of_vectors = axes[vector_axis].coarsened(kVectorElements);
  if (of_vectors.size > 1) move.axes.push_back(of_vectors);
  for (int index = 0; index < axes.size(); ++index) {
    if (in_line[index] && index != vector_axis) move.axes.push_back(axes[index]);
  }
  if (move.axes.size() == 0) move.axes.push_back(of_vectors);
  vectors.num_line_axes = move.axes.size();
  if (across >= 0) move.axes.push_back(axes[across]);
  for (int index = 0; index < axes.size(); ++index) {
    if (!in_line[index] && index != across) move.axes.push_back(axes[index]);
  }
  if (across >= 0)
    vectors.interleaved = true;
  else
    interleave(move, vectors);
  result = vectors;
  return true;
}

}  // namespace kv::cuda
