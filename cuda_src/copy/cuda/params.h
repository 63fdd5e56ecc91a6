// A plan as the copy kernels take it.
//
// A group of 2^group_bits neighbouring threads takes one unit. The low bits of a member's number count up to
// two short axes. Its other bits, and then the thread's own turns, count along one long axis, of which a unit
// covers a chunk. The unit's number spells the piece, the chunk and every other axis. So a thread divides and
// looks up once, and from there its items lie a fixed step apart.
//
// Pieces are moves of one shape that share a launch, such as the ranks of a reshard. They alternate fastest,
// so that the heads of one token are read at the same time.
#pragma once

#include "copy/cuda/batch.h"
#include "core/fast_divmod.h"
#include "core/launch.h"

namespace kv::cuda {

constexpr int kMaxOuterAxes = 6;
// Up to this many host ids travel in the kernel's parameters, which saves an upload.
constexpr int kMaxInlineIds = 96;

#ifdef __CUDACC__
// IndexArray::fetch() through the read-only cache.
__device__ __forceinline__ void fetch_constant(const IndexArray<1>& array, const char* at,
                                               FetchedIndex& index) {
  index.low = __ldg(reinterpret_cast<const int32_t*>(at));
  if (array.wide) index.high = __ldg(reinterpret_cast<const int32_t*>(at) + 1);
}
#endif

// The launches of one copy touch different memory, so each may start while the one before it drains.
struct Overlap {
  bool leads, follows;
};

template <int kRoles>
struct CopyParams {
  static constexpr int kMaxPieces = kRoles == 2 ? 8 : 1;

  struct Inner {
    int32_t size, tokens;
    int32_t bits;  // of a member's number
    int32_t bytes[kRoles];
  };
  struct Outer {
    FastDivmod size;
    int32_t pairs, tokens;
    int32_t entries[kRoles];
    int64_t bytes[kRoles];
  };
  struct Place {
    FastDivmod base;
    int32_t entries;
    int64_t bytes;
  };
  struct IdList {
    enum Place : int32_t { kAbsent, kInline, kInMemory } place;
    int32_t limit;        // ids lie below it; token counts may equal it
    IndexArray<1> array;  // without its address, which each piece has
  };
  struct Piece {
    int64_t origins[kRoles];
    char* const* tables[kRoles];  // null where the origin is an address
    int64_t lists[kNumLists];     // an address, or an index into inline_ids
  };

  uint32_t num_units;
  int32_t group_bits, num_short, num_outer;
  int32_t chunk_items;  // along the long axis
  int32_t first_pair, first_token;
  int32_t end_pair;  // the axes may count past it
  bool zero_missing, skip_equal_ids, has_scales, ids_pick_arrays;
  Overlap overlap;
  FaultKind id_kind;
  int32_t num_digits[kRoles];
  FastDivmod num_pieces, num_chunks;
  Inner short_axes[kMaxShortAxes], long_axis;
  int64_t turn_bytes[kRoles];
  IdList lists[kNumLists];
  FaultSink faults;
  Outer outer[kMaxOuterAxes];
  Place digits[kRoles][kMaxDigits];  // highest first
  Piece pieces[kMaxPieces];
  int32_t inline_ids[kMaxInlineIds];
};

// Where an operand starts, for a kernel.
struct DeviceOrigin {
  char* const* table;  // null where `bytes` is an address
  int64_t bytes;
};

DeviceOrigin device_origin(Launch& launch, const Operand& operand);

struct Tiling {
  int element_bytes;
  int64_t strides[2];
};

struct CopyGrid {
  unsigned ctas, threads;
  bool bounded;
  bool streams = false;  // see streaming.cuh
};

void launch_runs(const Launch& launch, CopyGrid grid, const CopyParams<2>& params, int width_bytes);
void launch_tiles(const Launch& launch, CopyGrid grid, const CopyParams<2>& params, const Tiling& tiling);
// `row_units` are the units of a row whose scale is computed. One group takes them in turn.
void launch_scalars(const Launch& launch, CopyGrid grid, const CopyParams<4>& params,
                    const Conversion& conversion, uint32_t row_units);

// These take a unit for each line of batch.h, and a group is the one thread that locates it.
void launch_lines(const Launch& launch, unsigned ctas, const CopyParams<2>& params, const Batch& batch,
                  int width_bytes);
void launch_vectors(const Launch& launch, unsigned ctas, const CopyParams<2>& params, const Batch& batch,
                    const Vectors& vectors, int element_bytes);
void launch_convert(const Launch& launch, unsigned ctas, const CopyParams<4>& params, const Batch& batch,
                    const Conversion& conversion);

}  // namespace kv::cuda
