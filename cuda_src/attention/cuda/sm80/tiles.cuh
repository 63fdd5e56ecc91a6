// Tiles of keys and values in shared memory, and how a warp gathers its share of one through the block table.
#pragma once

#include <type_traits>

#include "attention/cuda/masks.cuh"
#include "attention/cuda/params.cuh"
#include "device/widen.cuh"

namespace kv::cuda {

constexpr int kPanelRowBytes = 128;

// Rows in shared memory, cut into panels of 128 bytes a row. A swizzle puts one 16-byte chunk of any eight
// rows in different banks.
template <int kRowBytes, int kRows>
struct Panels {
  static constexpr int kPitch = kRowBytes < kPanelRowBytes ? kRowBytes : kPanelRowBytes;
  static constexpr int kPanelBytes = kRows * kPitch;

  // The swizzle is applied to the whole address. Given a sum with a term that is the same across the warp,
  // ptxas before 13.4 can turn a copy with a cache hint into an illegal instruction.
  static __device__ __forceinline__ uint32_t address(uint32_t base, int row, unsigned chunk) {
    uint32_t plain = base + chunk / 8 * kPanelBytes + row * kPitch + chunk % 8 * 16;
    return plain ^ (kPitch == kPanelRowBytes ? row & 7 : row >> 1 & 3) * 16;
  }

  // From the address of chunk c to that of c + chunks, where the two numbers have no bit in common.
  static __device__ __forceinline__ uint32_t advance(uint32_t address, int chunks) {
    return (address ^ chunks % 8 * 16) + chunks / 8 * kPanelBytes;
  }
};

// A key that is absent (past the end, in a masked block, or hidden from all rows) has zeros, whatever its
// slot holds.
template <int kRowBytes_, int kKeys_, int kScaleWords_>
struct alignas(128) KeyTile : Panels<kRowBytes_, kKeys_> {
  static constexpr int kRowBytes = kRowBytes_, kKeys = kKeys_, kPartBytes = kRowBytes * kKeys;
  static constexpr int kScaleWords = kScaleWords_;

  char rows[2][kPartBytes];              // keys, then values
  float scales[2][kKeys * kScaleWords];  // token scales only; of NVFP4, four in a word
  uint64_t present;                      // a bit for each key; the higher bits are undefined
};

// With NVFP4, `format` and `scales` describe the static scale alone.
struct Nvfp4Params : TensorParams {
  TokenRows group_scales[2];
};

// Where each lane of a warp receives a table entry.
//
// Entries come through shared memory, in the same groups of copies as keys. An ordinary load would return
// only after the copies before it, and the products would then wait for the newest tile, not the oldest.
struct TableEntries {
  int64_t lanes[32];
};

// AttentionProblem::seen_by. Out of line, so that the loop over the tiles stays short.
static __device__ __noinline__ uint32_t find_seen(const AttentionProblem& problem, RowTile rows, int query,
                                                  int first_key) {
  return problem.seen_by(rows, query, first_key);
}

// Gathers kWarpKeys keys at a time. Lane i looks up key i % kWarpKeys, and hands its addresses to the lanes
// that copy it: eight to a row, so that each request is a whole 128-byte line.
template <int kWarpKeys>
struct TileLoader {
  const TensorParams& params;
  const char* table_row;
  int kv_head, end;

  __device__ __forceinline__ TileLoader(const TensorParams& params, const RowTile& tile, int end)
      : params(params),
        table_row(params.problem.table.at(tile.kv_head, tile.sequence, 0)),
        kv_head(tile.kv_head),
        end(end) {}

  __device__ __forceinline__ void look_up(TableEntries& entries, int first_key) const {
    const AttentionProblem& problem = params.problem;
    int key = first_key + threadIdx.x % kWarpKeys;
    const char* from = table_row + problem.block_size.quotient(key) * problem.table.strides[2];
    uint32_t to = shared_address(&entries.lanes[threadIdx.x % 32]);
    if (key < end && problem.table.wide) cp_async_word<8>(to, from);
    if (key < end && !problem.table.wide) cp_async_word<4>(to, from);
  }

  // Between the arrival of look_up()'s copies and load(): masks the keys that none of the rows sees.
  static __device__ __forceinline__ void drop_unseen(const AttentionProblem& problem, const RowTile& rows,
                                                     int first_key, TableEntries& entries) {
    uint32_t seen = 0;
    share_queries(problem, rows, [&](int query) { seen |= find_seen(problem, rows, query, first_key); });
    seen = __reduce_or_sync(kAllLanes, seen);
    int64_t& own = entries.lanes[threadIdx.x % 32];
    own |= int64_t(seen >> threadIdx.x % kWarpKeys & 1) - 1;
  }

  // Starts the copies into rows `first_row` on, once look_up()'s have arrived. Where the tile's elements are
  // wider than the cache's kBits, each chunk lands in the first of the two that widen_rows() then fills.
  template <int kDim, int kBits, class Tile>
  __device__ __forceinline__ void load(Tile& tile, int first_row, int first_key, const TableEntries& entries,
                                       bool evict_first = false) const {
    constexpr int kChunks = kDim * kBits / 128, kSpread = Tile::kRowBytes / (16 * kChunks);
    constexpr int kRowLanes = kChunks < 8 ? kChunks : 8, kRowsAtOnce = 32 / kRowLanes;
    const AttentionProblem& problem = params.problem;
    int lane = threadIdx.x % 32;
    uint32_t key = first_key + lane % kWarpKeys;
    int64_t id = problem.table.wide ? entries.lanes[lane] : int32_t(entries.lanes[lane]);
    if (int(key) >= end) id = -1;
    bool is_present = uint64_t(id) < uint32_t(problem.num_blocks);
    uint32_t present = __ballot_sync(kAllLanes, is_present), token = problem.block_size.take_digit(key);
    if (lane < kWarpKeys / 8)
      reinterpret_cast<uint8_t*>(&tile.present)[first_row / 8 + lane] = present >> 8 * lane;

    int own_row = lane / kRowLanes, own_chunk = lane % kRowLanes;
    uint32_t base = shared_address(tile.rows) + first_row * Tile::kPitch;
    uint32_t places[] = {Tile::address(base, own_row, own_chunk * kSpread),
                         Tile::address(base, own_row + 4, own_chunk * kSpread)};
    auto place_of = [&](int part, int rows) {
      return places[rows % 8 / 4] + (part * Tile::kPartBytes + rows / 8 * 8 * Tile::kPitch);
    };
    auto copy_group_scales = [&](int part, uint32_t block, int words) {
      const char* from = static_cast<const Nvfp4Params&>(params).group_scales[part].at(block, token, kv_head);
      const uint32_t to = shared_address(&tile.scales[part][lane * Tile::kScaleWords]);
#pragma unroll
      for (int word = 0; word < Tile::kScaleWords && lane < kWarpKeys; ++word)
        cp_async_word<4>(to + 4 * word, from + 4 * word, word < words);
    };
    // Usually every 16 keys are a run in one block, and each lane works out its own addresses.
    if (kWarpKeys >= 16 && kSpread == 1 && params.plain_runs && present == kAllLanes && first_key % 16 == 0) {
      auto copy_runs = [&](auto evicts_first) {
#pragma unroll
        for (int run = 0; run < kWarpKeys; run += 16) {
          auto of_run = [&](uint32_t own) {
            return kWarpKeys == 16 ? own : __shfl_sync(kAllLanes, own, run);
          };
          const uint32_t block = of_run(id), first_token = of_run(token) / 16 * 16 + own_row;
#pragma unroll
          for (int part = 0; part < 2; ++part) {
            const char* from = params.parts[part].at(block, first_token, kv_head) + own_chunk * 16;
#pragma unroll
            for (int rows = run; rows < run + 16; rows += kRowsAtOnce) {
#pragma unroll
              for (int chunk = 0; chunk < kChunks; chunk += kRowLanes)
                cp_async_16<evicts_first.value>(Tile::advance(place_of(part, rows), chunk), from + chunk * 16,
                                                true);
              from += kRowsAtOnce * params.parts[part].token_bytes;
            }
          }
        }
      };
#pragma unroll
      for (int part = 0; kBits == 4 && part < 2; ++part) copy_group_scales(part, id, Tile::kScaleWords);
      return evict_first ? copy_runs(std::true_type{}) : copy_runs(std::false_type{});
    }
    int block = max(params.faults.checked(kBadBlockId, id, problem.num_blocks), 0);
#pragma unroll 1
    for (int part = 0; part < 2; ++part) {
      auto source = reinterpret_cast<uint64_t>(params.parts[part].at(block, token, kv_head));
      int chunks = (part ? problem.value_dim : problem.head_dim) * kBits / 128;
#pragma unroll
      for (int rows = 0; rows < kWarpKeys; rows += kRowsAtOnce) {
        auto from =
            reinterpret_cast<const char*>(__shfl_sync(kAllLanes, source, rows + own_row)) + own_chunk * 16;
        uint32_t to = place_of(part, rows);
        bool has_row = present >> own_row & 1u << rows;
#pragma unroll
        for (int chunk = 0; chunk < kChunks; chunk += kRowLanes)
          cp_async_16(Tile::advance(to, chunk * kSpread), from + chunk * 16,
                      has_row && chunk + own_chunk < chunks);
      }
      if constexpr (kBits == 4) copy_group_scales(part, block, is_present ? chunks / 2 : 0);
      if (kBits == 8 && params.format.has_token_scales() && lane < kWarpKeys) {
        cp_async_word<4>(shared_address(&tile.scales[part][first_row + lane]),
                         params.scales[part].at(block, token, kv_head), is_present);
      }
    }
  }
};

// Turns a warp's rows of 8-bit numbers into kType in place, times their token scales.
template <DType kType, int kWarpKeys, class Tile>
__device__ __forceinline__ void widen_rows(const TensorParams& params, Tile& tile, int first_row) {
  constexpr int kPairs = Tile::kRowBytes / 32;
  with_byte_format(params.format.dtype, [&](auto format) {
#pragma unroll 1
    for (int item = threadIdx.x % 32; item < 2 * kWarpKeys * kPairs; item += 32) {
      int row = first_row + item % kWarpKeys, pair = item / kWarpKeys % kPairs,
          part = item / (kWarpKeys * kPairs);
      float scale = params.format.has_token_scales() ? tile.scales[part][row] : 1;
      auto convert = [scale](uint32_t halves) {
        float2 x = decode_pair<kFloat16>(halves);
        return encode_pair<kType>(x.x * scale, x.y * scale);
      };
      auto widen = [&](uint32_t first, uint32_t second) {
        uint2 a = widen_bytes<format.value, false>(first), b = widen_bytes<format.value, false>(second);
        return uint4{convert(a.x), convert(a.y), convert(b.x), convert(b.y)};
      };
      auto low = reinterpret_cast<uint4*>(tile.rows[part] + Tile::address(0, row, 2 * pair));
      auto high = reinterpret_cast<uint4*>(tile.rows[part] + Tile::address(0, row, 2 * pair + 1));
      uint4 bytes = *low;
      *low = widen(bytes.x, bytes.y);
      *high = widen(bytes.z, bytes.w);
    }
  });
}

}  // namespace kv::cuda
