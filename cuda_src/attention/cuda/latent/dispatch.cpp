#include "attention/cuda/latent/dispatch.h"

namespace kv {

LatentPlan plan_latent(const AttentionCall&, GpuShape) {
  return {"a block table and heads of up to 256 numbers"};
}

void cuda::latent_attention(const AttentionCall&, const LatentPlan&, void*, Launch&) {}

}  // namespace kv
