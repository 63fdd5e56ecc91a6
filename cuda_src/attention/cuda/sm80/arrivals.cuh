// Counts the splits of a sequence that have been stored, so that the CTA with the last can merge them.
//
// Scratch memory starts out as anything, and a launch to clear it would cost more than the merge. So a count
// is valid only under a tag of 55 random bits, which the first split sets. Each launch has a tag of its own,
// so nothing that an earlier one left can count, however that one ended.
//
// A graph's replays all have the same parameters. There the tag also holds the number of the replay, which
// the CTAs read from a counter to which each launch adds exactly 2^32.
#pragma once

#include "attention/cuda/params.cuh"

namespace kv::cuda {

class Arrivals {
 public:
  // Every CTA of the launch must make one.
  __device__ __forceinline__ explicit Arrivals(const Workspace& workspace) : workspace_(workspace) {
    if (threadIdx.x == 0 && workspace.replays)
      ticket_ = atomicAdd(workspace.replays, blockIdx.x ? 1 : (1ull << 32) - (gridDim.x - 1));
  }

  // Before the stores, which then hide this load.
  __device__ __forceinline__ void open(int index) {
    word_ = workspace_.arrivals + index;
    if (threadIdx.x == 0) seen_ = __ldcg(word_);
  }

  // The whole CTA calls this after its stores. If it is the last, it can then read all splits.
  __device__ __forceinline__ bool is_last(int num_splits) const {
    const uint64_t tag = workspace_.tag ^ (ticket_ & 0xffffffff00000000);
    if (threadIdx.x == 0 && (seen_ & ~kArrivalCountMask) != tag) atomicCAS(word_, seen_, tag);
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
      uint64_t before;
      asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(word_) : "memory");
      last = (before & kArrivalCountMask) == num_splits - 1;
    }
    return __syncthreads_or(last);
  }

 private:
  const Workspace& workspace_;
  unsigned long long* word_ = nullptr;
  uint64_t seen_ = 0, ticket_ = 0;
};

}  // namespace kv::cuda
