// The device side of walk.h: from a thread and a unit to the addresses of its items.
#pragma once

#include "device/launch.cuh"
#include "copy/cuda/params.h"

namespace kv::cuda {

// Addresses are computed as integers, so the compiler must be told that they are in global memory.
template <class T>
__device__ __forceinline__ T* global(const char* address) {
  __builtin_assume(__isGlobal(address));
  return reinterpret_cast<T*>(const_cast<char*>(address));
}

// A thread's next item, and how many follow.
template <int kRoles>
struct Cursor {
  char* at[kRoles];
  int32_t turns;  // may be 0 or less
  bool zeros;     // there is no source

  __device__ __forceinline__ char* item(const Walk<kRoles>& walk, int role, int turn) const {
    return at[role] + turn * walk.turn_bytes[role];
  }

  __device__ __forceinline__ void advance(const Walk<kRoles>& walk, int count) {
    turns -= count;
#pragma unroll
    for (int role = 0; role < kRoles; ++role) at[role] = item(walk, role, count);
  }
};

// Calls visit(role) for the data, and for scales if there are any.
template <int kRoles, class Visit>
__device__ __forceinline__ void for_each_role(const Walk<kRoles>& walk, Visit visit) {
  visit(kSrc), visit(kDst);
  if constexpr (kRoles > 2) {
    if (walk.has_scales) visit(kSrcScale), visit(kDstScale);
  }
}

template <int kRoles>
__device__ __forceinline__ int64_t read_list(const Walk<kRoles>& walk, int64_t start, int list,
                                             uint32_t pair) {
  using IdList = typename Walk<kRoles>::IdList;
  const IdList& ids = walk.lists[list];
  if (ids.form == IdList::kAbsent) return 0;
  if (ids.form == IdList::kInline) return walk.inline_ids[uint32_t(start) + pair];
  int64_t address = start + pair * ids.stride;
  return ids.form == IdList::kInt64 ? __ldg(reinterpret_cast<const long long*>(address))
                                    : __ldg(reinterpret_cast<const int32_t*>(address));
}

__device__ __forceinline__ int64_t read_table(char* const* table, int32_t entry) {
  return table ? __ldg(reinterpret_cast<const long long*>(table) + entry) : 0;
}

// False if the whole unit is skipped.
template <int kRoles>
__device__ __forceinline__ bool locate(const Walk<kRoles>& walk, uint32_t unit, Cursor<kRoles>& cursor) {
  const auto& piece = walk.pieces[Walk<kRoles>::kMaxPieces > 1 ? walk.num_pieces.take_digit(unit) : 0];
  int32_t start = walk.num_chunks.take_digit(unit) * walk.chunk_items;
  int32_t pair = walk.first_pair, token = walk.first_token, entries[kRoles] = {};
  int64_t bytes[kRoles], arrays[kRoles] = {};
#pragma unroll
  for (int role = 0; role < kRoles; ++role) bytes[role] = piece.origins[role];
#pragma unroll
  for (int index = 0; index < kMaxOuterAxes; ++index) {
    if (index >= walk.num_outer) break;
    const auto& axis = walk.outer[index];
    uint32_t counter = axis.size.take_digit(unit);
    pair += counter * axis.pairs;
    token += counter * axis.tokens;
    for_each_role(walk, [&](int role) {
      bytes[role] += counter * axis.bytes[role];
      entries[role] += counter * axis.entries[role];
    });
  }

  // The ids and the arrays' addresses are all asked for before any is used: one round trip, not two.
  int64_t ids[kNumLists];
#pragma unroll
  for (int list = 0; list < kNumLists; ++list) ids[list] = read_list(walk, piece.lists[list], list, pair);
  for_each_role(walk, [&](int role) { arrays[role] = read_table(piece.tables[role], entries[role]); });

  uint32_t lane = threadIdx.x & ((1 << walk.lane_bits) - 1);
  int32_t stop = min(walk.long_axis.size, start + walk.chunk_items);
#pragma unroll
  for (int index = 0; index < kMaxShortAxes; ++index) {
    if (index >= walk.num_short) break;
    const auto& axis = walk.short_axes[index];
    int32_t counter = lane & ((1 << axis.bits) - 1);
    lane >>= axis.bits;
    if (counter >= axis.size) stop = 0;
    token += counter * axis.tokens;
    for_each_role(walk, [&](int role) { bytes[role] += int64_t(counter) * axis.bytes[role]; });
  }
  start += lane;

  cursor.zeros = false;
  if (uint64_t(ids[kSrc]) >= uint32_t(walk.lists[kSrc].limit) ||
      uint64_t(ids[kDst]) >= uint32_t(walk.lists[kDst].limit)) {
    walk.faults.checked(walk.id_kind, ids[kSrc], walk.lists[kSrc].limit);
    if (walk.faults.checked(walk.id_kind, ids[kDst], walk.lists[kDst].limit) < 0 || !walk.zero_missing)
      return false;
    cursor.zeros = true;
    ids[kSrc] = 0;
  }
  if (walk.skip_equal_ids && int32_t(ids[kSrc]) == int32_t(ids[kDst])) return false;
  if (walk.lists[kTokenCounts].form != Walk<kRoles>::IdList::kAbsent) {
    int32_t left =
        int32_t(walk.faults.clamped(kBadTokenCount, ids[kTokenCounts], -1, walk.lists[kTokenCounts].limit)) -
        token;
    if (left <= 0)
      stop = 0;
    else if (walk.long_axis.tokens)
      stop = min(stop, int32_t(ceil_div<uint32_t>(left, walk.long_axis.tokens)));
  }
  cursor.turns = (stop - start + (1 << walk.long_axis.bits) - 1) >> walk.long_axis.bits;

  for_each_role(walk, [&](int role) {
    uint32_t rest = uint32_t(ids[role & 1]);
    auto add = [&](uint32_t digit, const auto& place) {
      bytes[role] += digit * place.bytes;
      entries[role] += digit * place.entries;
    };
#pragma unroll 1
    for (int index = walk.num_digits[role] - 1; index > 0; --index) {
      add(walk.digits[role][index].base.take_digit(rest), walk.digits[role][index]);
    }
    add(rest, walk.digits[role][0]);
  });
  if (walk.ids_pick_arrays) {
    for_each_role(walk, [&](int role) { arrays[role] = read_table(piece.tables[role], entries[role]); });
  }
#pragma unroll
  for (int role = 0; role < kRoles; ++role) {
    cursor.at[role] =
        reinterpret_cast<char*>(arrays[role] + bytes[role] + int64_t(start) * walk.long_axis.bytes[role]);
  }
  return true;
}

// Calls visit(unit) for each unit of this thread's group.
template <int kRoles, class Visit>
__device__ __forceinline__ void for_each_unit(const Walk<kRoles>& walk, Visit visit) {
  uint32_t groups = blockDim.x >> walk.lane_bits;
  for (uint32_t unit = blockIdx.x * groups + (threadIdx.x >> walk.lane_bits); unit < walk.num_units;
       unit += gridDim.x * groups) {
    visit(unit);
  }
}

// Calls visit(cursor) for each of this thread's rounds of up to kItems items.
template <int kItems, int kRoles, class Visit>
__device__ __forceinline__ void for_each_round(const Walk<kRoles>& walk, Visit visit) {
  for_each_unit(walk, [&](uint32_t unit) {
    Cursor<kRoles> cursor;
    if (!locate(walk, unit, cursor)) return;
#pragma unroll 1
    for (; cursor.turns > 0; cursor.advance(walk, kItems)) visit(cursor);
  });
}

}  // namespace kv::cuda
