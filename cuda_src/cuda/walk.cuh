// The device side of walk.h: from a thread to its unit, and from an item to its addresses.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/walk.h"

namespace kv::cuda {

template <int kRoles>
struct Row {
  char* at[kRoles];
  uint32_t chunk;
  int32_t tokens_left;  // items at this token or later are left alone
  bool zeros;           // there is no source
};

template <int kRoles>
__device__ __forceinline__ int64_t read_list(const Walk<kRoles>& walk, int64_t start, int list, int32_t pair,
                                             int64_t otherwise) {
  using IdList = typename Walk<kRoles>::IdList;
  const IdList& ids = walk.lists[list];
  if (ids.form == IdList::kAbsent) return otherwise;
  if (ids.form == IdList::kInline) return walk.inline_ids[int32_t(start) + pair];
  int64_t address = start + pair * ids.stride;
  return ids.form == IdList::kInt64 ? __ldg(reinterpret_cast<const long long*>(address))
                                    : __ldg(reinterpret_cast<const int32_t*>(address));
}

__device__ __forceinline__ int64_t read_table(char* const* table, int32_t entry) {
  return table ? __ldg(reinterpret_cast<const long long*>(table) + entry) : 0;
}

// False if the unit has nothing to do.
template <int kRoles>
__device__ __forceinline__ bool locate(const Walk<kRoles>& walk, uint32_t unit, Row<kRoles>& row) {
  const auto& piece = walk.pieces[Walk<kRoles>::kMaxPieces > 1 ? walk.num_pieces.take_digit(unit) : 0];
  row.chunk = walk.chunks_per_row.take_digit(unit);
  int32_t pair = walk.first_pair, token = walk.first_token, entries[kRoles];
  int64_t bytes[kRoles], arrays[kRoles];
#pragma unroll
  for (int role = 0; role < kRoles; ++role) bytes[role] = piece.origins[role], entries[role] = 0;
#pragma unroll
  for (int index = 0; index < kMaxOuterAxes; ++index) {
    if (index >= walk.num_outer) break;
    const auto& axis = walk.outer[index];
    uint32_t counter = axis.size.take_digit(unit);
    pair += counter * axis.pairs;
    token += counter * axis.tokens;
#pragma unroll
    for (int role = 0; role < kRoles; ++role) {
      bytes[role] += counter * axis.bytes[role];
      entries[role] += counter * axis.entries[role];
    }
  }

  // The ids and the arrays' addresses are all asked for before any is used: one round trip, not two.
  int64_t listed[kNumLists];
#pragma unroll
  for (int list = 0; list < kNumLists; ++list)
    listed[list] = read_list(walk, piece.lists[list], list, pair, 0);
#pragma unroll
  for (int role = 0; role < kRoles; ++role) arrays[role] = read_table(piece.tables[role], entries[role]);

  int32_t ids[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    ids[side] =
        walk.faults.checked(FaultKind(walk.lists[side].fault_kind), listed[side], walk.lists[side].limit);
  }
  row.tokens_left = INT32_MAX;
  if (walk.lists[kTokenCounts].form != Walk<kRoles>::IdList::kAbsent) {
    row.tokens_left = int32_t(walk.faults.clamped(kBadTokenCount, listed[kTokenCounts], -1,
                                                  walk.lists[kTokenCounts].limit)) -
                      token;
  }
  row.zeros = ids[kSrc] < 0;
  if (row.tokens_left <= 0 || ids[kDst] < 0 || (row.zeros && !walk.zero_missing) ||
      (walk.skip_equal_ids && ids[kSrc] == ids[kDst])) {
    return false;
  }

#pragma unroll
  for (int role = 0; role < kRoles; ++role) {
    uint32_t rest = max(ids[role & 1], 0);
#pragma unroll 1
    for (int index = 0; index < walk.num_digits[role]; ++index) {
      const auto& place = walk.digits[role][index];
      uint32_t digit = place.base.take_digit(rest);
      bytes[role] += digit * place.bytes;
      entries[role] += digit * place.entries;
    }
    if (walk.ids_pick_array[role]) arrays[role] = read_table(piece.tables[role], entries[role]);
    row.at[role] = reinterpret_cast<char*>(arrays[role] + bytes[role]);
    __builtin_assume(__isGlobal(row.at[role]));
  }
  return true;
}

// Calls visit(row, lane) for each unit of this thread's group.
template <int kRoles, class Visit>
__device__ __forceinline__ void for_each_unit(const Walk<kRoles>& walk, Visit visit) {
  uint32_t groups = blockDim.x >> walk.lane_bits, lane = threadIdx.x & ((1 << walk.lane_bits) - 1);
  for (uint32_t unit = blockIdx.x * groups + (threadIdx.x >> walk.lane_bits); unit < walk.num_units;
       unit += gridDim.x * groups) {
    Row<kRoles> row;
    if (locate(walk, unit, row)) visit(row, lane);
  }
}

// The addresses of a row's item; false if it lies past the row's end or its tokens.
template <int kRoles>
__device__ __forceinline__ bool locate_item(const Walk<kRoles>& walk, const Row<kRoles>& row, uint32_t item,
                                            char* (&at)[kRoles]) {
  bool in_row = item < walk.row_items;
  int32_t token = 0;
#pragma unroll
  for (int role = 0; role < kRoles; ++role) at[role] = row.at[role];
#pragma unroll
  for (int index = 0; index < kMaxInnerAxes; ++index) {
    const auto& axis = walk.inner[index];
    bool last = index + 1 == kMaxInnerAxes || index + 1 >= walk.num_inner;
    int32_t counter = last ? item : axis.size.take_digit(item);
    token += counter * axis.tokens;
#pragma unroll
    for (int role = 0; role < kRoles; ++role) at[role] += int64_t(counter) * axis.bytes[role];
    if (last) break;
  }
  return in_row && token < row.tokens_left;
}

// Item `turn` of the kItems that a lane takes from a chunk.
template <int kItems, int kRoles>
__device__ __forceinline__ uint32_t item_of(const Walk<kRoles>& walk, uint32_t chunk, uint32_t lane,
                                            int turn) {
  return ((chunk * kItems + turn) << walk.lane_bits) + lane;
}

}  // namespace kv::cuda
