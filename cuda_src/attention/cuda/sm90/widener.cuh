// Turns the 8-bit numbers of a stage into float16, in place.
#pragma once

#include "attention/cuda/sm90/params.cuh"
#include "device/widen.cuh"

namespace kv::cuda::sm90 {

constexpr int kWideningWarps = 3;

// The panel that holds 128 dims of 8-bit numbers: the last of the two that they then fill.
constexpr __host__ __device__ int raw_panel(int index, int panels) {
  return 2 * index + 1 < panels ? 2 * index + 1 : panels - 1;
}

// The warps take runs of rows in turn. In each step of a run, a lane widens 16 dims of one row. The lanes of
// one access have rows that the swizzle keeps in different banks both before and after.
template <class Shared>
class Widener {
 public:
  __device__ __forceinline__ Widener(const Params& params, Shared& shared, int warp)
      : params_(params), shared_(shared), run_(warp) {}

  __device__ __forceinline__ void run(const Item& item) {
    with_byte_format(params_.format.dtype, [&](auto format) {
#pragma unroll 1
      for (int tiles = item.num_tiles(Shared::kKeys); tiles > 0; --tiles, place_.advance()) {
        if constexpr (Shared::kKeyDim == Shared::kValueDim) {
#pragma unroll 1
          for (int part = 0; part < 2; ++part) widen_tile<format.value, Shared::kKeyDim>(part);
        } else {
          widen_tile<format.value, Shared::kKeyDim>(0);
          widen_tile<format.value, Shared::kValueDim>(1);
        }
      }
    });
  }

 private:
  // A run has 16 rows of heads under 128 dims, and otherwise 8 rows of 128 or 192 dims.
  template <int kDim>
  struct Runs {
    static constexpr int kRows = kDim < 128 ? 16 : 8, kDims = kDim <= 192 ? kDim : 128;
    static constexpr int kSteps = kRows * kDims / 512, kPanels = ceil_div(kDims, 64);
    static constexpr int kDown = Shared::kKeys / kRows, kCount = kDown * (kDim / kDims);

    // Bytes into the tile.
    static __device__ __forceinline__ int start(unsigned run) {
      if (kCount == kDown) return run * kRows * kSwizzleBytes;
      return run % kDown * kRows * kSwizzleBytes + run / kDown * kPanels * Shared::kPanelBytes;
    }
  };

  // Bytes into a run: where a lane finds its 16 numbers, and where the first 8 go.
  struct Step {
    int from, to;
  };

  template <int kDim>
  static __device__ __forceinline__ Step step_of(int step, int lane) {
    int row = lane / 8 ^ (lane & 4 ? 5 : 0), sixteenth = lane % 4, panel = step, rows_before = 0;
    if (kDim < 128) panel = 0, rows_before = 8 * step;
    if (kDim == 96 && step == 2) {
      // The last 32 dims of all 16 rows.
      row = (lane / 16 * 8) | (lane / 8 % 2 ^ (lane & 2 ? 5 : 0) ^ (lane & 4 ? 3 : 0));
      sixteenth = lane % 2, panel = 1, rows_before = 0;
    }
    auto chunk = [&](int panel, int index) {
      return panel * Shared::kPanelBytes + (rows_before + row) * kSwizzleBytes + (index ^ row % 8) * 16;
    };
    return {chunk(raw_panel(panel / 2, Runs<kDim>::kPanels), panel % 2 * 4 + sixteenth),
            chunk(panel, 2 * sixteenth)};
  }

  template <DType kFormat>
  static __device__ __forceinline__ uint4 widen(uint32_t first, uint32_t second) {
    const uint2 low = widen_bytes<kFormat, false>(first), high = widen_bytes<kFormat, false>(second);
    return {low.x, low.y, high.x, high.y};
  }

  template <DType kFormat, int kDim>
  __device__ __forceinline__ void widen_tile(int part) {
    using Run = Runs<kDim>;
    static_assert(Run::kCount >= kWideningWarps);
    // From lane_id() the addresses are worked out each time. There are no registers to keep them in.
    const int lane = lane_id() & 31;
    StageBarriers& barriers = shared_.barriers[part][place_.stage];
    char* tile = shared_.tile(part, place_.stage);
    auto chunk = [&](int run, int offset) -> uint4& {
      return *reinterpret_cast<uint4*>(tile + Run::start(run) + offset);
    };
    barriers.landed.wait(place_.parity);
    uint4 bytes[Run::kSteps];
#pragma unroll
    for (int step = 0; step < Run::kSteps; ++step) bytes[step] = chunk(run_, step_of<kDim>(step, lane).from);

    // Each run's bytes are loaded while the one before it is widened.
#pragma unroll 1
    for (; run_ < Run::kCount; run_ += kWideningWarps) {
      __syncwarp();
#pragma unroll
      for (int step = 0; step < Run::kSteps; ++step) {
        const Step own = step_of<kDim>(step, lane);
        const uint4 low = widen<kFormat>(bytes[step].x, bytes[step].y),
                    high = widen<kFormat>(bytes[step].z, bytes[step].w);
        if (run_ + kWideningWarps < Run::kCount) bytes[step] = chunk(run_ + kWideningWarps, own.from);
        chunk(run_, own.to) = low;
        chunk(run_, own.to ^ 16) = high;
      }
    }
    run_ -= Run::kCount;
    fence_proxy_async();
    __syncwarp();
    barriers.full.arrive_if(lane == 0, 1);
  }

  const Params& params_;
  Shared& shared_;
  RingPlace<Shared::kStages> place_;
  int run_;
};

}  // namespace kv::cuda::sm90
