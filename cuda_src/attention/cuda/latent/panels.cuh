// The shared memory of the kernel for many rows, and how its tiles are filled.
#pragma once

#include "attention/cuda/latent/keys.cuh"
#include "device/ptx_sm90_operands.cuh"
#include "device/widen.cuh"

namespace kv::cuda::latent {

constexpr int kGroupThreads = 128, kManyRowsThreads = 3 * kGroupThreads;
constexpr int kLoaderThreads = 2 * kGroupThreads;
constexpr int kPanelBytes = kPanelKeys * kSwizzleBytes;
constexpr int kValuePanels = kLatentValueDim / 64;
constexpr int kPanelStages = 3;
constexpr int kLookups = kLoaderThreads / kPanelKeys;  // the tiles whose keys have been looked up

enum ManyRowsBarrier : int { kEndOfPhase, kScored };

// 64 rows of 64 numbers, swizzled as wgmma reads them.
struct alignas(1024) Panel {
  char bytes[kPanelBytes];

  static __device__ __forceinline__ int offset(int row, int chunk) {
    return row * kSwizzleBytes + (chunk ^ (row & 7)) * 16;
  }
};

struct ManyRowsShared {
  Panel tiles[kPanelStages][kValuePanels];
  Panel key_tails;   // of one tile: those beyond the values, which only its scores need
  Panel queries[2];  // their last dims
  Panel weights;
  uint4 scales[kPanelKeys];  // of the tile that is arriving
  int ids[kLookups][kPanelKeys];
  uint32_t present[kLookups][2];
  float factors[2][kManyRows];  // for the sums, before an even or an odd tile and after the last
  Mbarrier landed;              // the boxes of one tile
  Share share;
  Piece pieces[2];
};

__device__ __forceinline__ void end_phase() { named_barrier_sync(kEndOfPhase, kManyRowsThreads); }

// One of the kLoaderThreads. It looks up one key of every kLookups-th tile, and copies a part of two keys of
// each.
template <LatentFormat kFormat>
class PanelLoader {
 public:
  __device__ __forceinline__ PanelLoader(const ManyRowsParams& params, const Piece& piece,
                                         ManyRowsShared& shared)
      : params_(params), piece_(piece), shared_(shared) {}

  // Of `tile`, which must be one of the thread's.
  __device__ __forceinline__ FetchedIndex look_up(int tile) const {
    FetchedIndex entry;
    const int key = key_of(tile, thread() % kPanelKeys);
    if (key < piece_.keys.end)
      params_.problem.table.fetch(entry, piece_.rows.kv_head, piece_.rows.sequence,
                                  params_.entry_keys.quotient(key));
    return entry;
  }

  __device__ __forceinline__ void publish(int tile, FetchedIndex entry) const {
    const int row = thread() % kPanelKeys, id = checked_id(params_, params_.problem.table.value_of(entry));
    shared_.ids[own_lookup()][row] = id;
    const uint32_t present = __ballot_sync(kAllLanes, id != kAbsent);
    if (row % 32 == 0) shared_.present[own_lookup()][row / 32] = present;
  }

  static __device__ __forceinline__ int own_lookup() { return thread() / kPanelKeys; }

  // TMA leaves the threads free, but it can't leave out a key.
  __device__ __forceinline__ bool comes_in_boxes(int tile) const {
    if (kHasBytes || !params_.box_keys) return false;
    const uint32_t* present = shared_.present[unsigned(tile) % kLookups];
    return warp_uniform((present[0] & present[1]) == ~0u &&
                        (piece_.keys.begin & (params_.box_keys - 1)) == 0);
  }

  // A stage is free for too short a time to cover the memory's latency.
  __device__ __forceinline__ void prefetch_boxes(int tile) const {
    const int warp = warp_uniform(thread() / 32);
    for_each_box(tile, warp, [&](int, int4 at) {
      tma_prefetch_4d(&params_.boxes, at);
      if (warp == 0) tma_prefetch_4d(&params_.boxes, {kLatentValueDim, at.y, at.z, at.w});
    });
  }

  // With boxes, each warp loads a panel, and the first also the tails.
  __device__ __forceinline__ void load_bodies(int tile, int stage, bool in_boxes) const {
    if (in_boxes) {
      const int warp = warp_uniform(thread() / 32);
      if (elect_one()) shared_.landed.arrive_expect_tx(warp ? kPanelBytes : 2 * kPanelBytes);
      return load_boxes(tile, warp, shared_.tiles[stage][warp]);
    }
#pragma unroll
    for (int turn = 0; turn < kKeyTurns; ++turn) {
      const int row = own_row(turn);
      const uint32_t to =
          shared_address(shared_.tiles[stage]) + (kHasBytes ? raw_offset(row) : Panel::offset(row, lane()));
      with_key(tile, row, [&](Copy copy, KeyPlace place) {
        copy.body(to, (1 + kHasBytes) * kPanelBytes, address(kBody, place));
        if (lane() == 0) copy.scales(shared_address(&shared_.scales[row]), address(kScales, place));
      });
    }
    cp_async_commit();
  }

  // Once the tile before has been scored.
  __device__ __forceinline__ void load_tails(int tile, int stage, bool in_boxes) const {
    if (in_boxes) {
      if (warp_uniform(thread() / 32) == 0) load_boxes(tile, kValuePanels, shared_.key_tails);
      return;
    }
    const Panel& panel = kFormat == kV4Records ? shared_.tiles[stage][kValuePanels - 1] : shared_.key_tails;
#pragma unroll
    for (int turn = 0; turn < kKeyTurns; ++turn) {
      const int row = own_row(turn), offset = kTailHasBytes ? raw_offset(row) : Panel::offset(row, lane());
      with_key(tile, row, [&](Copy copy, KeyPlace place) {
        copy.tail(shared_address(&panel) + offset, address(kTail, place));
      });
    }
  }

  // Waits for the tile's boxes or the thread's copies, and turns 8-bit numbers into bfloat16 in place.
  __device__ __forceinline__ void finish(int stage, bool in_boxes, uint32_t& parity) const {
    if (in_boxes) {
      shared_.landed.wait(parity);
      parity ^= 1;
      return;
    }
    cp_async_commit();
    if constexpr (kHasBytes) {
      cp_async_wait<1>();
      __syncwarp();
#pragma unroll 1
      for (int turn = 0; turn < kKeyTurns; ++turn) {
        const int row = own_row(turn);
        auto read = [&](int index) {
          const int group = kFormat == kV4Records ? 2 * index + lane() / 4 : index;
          if (!Copy::has_body(index)) return RawChunk{};
          return RawChunk{raw_chunk(shared_.tiles[stage][2 * index], row),
                          Copy::kIsRecord ? group_scale<kFormat>(shared_.scales[row], group) : 1};
        };
        // Each chunk is read while the one before it is widened.
        RawChunk next = read(0);
#pragma unroll
        for (int index = 0; index < Copy::kBodyTurns; ++index) {
          const RawChunk chunk = next;
          if (index + 1 < Copy::kBodyTurns) next = read(index + 1);
          if (Copy::has_body(index)) widen(shared_.tiles[stage][2 * index], row, chunk);
        }
      }
    }
    cp_async_wait<0>();
    if (kTailHasBytes && Copy::has_tail()) {
#pragma unroll
      for (int turn = 0; turn < kKeyTurns; ++turn)
        widen(shared_.key_tails, own_row(turn), {raw_chunk(shared_.key_tails, own_row(turn)), 1});
    }
    fence_proxy_async();
  }

 private:
  using Copy = KeyCopy<kFormat>;
  static constexpr bool kHasBytes = is_8bit(layout_of(kFormat).body_dtype);
  static constexpr bool kTailHasBytes = is_8bit(layout_of(kFormat).tail_dtype);
  static constexpr int kKeyTurns = kPanelKeys * kKeyLanes / kLoaderThreads;

  static __device__ __forceinline__ unsigned thread() { return threadIdx.x - kGroupThreads; }
  static __device__ __forceinline__ int lane() { return threadIdx.x % kKeyLanes; }
  static __device__ __forceinline__ int own_row(int turn) {
    return turn * (kPanelKeys / kKeyTurns) + thread() / kKeyLanes;
  }

  __device__ __forceinline__ int key_of(int tile, int row) const {
    return piece_.keys.begin + tile * kPanelKeys + row;
  }

  // One lane calls visit(row, coordinates) for the boxes of a tile's `index`-th panel.
  template <class Visit>
  __device__ __forceinline__ void for_each_box(int tile, int index, Visit visit) const {
#pragma unroll 1
    for (int row = 0; row < kPanelKeys; row += params_.box_keys) {
      const KeyPlace place(params_.problem, key_of(tile, row), shared_.ids[unsigned(tile) % kLookups][row]);
      const int4 at = {index * 64, warp_uniform(place.token), warp_uniform(piece_.rows.kv_head),
                       warp_uniform(place.block)};
      if (elect_one()) visit(row, at);
    }
  }

  __device__ __forceinline__ void load_boxes(int tile, int index, Panel& panel) const {
    for_each_box(tile, index, [&](int row, int4 at) {
      tma_load_4d(shared_address(&panel) + row * kSwizzleBytes, &params_.boxes, at, shared_.landed);
    });
  }

  template <class Visit>
  __device__ __forceinline__ void with_key(int tile, int row, Visit visit) const {
    const int id = shared_.ids[unsigned(tile) % kLookups][row];
    visit(Copy{params_, id != kAbsent}, KeyPlace(params_.problem, key_of(tile, row), id));
  }

  __device__ __forceinline__ const char* address(KeyPart part, KeyPlace place) const {
    return params_.rows[part].at(place.block, place.token, piece_.rows.kv_head);
  }

  // A chunk of 8-bit numbers lands in one of the two that it will fill. A key's last four lanes have the next
  // panel, and take the second chunk, which keeps them in other banks.
  static __device__ __forceinline__ int raw_offset(int row) {
    return lane() / 4 * kPanelBytes + Panel::offset(row, lane() % 4 * 2 + lane() / 4);
  }

  struct RawChunk {
    uint4 bytes;
    float scale;
  };

  static __device__ __forceinline__ uint4 raw_chunk(const Panel& first_panel, int row) {
    return *reinterpret_cast<const uint4*>(first_panel.bytes + raw_offset(row));
  }

  static __device__ __forceinline__ void widen(Panel& first_panel, int row, RawChunk chunk) {
    char *raw = first_panel.bytes + raw_offset(row), *other = first_panel.bytes + (raw_offset(row) ^ 16);
    auto convert = [scale = chunk.scale](uint32_t halves) {
      const float2 x = decode_pair<kFloat16>(halves);
      return encode_pair<kBFloat16>(x.x * scale, x.y * scale);
    };
    auto widen_eight = [&](uint32_t first, uint32_t second) {
      const uint2 low = widen_bytes<kE4M3, false>(first), high = widen_bytes<kE4M3, false>(second);
      return uint4{convert(low.x), convert(low.y), convert(high.x), convert(high.y)};
    };
    uint4 bytes = chunk.bytes;
    if (lane() >= 4) bytes = {bytes.z, bytes.w, bytes.x, bytes.y};
    *reinterpret_cast<uint4*>(raw) = widen_eight(bytes.x, bytes.y);
    *reinterpret_cast<uint4*>(other) = widen_eight(bytes.z, bytes.w);
  }

  const ManyRowsParams& params_;
  const Piece& piece_;
  ManyRowsShared& shared_;
};

}  // namespace kv::cuda::latent
