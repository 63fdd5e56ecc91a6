// A Move is what every call of the copy family comes down to: a loop nest in which each address is linear in
// the loop counters, apart from one looked-up id on either side.
//
// Source and destination may overlap only where an id is copied onto itself; elsewhere the overlapping
// bytes are unspecified.
#pragma once

#include "core/cache.h"
#include "core/index_array.h"
#include "core/inline_vector.h"

namespace kv {

// The arrays that a move touches. Role r uses the ids of side r & 1.
enum Role : int { kSrc, kDst, kSrcScale, kDstScale, kNumRoles };

// The lists with one entry for each pair.
enum List : int { kSrcIds, kDstIds, kTokenCounts, kNumLists };

// One of those lists.
struct Ids {
  enum Place : int { kAbsent, kOnHost, kOnGpu };
  Place place = kAbsent;
  IndexArray<1> on_gpu;
  int64_t first_host_id = 0;  // where it starts among the call's checked int32 ids
  IndexRule rule = {kBadBlockId, -1, -1};
  bool is_unsigned = false;  // on a GPU; it is widened before it is read
};

// An id is a number whose digits each count a step: a slot, say, is a token and a block.
struct Digit {
  int64_t base;
  Step step;
};
constexpr int kMaxDigits = 4;

struct Operand {
  bool present = false;
  bool staged = false;  // a GPU reaches it through a buffer, as it must pageable memory
  int device = kHost;
  const Storage* storage = nullptr;        // null where origin.bytes is an address
  const Storage* inline_scales = nullptr;  // those that move with the numbers, and may end past `storage`
  Step origin = {0, 0};
  InlineVector<Digit, kMaxDigits> digits;  // lowest first; none if the ids don't apply

  bool is_constant() const { return storage && !storage->constants.empty(); }
};

struct MoveAxis {
  int64_t size;
  Step steps[kNumRoles];
  int64_t pairs;     // how far one step goes along the lists
  int64_t tokens;    // and along a block's tokens, where there are token counts
  bool in_row;       // part of `dim`, over which a scale holds
  bool joins_parts;  // from keys to values

  // Whether a step needs no lookup in a list of ids or of arrays.
  bool is_plain() const {
    return !(pairs | steps[0].entries | steps[1].entries | steps[2].entries | steps[3].entries);
  }
  // The same axis in steps of `count`.
  MoveAxis coarsened(int64_t count) const;
};

// Pair and kv, then layer, token, head and dim, each cut by the splits of up to four operands.
constexpr int kMaxMoveAxes = 24;

enum class Work {
  kBytes,
  kConvert,     // through float32, with given scales
  kQuantise,    // the same, and writes the destination's scale of each row
  kScalesOnly,  // writes those scales alone
  kRows,        // a conversion that `rows` describes; the move has only its ids and its operands' places
};

struct RowCopy;

struct Move {
  Work work = Work::kBytes;
  Format formats[2];  // of the source and the destination; a byte move needs only the source's itemsize
  Operand operands[kNumRoles];
  Ids lists[kNumLists];
  int64_t first_pair = 0, first_token = 0;
  bool zero_missing = false;    // a source id of -1 writes zeros, instead of nothing
  bool skip_equal_ids = false;  // both sides are one cache
  InlineVector<MoveAxis, kMaxMoveAxes> axes;
  std::shared_ptr<const RowCopy> rows;

  int num_roles() const { return work == Work::kBytes ? 2 : kNumRoles; }
  bool computes_scales() const { return work == Work::kQuantise || work == Work::kScalesOnly; }
  int element_bytes(int role) const {
    return role >= kSrcScale ? sizeof(float) : formats[work == Work::kBytes ? kSrc : role].itemsize;
  }
  int64_t count() const;  // of elements

  // Keeps `size` steps of an axis, from `start` on.
  void slice(int axis, int64_t start, int64_t size);

  void drop_unit_axes();

  // Sorts the axes into one operand's memory order, innermost first.
  void sort_axes(Role lead);

  // How far apart neighbours along an axis lie for an operand; other arrays and broadcasts count as farthest.
  uint64_t distance(const MoveAxis& axis, Role role) const;
};

// One array onto another of the same shape.
Move move_between(const View& src, const View& dst);

}  // namespace kv
