// Tiles of keys and values in shared memory, and how a warp gathers its share of one through the block table.
#pragma once

#include "cuda/attention_params.cuh"
#include "cuda/attention_ptx.cuh"
#include "cuda/number.cuh"

namespace kv::cuda {

// A key that is absent (past the end, or in a masked block) has zeros, whatever its slot holds.
template <int kRowBytes_, int kKeys_>
struct alignas(128) KeyTile {
  static constexpr int kRowBytes = kRowBytes_, kKeys = kKeys_, kPartBytes = kRowBytes * kKeys;

  char rows[2][kPartBytes];  // keys, then values
  float scales[2][kKeys];    // token scales only
  uint64_t present;          // a bit for each key; the higher bits are undefined

  // Where a row's 16-byte chunk lies. The swizzle puts one chunk of any eight rows in different banks.
  static __device__ __forceinline__ uint32_t offset(int row, int chunk) {
    return row * kRowBytes + (chunk ^ (kRowBytes >= 128 ? row & 7 : row >> 1 & 3)) * 16;
  }

  // From the address of chunk c < 2 to that of chunk c + chunks, for an even count known when compiling.
  static __device__ __forceinline__ uint32_t advance(uint32_t address, int chunks) {
    return (address ^ (chunks & 7) * 16) + (chunks & ~7) * 16;
  }
};

// A table entry as loaded. Joining the halves would wait for the load, so that is left until it is needed.
struct TableEntry {
  int32_t low = -1, high = -1;
};

// Gathers kWarpKeys keys at a time. Lane i looks up key i % kWarpKeys, and hands its addresses to the lanes
// that copy it: eight to a row, so that each request is a whole 128-byte line.
template <int kWarpKeys>
struct TileLoader {
  const TensorParams& params;
  const char* table_row;
  int kv_head, end;

  __device__ __forceinline__ TileLoader(const TensorParams& params, const RowTile& tile, int end)
      : params(params),
        table_row(params.problem.table.row(tile.kv_head, tile.sequence)),
        kv_head(tile.kv_head),
        end(end) {}

  __device__ __forceinline__ TableEntry look_up(int first_key) const {
    const AttentionProblem& problem = params.problem;
    int key = first_key + threadIdx.x % kWarpKeys;
    TableEntry entry;
    if (key < end) {
      auto at = reinterpret_cast<const int32_t*>(table_row + problem.block_size.quotient(key) *
                                                                 problem.table.column_bytes);
      entry.low = __ldg(at);
      if (problem.table.wide) entry.high = __ldg(at + 1);
    }
    return entry;
  }

  // Starts the copies into rows `first_row` on. Where the tile's elements are wider than the cache's
  // kItemsize, each chunk lands in the first of the two that widen_rows() then fills.
  template <int kDim, int kItemsize, class Tile>
  __device__ __forceinline__ void load(Tile& tile, int first_row, int first_key, TableEntry entry,
                                       bool evict_first = false) const {
    constexpr int kChunks = kDim * kItemsize / 16, kSpread = Tile::kRowBytes / (kDim * kItemsize);
    constexpr int kRowLanes = kChunks < 8 ? kChunks : 8, kRowsAtOnce = 32 / kRowLanes;
    const AttentionProblem& problem = params.problem;
    int lane = threadIdx.x % 32;
    int64_t id = problem.table.wide ? int64_t(uint64_t(entry.high) << 32 | uint32_t(entry.low)) : entry.low;
    int block = params.faults.checked(kBadBlockId, id, problem.num_blocks);
    uint32_t present = __ballot_sync(kWholeWarp, block >= 0);
    uint32_t key = first_key + lane % kWarpKeys, token = problem.block_size.take_digit(key);
    if (lane < kWarpKeys / 8)
      reinterpret_cast<uint8_t*>(&tile.present)[first_row / 8 + lane] = present >> 8 * lane;

    int own_row = lane / kRowLanes, own_chunk = lane % kRowLanes;
    uint32_t base = shared_address(tile.rows) + first_row * Tile::kRowBytes;
    auto place_of = [&](int part, int rows) {
      return base + Tile::offset(rows % 8 + own_row, own_chunk * kSpread) + part * Tile::kPartBytes +
             rows / 8 * 8 * Tile::kRowBytes;
    };
    // Usually the keys are one run in one block, and each lane knows its own addresses.
    if (kWarpKeys == 16 && kSpread == 1 && params.plain_runs && present == kWholeWarp &&
        first_key % 16 == 0) {
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const char* from = params.parts[part].at(block, token / 16 * 16 + own_row, kv_head) + own_chunk * 16;
#pragma unroll
        for (int rows = 0; rows < kWarpKeys; rows += kRowsAtOnce) {
#pragma unroll
          for (int chunk = 0; chunk < kChunks; chunk += kRowLanes) {
            copy_16_async(place_of(part, rows) + chunk * 16, from + chunk * 16, true, evict_first);
          }
          from += kRowsAtOnce * params.parts[part].token_bytes;
        }
      }
      return;
    }
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      auto source = reinterpret_cast<uint64_t>(params.parts[part].at(max(block, 0), token, kv_head));
      int chunks = (part ? problem.value_dim : problem.head_dim) * kItemsize / 16;
#pragma unroll
      for (int rows = 0; rows < kWarpKeys; rows += kRowsAtOnce) {
        auto from =
            reinterpret_cast<const char*>(__shfl_sync(kWholeWarp, source, rows + own_row)) + own_chunk * 16;
        uint32_t to = place_of(part, rows);
        bool has_row = present >> own_row & 1u << rows;
#pragma unroll
        for (int chunk = 0; chunk < kChunks; chunk += kRowLanes) {
          copy_16_async(to + chunk * kSpread * 16, from + chunk * 16, has_row && chunk + own_chunk < chunks,
                        evict_first);
        }
      }
      if (kItemsize == 1 && params.scale_kind == kTokenScales && lane < kWarpKeys) {
        copy_4_async(shared_address(&tile.scales[part][first_row + lane]),
                     params.scales[part].at(max(block, 0), token, kv_head), block >= 0);
      }
    }
  }
};

// Four 8-bit numbers as two pairs of float16, exactly: bytes (0, 1) and (2, 3), or if kCrossed (0, 2) and (1,
// 3).
template <DType kFormat, bool kCrossed>
__device__ __forceinline__ uint2 widen_bytes(uint32_t bytes) {
  constexpr uint32_t kOnes = 0x3c003c00;
  if constexpr (kFormat == kInt8) {
    // Under 0x64 a byte b reads as 1024 + b.
    constexpr uint32_t kMinus1152 = 0xe480e480;
    bytes ^= 0x80808080;
    return {fma_halves(__byte_perm(bytes, 0x64, kCrossed ? 0x4240 : 0x4140), kOnes, kMinus1152),
            fma_halves(__byte_perm(bytes, 0x64, kCrossed ? 0x4341 : 0x4342), kOnes, kMinus1152)};
  } else if constexpr (kFormat == kE5M2) {
    return {__byte_perm(bytes, 0, kCrossed ? 0x2404 : 0x1404),
            __byte_perm(bytes, 0, kCrossed ? 0x3414 : 0x3424)};
  } else {
#if __CUDA_ARCH__ >= 890
    return e4m3_to_halves(kCrossed ? __byte_perm(bytes, 0, 0x3120) : bytes);
#else
    // One place down, the bits read as 1/256 of the number. Only NaN carries into the exponent's top bit.
    auto convert = [](uint32_t high_bytes) {
      uint32_t magnitude = high_bytes >> 1 & 0x3f803f80, nan = (magnitude + 0x00800080) & 0x40004000;
      return fma_halves(magnitude | nan | (high_bytes & 0x80008000), 0x5c005c00, 0x80008000);
    };
    uint2 spread = widen_bytes<kE5M2, kCrossed>(bytes);
    return {convert(spread.x), convert(spread.y)};
#endif
  }
}

template <DType kValue>
struct Format {
  static constexpr DType value = kValue;
};

template <class Visit>
__device__ __forceinline__ void with_byte_format(DType type, Visit visit) {
  if (type == kE4M3)
    visit(Format<kE4M3>{});
  else if (type == kE5M2)
    visit(Format<kE5M2>{});
  else
    visit(Format<kInt8>{});
}

// Turns a warp's rows of 8-bit numbers into kType in place, times their token scales.
template <DType kType, int kWarpKeys, class Tile>
__device__ __forceinline__ void widen_rows(const TensorParams& params, Tile& tile, int first_row) {
  constexpr int kPairs = Tile::kRowBytes / 32;
  with_byte_format(params.cache_dtype, [&](auto format) {
#pragma unroll 1
    for (int item = threadIdx.x % 32; item < 2 * kWarpKeys * kPairs; item += 32) {
      int row = first_row + item % kWarpKeys, pair = item / kWarpKeys % kPairs,
          part = item / (kWarpKeys * kPairs);
      float scale = params.scale_kind == kTokenScales ? tile.scales[part][row] : 1;
      auto convert = [scale](uint32_t halves) {
        float2 x = decode_pair<kFloat16>(halves);
        return encode_pair<kType>(x.x * scale, x.y * scale);
      };
      auto widen = [&](uint32_t first, uint32_t second) {
        uint2 a = widen_bytes<format.value, false>(first), b = widen_bytes<format.value, false>(second);
        return uint4{convert(a.x), convert(a.y), convert(b.x), convert(b.y)};
      };
      auto low = reinterpret_cast<uint4*>(tile.rows[part] + Tile::offset(row, 2 * pair));
      auto high = reinterpret_cast<uint4*>(tile.rows[part] + Tile::offset(row, 2 * pair + 1));
      uint4 bytes = *low;
      *low = widen(bytes.x, bytes.y);
      *high = widen(bytes.z, bytes.w);
    }
  });
}

}  // namespace kv::cuda
