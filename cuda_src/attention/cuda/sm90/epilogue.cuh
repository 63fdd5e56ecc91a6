// How a consumer warp ends its 16 rows of an item: as results, or as a partial that is then merged.
//
// Usually the last split to arrive merges them all. But where each worker has just one piece and an item has
// many, that would leave one SM reading while the others idle. The splits then wait for each other, and each
// merges a slice of the dims. Nothing ensures that they all run at once, so a split soon gives up waiting,
// and marks the count. If the last finds it marked, it merges every slice.
#pragma once

#include "attention/cuda/arrivals.cuh"
#include "attention/cuda/sm90/sums.cuh"

namespace kv::cuda::sm90 {

// The count of the splits of this warp's rows, which are among the item's from 64 * part on.
__device__ __forceinline__ int arrival_of(const Item& item, int part) {
  return item.base_partial * kMaxConsumerWarps + 4 * part + threadIdx.x / 32 % 4;
}

template <DType kType, class Shared>
class Epilogue {
  static constexpr int kSteps = Shared::kValueDim / 8;

 public:
  __device__ __forceinline__ Epilogue(const Params& params, const Shared& shared, const Item& item, int part)
      : params_(params),
        shared_(shared),
        item_(item),
        part_(part),
        rows_(AttentionProblem::narrow(item.tile, part * kWarpgroupRows, kWarpgroupRows)),
        split_(warp_uniform(item.split)),
        num_splits_(warp_uniform(item.num_splits)) {}

  __device__ __forceinline__ void run(RowState (&states)[2], float (&acc)[kSteps][4]) {
    if (warp_uniform(own_row(0)) >= rows_.num_rows) return;
    WarpSums<kType, kSteps> sums(params_, states, acc);
    if (num_splits_ > 1) {
      const bool in_slices = warp_uniform(shared_.has_one_piece) && num_splits_ >= kLeastSlicedSplits;
      if (is_first_lane()) arrival_.open(params_.workspace, arrival_of(item_, part_));

      // The first split ends a share, and the others start theirs. So it often finds them all stored.
      if (split_ > 0 || in_slices ||
          !__all_sync(kAllLanes, arrivals() == shared_.arrival_tag + num_splits_ - 1)) {
        sums.store(partial(split_ > 0 || in_slices ? split_ : params_.first_partial_offset));
        arrival_.claim(shared_.arrival_tag);
        const int before = by_first_lane([&] { return arrival_.arrive(); });
        if (in_slices) return merge_slices(before);
        if (before != num_splits_ - 1) return;
      }
      if (split_ > 0) sums.load(partial(params_.first_partial_offset));
      sums.template join<kWholeBatch>(partial(1), num_splits_ - 1);
    }
    sums.store_results(rows_, first_value_dim<Shared>());
  }

 private:
  static constexpr int kSliceSteps = kSteps > 16 ? 4 : 2, kSlices = kSteps / kSliceSteps;
  static constexpr int kLeastSlicedSplits = 4;
  // The splits whose loads are in flight together: as many as the registers hold.
  static constexpr int kWholeBatch = kSteps == 8 || kSteps == 16 ? 2 : 1,
                       kSliceBatch = kSliceSteps > 2 ? 6 : 8;
  static constexpr int kMostPolls = 32;  // of about 0.4 us each
  static constexpr int kGaveUp = kMaxWorkers + 1;

  static __device__ __forceinline__ bool is_first_lane() { return threadIdx.x % 32 == 0; }

  // An atomic step that stands for the whole warp, in the order of memory too.
  template <class Step>
  static __device__ __forceinline__ int by_first_lane(Step step) {
    __syncwarp();
    const int result = is_first_lane() ? step() : 0;
    __syncwarp();
    return warp_uniform(result);
  }

  __device__ __forceinline__ uint64_t arrivals() const {
    return acquire_arrivals(params_.workspace, arrival_of(item_, part_));
  }

  // This lane's place in the partial that lies `offset` past the item's base.
  __device__ __forceinline__ float4* partial(int offset) const {
    const int first_row = part_ * kWarpgroupRows + threadIdx.x % 128 / 32 * 16;
    return reinterpret_cast<float4*>(params_.workspace.row(item_.base_partial + offset, first_row)) +
           threadIdx.x % 32;
  }

  // False if it gave up before the last had come.
  __device__ __forceinline__ bool await_others() const {
#pragma unroll 1
    for (int poll = 0; poll < kMostPolls; ++poll) {
      if (__all_sync(kAllLanes, arrivals() % kGaveUp == num_splits_)) return true;
    }
    return by_first_lane([&] { return arrival_.mark(kGaveUp); }) % kGaveUp == num_splits_;
  }

  // `before` is the count that this split found.
  __device__ __forceinline__ void merge_slices(unsigned before) const {
    const bool is_last = before % kGaveUp == num_splits_ - 1, takes_all = is_last && before >= kGaveUp;
    if (!is_last && (split_ >= kSlices || !await_others())) return;
#pragma unroll 1
    for (int slice = takes_all ? 0 : split_; slice < kSlices; slice += takes_all ? 1 : num_splits_) {
      RowState states[2];
      float acc[kSliceSteps][4] = {};
      WarpSums<kType, kSliceSteps> sums(params_, states, acc, slice * kSliceSteps);
      sums.template join<kSliceBatch>(partial(0), num_splits_);
      sums.store_results(rows_, first_value_dim<Shared>());
    }
  }

  const Params& params_;
  const Shared& shared_;
  const Item& item_;
  const int part_;
  const RowTile rows_;
  const int split_, num_splits_;
  Arrival arrival_;
};

}  // namespace kv::cuda::sm90
