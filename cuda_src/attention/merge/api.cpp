#include "attention/merge/api.h"

#include "attention/merge/cpu.h"
#include "attention/merge/cuda.h"
#include "core/explanation.h"
#include "runtime/device.h"

namespace kv {
namespace {

const Route kCpuRoute("cpu merge");

}  // namespace

void merge_attention(const MergeCall& call, Launch& launch) {
  if (call.lse.size() == 0) return;
  MergePlan plan = plan_merge(call);
  if (launch.device == kHost) {
    if (!explain_route(launch, kCpuRoute)) cpu::merge_attention(plan);
    return;
  }
  explain_route(launch, kKernelRoute);
  cuda::DeviceScope scope(launch);
  cuda::merge_attention(plan, launch);
}

}  // namespace kv
