// Finds keys through a block table or a list of slots, and copies them to shared memory.
#pragma once

#include "attention/cuda/latent/shares.cuh"
#include "device/ptx_cache.cuh"

namespace kv::cuda::latent {

constexpr int kKeyLanes = 8;  // copy one key together, so that each request is 128 bytes
constexpr int kAbsent = -1;

// The address of the table's entry for a key.
__device__ __forceinline__ const char* entry_of(const Params& params, const char* table_row, int key) {
  return table_row + params.entry_keys.quotient(key) * params.problem.table.strides[2];
}

// The entry if it names a block or a slot; else kAbsent.
__device__ __forceinline__ int checked_id(const Params& params, int64_t entry) {
  return params.faults.checked(params.id_fault, entry, params.id_limit);
}

template <LatentFormat kFormat>
class KeySource {
 public:
  static constexpr LatentLayout kLayout = layout_of(kFormat);
  static constexpr int kBodyBytes = kLayout.body_bytes(), kTailBytes = kLayout.tail_bytes();
  static constexpr int kScaleWords = kLayout.scale_words;
  static constexpr int kBodyTurns = ceil_div(kBodyBytes, 16 * kKeyLanes);

  __device__ __forceinline__ KeySource(const Params& params, int kv_head, int key, int id)
      : params_(params), head_(kv_head), is_present_(id != kAbsent) {
    uint32_t rest = params.problem.has_slots ? max(id, 0) : key;
    token_ = params.problem.block_size.take_digit(rest);
    block_ = params.problem.has_slots ? rest : max(id, 0);
  }

  // Whether a lane has a chunk of the body in this turn, and one of the tail.
  static __device__ __forceinline__ bool has_body(int turn, int lane) {
    return (turn + 1) * kKeyLanes * 16 <= kBodyBytes || (turn * kKeyLanes + lane) * 16 < kBodyBytes;
  }
  static __device__ __forceinline__ bool has_tail(int lane) {
    return kKeyLanes * 16 <= kTailBytes || lane * 16 < kTailBytes;
  }

  // Starts the copies of one of the key's lanes, whose chunks of the body lie `turn_bytes` apart in shared
  // memory. An absent key arrives as zeros, since 0 * NaN is NaN; so do the numbers that a narrow one lacks.
  __device__ __forceinline__ void copy_body(int lane, uint32_t body_to, int turn_bytes, uint32_t scale_to,
                                            uint64_t policy) const {
    const char* body = params_.body.at(block_, token_, head_) + lane * 16;
    const int chunks = is_present_ ? params_.body_chunks - lane : 0;
#pragma unroll
    for (int turn = 0; turn < kBodyTurns; ++turn) {
      if (has_body(turn, lane)) {
        cp_async_16(body_to + turn * turn_bytes, body + turn * kKeyLanes * 16,
                    kScaleWords ? is_present_ : turn * kKeyLanes < chunks, policy);
      }
    }
    if (lane < kScaleWords)
      cp_async_word<4>(scale_to, params_.scales.at(block_, token_, head_) + lane * 4, is_present_);
  }

  __device__ __forceinline__ void copy_tail(int lane, uint32_t to, uint64_t policy) const {
    if (!has_tail(lane)) return;
    cp_async_16(to, params_.tail.at(block_, token_, head_) + lane * 16,
                is_present_ && (kScaleWords || lane < params_.tail_chunks), policy);
  }

  __device__ __forceinline__ void prefetch() const {
    if (!is_present_) return;
    prefetch_bulk_to_l2(params_.body.at(block_, token_, head_), params_.body_chunks * 16);
    if (params_.tail_chunks) prefetch_bulk_to_l2(params_.tail.at(block_, token_, head_), params_.tail_chunks * 16);
    if (kScaleWords) prefetch_to_l2(params_.scales.at(block_, token_, head_));
  }

 private:
  const Params& params_;
  int head_, block_, token_;
  bool is_present_;
};

// The scale of a record's group, from the word that has it. The least e8m0 reads as 0, and NaN as infinity.
template <LatentFormat kFormat>
__device__ __forceinline__ float group_scale(uint32_t word, int group) {
  return float_of(kFormat == kV4Records ? __byte_perm(word, 0, 0x4440 + group % 4) << 23 : word);
}

}  // namespace kv::cuda::latent
