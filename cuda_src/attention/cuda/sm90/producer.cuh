// The producer warpgroup: two warps have TMA load the keys and the values. If those have 8 bits, one warp
// loads both, and three widen them.
#pragma once

#include "attention/cuda/sm90/masks.cuh"
#include "device/widen.cuh"

namespace kv::cuda::sm90 {

constexpr int kWideningWarps = 3;

// The panel that holds 128 dims of 8-bit numbers: the last of the two that they then fill.
constexpr __host__ __device__ int raw_panel(int index, int panels) {
  return 2 * index + 1 < panels ? 2 * index + 1 : panels - 1;
}

// Loads keys, values or both. Lane i looks up box i, and one lane starts all the copies. A box that is masked
// or past the keys is read from outside the tensor, which gives zeros.
template <class Shared, bool kBytes>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Params& params, Shared& shared, bool loads_keys, bool loads_values)
      : params_(params), shared_(shared), loads_keys_(loads_keys), loads_values_(loads_values) {}

  __device__ __forceinline__ void run(const Item& item) {
    const AttentionProblem& problem = params_.problem;
    const int lane = threadIdx.x % 32, head = warp_uniform(item.tile.kv_head);
    const KeyRange keys = item.keys;
    const int length = item.tile.length;
    const char* table_row = problem.table.at(head, item.tile.sequence, 0);
    auto look_up = [&](int key) -> int64_t {
      if (lane >= kLookupTiles * kBoxes || key >= keys.end) return -1;
      return problem.table.load_at(table_row + problem.block_size.quotient(key) * problem.table.strides[2]);
    };
    if (keys.size() <= 0) return;
    int key = item.first_key() + lane * kBoxKeys, blocks, looked_up = 0;
    int64_t next_ids = look_up(key);
#pragma unroll 1
    for (int tiles = warp_uniform(item.num_tiles(Shared::kKeys)); tiles > 0;
         --tiles, --looked_up, key += Shared::kKeys, place_.advance()) {
      if (looked_up == 0) {
        blocks = params_.faults.checked(kBadBlockId, next_ids, problem.num_blocks);
        next_ids = look_up(key + kLookupTiles * Shared::kKeys);
        looked_up = kLookupTiles;
      }
      const int block = lane < kBoxes ? blocks : -1;
      blocks = __shfl_down_sync(kAllLanes, blocks, kBoxes);
      uint32_t column = key;
      const int token = problem.block_size.take_digit(column);

      // A key that no row sees gets a masked score, whatever it holds.
      if (loads_keys_) {
        const uint32_t present = __reduce_or_sync(kAllLanes, block >= 0 ? 0xfu << lane % 8 * 4 : 0);
        shared_.barriers[0][place_.stage].empty.wait(place_.parity ^ 1);
        if (lane == 0) shared_.present[place_.stage] = present;
        copy_boxes<0>(token, head, block, 0);
      }

      // Its value must be zero unless another query sees it, since 0 * NaN is NaN. A box with such values
      // comes a token at a time.
      if (loads_values_) {
        uint32_t seen = KeyRange{keys.begin, length}.bits_from(key) & kWholeBox;
        if (rarely(problem.has_masks)) seen = seen_in_box<Shared::kKeys>(problem, item.tile, key);
        unsigned cut = __ballot_sync(kAllLanes, block >= 0 && seen != kWholeBox && seen != 0);
        shared_.barriers[1][place_.stage].empty.wait(place_.parity ^ 1);
        copy_boxes<1>(token, head, seen ? block : -1, cut);
#pragma unroll 1
        for (; cut; cut &= cut - 1) {
          auto of_box = [box = __ffs(cut) - 1](int value) { return __shfl_sync(kAllLanes, value, box); };
          copy_tokens(of_box(lane), {0, of_box(token), head, of_box(block)}, of_box(seen));
        }
      }
    }
  }

 private:
  static constexpr int kBoxes = Shared::kKeys / kBoxKeys;
  static constexpr int kLookupTiles =
      32 / kBoxes;  // whose blocks are looked up together, that many tiles ahead

  static constexpr __host__ __device__ int panels_loaded(int part) {
    return ceil_div(Shared::panels_of(part), kBytes ? 2 : 1);
  }

  __device__ __forceinline__ Mbarrier& arrival(int part) const {
    StageBarriers& barriers = shared_.barriers[part][place_.stage];
    return kBytes ? barriers.landed : barriers.full;
  }

  // One box of a map in all its panels, to the tile's rows from `row` on.
  template <int kPart>
  __device__ __forceinline__ void copy(const TensorMap& map, int row, int4 from) const {
    const uint32_t to = shared_address(shared_.tile(kPart, place_.stage)) + row * kSwizzleBytes;
#pragma unroll
    for (int index = 0; index < panels_loaded(kPart); ++index) {
      const int panel = kBytes ? raw_panel(index, Shared::panels_of(kPart)) : index;
      from.x = index * (kBytes ? 128 : 64);
      tma_load_4d(to + panel * Shared::kPanelBytes, &map, from, arrival(kPart));
    }
  }

  // Announces the whole tile, and copies the boxes that are not among the bits of `left_out`.
  template <int kPart>
  __device__ __forceinline__ void copy_boxes(int token, int head, int block, unsigned left_out) const {
    int2 boxes[kBoxes];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box)
      boxes[box] = {__shfl_sync(kAllLanes, token, box), __shfl_sync(kAllLanes, block, box)};
    __syncwarp();
    if (elect_one()) {
      arrival(kPart).arrive_expect_tx(panels_loaded(kPart) * Shared::kPanelBytes);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        if (!(left_out >> box & 1))
          copy<kPart>(params_.boxes[kPart], box * kBoxKeys, {0, boxes[box].x, head, boxes[box].y});
      }
    }
    __syncwarp();
  }

  // The values of one box: its tokens among the bits of `seen`, and zeros for the others.
  __device__ __forceinline__ void copy_tokens(int box, int4 from, uint32_t seen) const {
    if (elect_one()) {
#pragma unroll 1
      for (int row = 0; row < kBoxKeys; ++row) {
        const int block = seen >> row & 1 ? from.w : -1;
        copy<1>(params_.value_rows, box * kBoxKeys + row, {0, from.y + row, from.z, block});
      }
    }
    __syncwarp();
  }

  const Params& params_;
  Shared& shared_;
  const bool loads_keys_, loads_values_;
  RingPlace<Shared::kStages> place_;
};

// Turns 8-bit numbers into float16 in place. The warps take runs of eight rows in turn, and a lane 16 dims of
// each panel of one row. The lanes of one access have rows r and r ^ 5, which the swizzle keeps in different
// banks both before and after.
template <class Shared>
class Widener {
 public:
  __device__ __forceinline__ Widener(const Params& params, Shared& shared, int warp)
      : params_(params), shared_(shared), run_(warp) {}

  __device__ __forceinline__ void run(const Item& item) {
    with_byte_format(params_.format.dtype, [&](auto format) {
#pragma unroll 1
      for (int tiles = item.num_tiles(Shared::kKeys); tiles > 0; --tiles, place_.advance()) {
        widen_tile<format.value, 0>();
        widen_tile<format.value, 1>();
      }
    });
  }

 private:
  static constexpr int kRuns = Shared::kKeys / 8;

  template <DType kFormat>
  static __device__ __forceinline__ uint4 widen(uint32_t first, uint32_t second) {
    const uint2 low = widen_bytes<kFormat, false>(first), high = widen_bytes<kFormat, false>(second);
    return {low.x, low.y, high.x, high.y};
  }

  template <DType kFormat, int kPart>
  __device__ __forceinline__ void widen_tile() {
    constexpr int kPanels = Shared::panels_of(kPart);
    // The widest heads leave no registers to keep addresses in. From lane_id() they are worked out each time.
    const int lane = Shared::kValueDim > 128 ? lane_id() & 31 : threadIdx.x % 32;
    const int row = lane / 8 ^ (lane & 4 ? 5 : 0), quarter = lane % 4;
    StageBarriers& barriers = shared_.barriers[kPart][place_.stage];
    barriers.landed.wait(place_.parity);
    auto chunk = [&](int run, int panel, int index) -> uint4& {
      char* own_row = shared_.tile(kPart, place_.stage) + (8 * run + row) * kSwizzleBytes;
      return *reinterpret_cast<uint4*>(own_row + panel * Shared::kPanelBytes + (index ^ row) * 16);
    };
    uint4 bytes[kPanels];
    auto load = [&](int run, int panel) {
      bytes[panel] = chunk(run, raw_panel(panel / 2, kPanels), panel % 2 * 4 + quarter);
    };
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) load(run_, panel);

    // Each run's bytes are loaded while the one before it is widened.
#pragma unroll 1
    for (; run_ < kRuns; run_ += kWideningWarps) {
      __syncwarp();
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const uint4 low = widen<kFormat>(bytes[panel].x, bytes[panel].y),
                    high = widen<kFormat>(bytes[panel].z, bytes[panel].w);
        if (run_ + kWideningWarps < kRuns) load(run_ + kWideningWarps, panel);
        chunk(run_, panel, 2 * quarter) = low;
        chunk(run_, panel, 2 * quarter + 1) = high;
      }
    }
    run_ -= kRuns;
    fence_proxy_async();
    __syncwarp();
    if (lane == 0) barriers.full.arrive();
  }

  const Params& params_;
  Shared& shared_;
  RingPlace<Shared::kStages> place_;
  int run_;
};

}  // namespace kv::cuda::sm90
