#include "copy/cuda/vectors.h"

#include <cstdlib>

namespace kv::cuda {
namespace {

// Whether a line can run along an axis.
bool can_be_in_line(const MoveAxis& axis) {
  auto is_small = [](Step step) { return std::abs(step.bytes) <= INT32_MAX / kVectorElements; };
  return axis.is_plain() && std::all_of(axis.steps, axis.steps + kNumRoles, is_small);
}

// Whether one row can: its token and its scales stay.
bool can_be_in_row(const Move& move, const MoveAxis& axis) {
  return can_be_in_line(axis) && !axis.tokens && !axis.steps[kSrcScale].bytes &&
         !axis.steps[kDstScale].bytes && (axis.in_row || !move.computes_scales());
}

// The axis along which a side has aligned vectors, or -1.
int find_aligned_vectors(const Move& move, Role side) {
  const int bytes = move.element_bytes(side), axis = find_contiguous(move, side, bytes);
  if (axis < 0 || move.axes[axis].size % kVectorElements) return -1;
  return address_bits(move, side, axis) % (bytes == 1 ? 4 : 16) ? -1 : axis;
}

// The axis between rows along which a side steps by `bytes`, as the pairs do if their ids are consecutive; or
// -1.
int find_neighbours(const Move& move, Role side, int64_t bytes) {
  for (int index = 0; index < move.axes.size(); ++index) {
    if (!move.axes[index].in_row && move.distance(move.axes[index], side) == uint64_t(bytes)) return index;
  }
  return -1;
}

struct VectorAxes {
  int along = -1;   // the vectors in registers
  int across = -1;  // the lines of a transposed side
};

VectorAxes find_axes(const Move& move, Vectors& vectors) {
  const Role last_side = move.operands[kDst].present ? kDst : kSrc, sides[] = {kSrc, last_side};
  const int aligned[] = {find_aligned_vectors(move, kSrc), find_aligned_vectors(move, last_side)};
  if (aligned[kSrc] >= 0 && aligned[kSrc] == aligned[kDst] && can_be_in_row(move, move.axes[aligned[kSrc]]))
    return {aligned[kSrc]};

  // Kernels transpose 8 and 16 bits, and convert them to each other on the way.
  const int bytes[] = {move.element_bytes(kSrc), move.element_bytes(last_side)};
  if (move.work == Work::kBytes ? bytes[kSrc] > 2 : bytes[kSrc] + move.element_bytes(kDst) != 3) return {};
  for (int along = 0; along < move.axes.size(); ++along) {
    const MoveAxis& axis = move.axes[along];
    if (!axis.in_row || axis.size % kVectorElements || !can_be_in_row(move, axis)) continue;
    int across = -1;
    bool serves = true;
    for (Role side : {kSrc, kDst}) {
      vectors.transposed[side] = aligned[side] != along;
      if (!vectors.transposed[side]) continue;
      const int neighbours = find_neighbours(move, sides[side], bytes[side]);
      serves = serves && neighbours >= 0 && (across < 0 || across == neighbours) &&
               address_bits(move, sides[side]) % bytes[side] == 0;
      across = neighbours;
    }
    if (serves) return {along, across};
  }
  return {};
}

// Marks the axes of a row, or with given scales as many as make a good line. False if a line can't hold them.
bool mark_row(const Move& move, int along, int64_t most_places, bool (&in_line)[kMaxMoveAxes]) {
  in_line[along] = true;
  int64_t places = move.axes[along].size / kVectorElements;
  int count = places > 1;
  for (int index = 0; index < move.axes.size(); ++index) {
    const MoveAxis& axis = move.axes[index];
    if (in_line[index] || !axis.in_row) continue;
    const bool fits = count <= kMaxShortAxes && can_be_in_row(move, axis);
    if (move.computes_scales() && !fits) return false;
    if (!move.computes_scales() && (!fits || places >= kGoodLine)) continue;
    in_line[index] = true;
    places *= axis.size;
    ++count;
  }
  return !move.computes_scales() || places <= most_places;
}

// Where a line is not one run on some side, the axis whose lines lie between its items; else -1.
int find_interleaved(const Move& move, int num_line_axes) {
  for (Role side : {kSrc, kDst}) {
    int64_t run_bytes = move.element_bytes(side) * kVectorElements;
    int index = 0;
    while (index < num_line_axes && move.axes[index].steps[side].bytes == run_bytes)
      run_bytes *= move.axes[index++].size;
    const int between = index < num_line_axes ? find_neighbours(move, side, run_bytes) : -1;
    if (between >= num_line_axes) return between;
  }
  return -1;
}

int64_t count_places(const Move& move, int num_axes) {
  int64_t places = 1;
  for (int index = 0; index < num_axes; ++index) places *= move.axes[index].size;
  return places;
}

// Leaves `size` steps in an axis, and puts what remains of it at index `rest`.
void cut_axis(Move& move, int index, int64_t size, int rest) {
  const MoveAxis coarse = move.axes[index].coarsened(size);
  move.axes[index].size = size;
  if (coarse.size > 1) move.axes.insert(rest, coarse);
}

// Makes a long line of an interleaved side shorter.
void shorten_line(Move& move, const Vectors& vectors) {
  const int num_axes = vectors.num_line_axes, last = num_axes - 1;
  cut_axis(move, last, good_divisor(move.axes[last].size, count_places(move, last)), num_axes + 1);
}

// Makes a short line one of several rows, so that one lookup serves a good number of vectors.
void lengthen_line(Move& move, Vectors& vectors) {
  const int num_axes = vectors.num_line_axes, first_free = num_axes + vectors.interleaved;
  const int64_t places = count_places(move, num_axes);
  if (places < kVectorElements || num_axes > kMaxShortAxes) return;
  for (int index = first_free; index < move.axes.size(); ++index) {
    const int64_t rows = can_be_in_line(move.axes[index]) ? good_divisor(move.axes[index].size, places) : 1;
    if (rows == 1) continue;
    cut_axis(move, index, rows, index + 1);
    move.axes.move_to(index, vectors.num_line_axes++);
    vectors.line_rows = int(rows);
    return;
  }
}

}  // namespace

bool find_vectors(Move& move, Vectors& result) {
  // Find the vectors and a row's axes.
  for (Role scales : {kSrcScale, kDstScale}) {
    if (move.operands[scales].present && address_bits(move, scales) % sizeof(float)) return false;
  }
  Vectors vectors{};
  const auto [along, across] = find_axes(move, vectors);
  bool in_line[kMaxMoveAxes] = {};
  const int64_t most_places = across >= 0 ? kMaxTransposingThreads : kMaxCtaThreads;
  if (along < 0 || !mark_row(move, along, most_places, in_line)) return false;
  for (Role side : {kSrc, kDst}) {
    vectors.in_words[side] = !vectors.transposed[side] && address_bits(move, side, along) % kVectorElements;
    vectors.element_steps[side] = int32_t(move.axes[along].steps[side].bytes);
  }

  // Put the axes in order.
  const auto axes = move.axes;
  move.axes.truncate(0);
  const MoveAxis of_vectors = axes[along].coarsened(kVectorElements);
  if (of_vectors.size > 1) move.axes.push_back(of_vectors);
  for (int index = 0; index < axes.size(); ++index) {
    if (in_line[index] && index != along) move.axes.push_back(axes[index]);
  }
  if (move.axes.size() == 0) move.axes.push_back(of_vectors);
  vectors.num_line_axes = move.axes.size();
  if (across >= 0) move.axes.push_back(axes[across]);
  for (int index = 0; index < axes.size(); ++index) {
    if (!in_line[index] && index != across) move.axes.push_back(axes[index]);
  }
  const int neighbours = across >= 0 ? vectors.num_line_axes : find_interleaved(move, vectors.num_line_axes);
  vectors.interleaved = neighbours >= 0;
  if (vectors.interleaved) move.axes.move_to(neighbours, vectors.num_line_axes);

  // Give a line a good length.
  const bool is_long =
      vectors.interleaved && !move.computes_scales() && count_places(move, vectors.num_line_axes) > kGoodLine;
  if (is_long) shorten_line(move, vectors);
  vectors.line_rows = 1;
  if (!is_long) lengthen_line(move, vectors);

  for (Role side : {kSrc, kDst}) {
    vectors.step_bits[side] = vectors.element_steps[side];
    for (int index = 0; index < vectors.num_line_axes; ++index)
      vectors.step_bits[side] |= int32_t(move.axes[index].steps[side].bytes);
  }
  result = vectors;
  return true;
}

}  // namespace kv::cuda
