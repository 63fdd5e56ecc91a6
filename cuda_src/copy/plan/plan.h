// The planner: orders and collapses a move's axes, and picks the kernel shape and the vector width.
#pragma once

#include "copy/plan/move.h"

namespace kv {

enum class Shape {
  kRuns,      // an item is `run_bytes` that are contiguous on both sides
  kTiles,     // an item is a square of elements, to be transposed
  kElements,  // an item is one element, to be converted
};

// What suits the engine that will run the plan.
struct Engine {
  // The side to visit in memory order.
  Role lead = kDst;
  // Where runs are short and the sides' orders differ, the bytes of the lead side to visit before stepping
  // along the other's innermost axis, and at most how many items those are. 0 keeps the lead's order.
  int64_t patch_bytes = 0;
  int64_t patch_items = 0;
  // Whether no run may cross from one array into another, however they lie in memory.
  bool keeps_arrays_apart = false;
  // Whether, after the lead's innermost axis, the axes come in the order of their shorter step on either
  // side.
  bool serves_both = false;
};

// A move whose axes count items, innermost first. With computed scales the axes of a row come first.
struct Plan {
  Move move;
  Shape shape;
  int64_t run_bytes;        // for kTiles, of one element
  int width_bytes;          // kRuns: the widest aligned access that divides a run, up to 16
  bool reads_lines;         // whether the source's runs are whole cache lines
  int tile_side;            // kTiles: elements
  int64_t tile_strides[2];  // kTiles: bytes between a tile's contiguous lines, on each side
  int num_row_axes;         // kElements with computed scales
};

constexpr int tile_side_for(int64_t element_bytes) {
  return element_bytes <= 2 ? 8 : int(16 / element_bytes);
}

void make_plan(const Move& move, const Engine& engine, Plan& plan);

// Replaces a list of arrays by an address where the move touches one array, or two along one axis. The
// kernel then skips a dependent load, and the call need not keep the device table alive.
void fold_table(Move& move, int role, bool may_span_two);

// Whether the axis steps by `bytes` in one array of an operand, and no token count cuts it.
bool is_contiguous(const MoveAxis& axis, int role, int64_t bytes);

// The first such axis, or -1.
int find_contiguous(const Move& move, int role, int64_t bytes);

// Every address of an operand ORed together, leaving out the steps along one axis.
int64_t address_bits(const Move& move, int role, int except_axis = -1);

// For kv.explain.
std::string plan_text(const Plan& plan);

// How many bytes of one pair are contiguous on one side, whatever the other does.
int64_t run_bytes_of(const Move& move, Role role);

// Whether the axes that are contiguous on both sides of a byte move come in one order on both.
bool has_one_order(const Move& move);

}  // namespace kv
