// What the latent kernels are given, and the launchers that their files define.
#pragma once

#include "attention/cuda/latent/config.h"
#include "attention/cuda/params.cuh"
#include "runtime/tensor_map.h"

namespace kv::cuda::latent {

using namespace kv::latent;

enum KeyPart : int { kBody, kTail, kScales };

// One part of the keys. With short strides, an address takes two instructions.
struct KeyRows {
  const char* data;
  int block_bytes, token_bytes;
  int64_t head_bytes;

  __device__ __forceinline__ const char* at(int block, int token, int head) const {
    return data + head * head_bytes + int64_t(block) * block_bytes + int64_t(token) * token_bytes;
  }
};

struct Params : PassParams {
  WorkPlan work;
  MergeRecord* records;          // one for each partial; null if no entry is split
  KeyRows rows[3];               // for each KeyPart
  int body_chunks, tail_chunks;  // of 16 bytes
  FastDivmod entry_keys;         // that an entry of the table stands for
  int64_t id_limit;              // of those entries
  FaultKind id_fault;
  float uniform_scale;
  bool has_head_scales;  // in rows[kScales]
  bool evicts_first;     // no other CTA wants the keys, so they may leave L2 first

  __device__ __forceinline__ float head_scale(int head) const {
    return has_head_scales ? *reinterpret_cast<const float*>(rows[kScales].at(0, 0, head)) : uniform_scale;
  }
};

// With `box_keys`, TMA loads the tiles that are whole, in boxes of that many keys.
struct ManyRowsParams : Params {
  int box_keys;
  TensorMap boxes;
};

template <LatentFormat kFormat>
void launch_few_rows(const Launch& launch, const Params& params, int teams);

template <LatentFormat kFormat>
void launch_many_rows(const Launch& launch, const ManyRowsParams& params);

}  // namespace kv::cuda::latent
