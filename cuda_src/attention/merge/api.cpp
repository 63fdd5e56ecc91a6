#include "attention/merge/api.h"

#include "attention/merge/cpu.h"
#include "attention/merge/cuda.h"
#include "runtime/device.h"

namespace kv {

void merge_attention(const MergeCall& call, Launch& launch) {
  if (call.lse.size() == 0) return;
  MergePlan plan = plan_merge(call);
  if (launch.device == kHost) return cpu::merge_attention(plan);
  cuda::DeviceScope scope(launch);
  cuda::merge_attention(plan, launch);
}

}  // namespace kv
