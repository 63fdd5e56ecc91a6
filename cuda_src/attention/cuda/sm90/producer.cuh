// The producer warpgroup: two warps have TMA load the keys and the values. If those have 8 bits, one warp
// loads both, and three widen them (widener.cuh).
#pragma once

#include "attention/cuda/sm90/masks.cuh"
#include "attention/cuda/sm90/widener.cuh"

namespace kv::cuda::sm90 {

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
    const int length = item.tile.length, sequence = item.tile.sequence;
    auto look_up = [&](int key) {
      FetchedIndex id;
      if (lane < kLookupTiles * kBoxes && key < keys.end)
        problem.table.fetch(id, head, sequence, problem.block_size.quotient(key));
      return id;
    };
    if (keys.size() <= 0) return;
    // Keys and values that no other item reads leave L2 first, which spares it the writing back of other
    // data.
    const bool is_read_once = item.tile.num_queries * int(problem.group.value) <= Shared::kRows;
    policy_ = l2_policy(warp_uniform(is_read_once));
    int key = item.first_key() + lane * kBoxKeys, blocks, looked_up = 0;
    FetchedIndex next_ids = look_up(key);
#pragma unroll 1
    for (int tiles = warp_uniform(item.num_tiles(Shared::kKeys)); tiles > 0;
         --tiles, --looked_up, key += Shared::kKeys, place_.advance()) {
      if (looked_up == 0) {
        blocks = params_.faults.checked(kBadBlockId, problem.table.value_of(next_ids), problem.num_blocks);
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

      // All SMs start at once, and would fill their rings from memory together. Products can start sooner if
      // the first tiles have it to themselves.
      if (rarely(is_starting_) && item.tile.num_rows > kWarpgroupRows) arrival(!loads_keys_).wait(0);
      is_starting_ = false;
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
      from.x = index * (kBytes ? 128 : 64) + (kPart ? first_value_dim<Shared>() : 0);
      tma_load_4d(to + panel * Shared::kPanelBytes, &map, from, arrival(kPart), policy_);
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
  uint64_t policy_;
  bool is_starting_ = true;
};

}  // namespace kv::cuda::sm90
