#include "rotary/api.h"

#include <memory>

#include "copy/api.h"
#include "core/explanation.h"
#include "indices/api.h"
#include "rotary/cpu.h"
#include "rotary/cuda/launch.h"
#include "runtime/device.h"

namespace kv {
namespace {

const Route kCpuRoute("cpu rotate"), kFusedRoute("fused write"), kRotateFirstRoute("rotate, then write");

size_t key_bytes(const RotateJob& job) {
  const View keys = joined_keys(job, nullptr);
  return keys.size() * keys.itemsize;
}

// The query comes last, so that an error of write_tokens leaves it as it was.
template <class Rotate>
void rotate_then_write(const RotateJob& job, Launch& launch, void* scratch, Rotate rotate) {
  const View keys = joined_keys(job, scratch);
  if (keys.size()) rotate(job.key, keys);
  write_tokens(launch, *job.cache, job.layer, keys, job.value, job.slots);
  if (job.has_query()) rotate(job.query, job.out);
}

}  // namespace

size_t rotate_scratch_bytes(const RotateJob& job, const Launch& launch) {
  return launch.device != kHost && cuda::fused_write_needs(job) ? key_bytes(job) : 0;
}

void rotate_and_write(RotateJob& job, Launch& launch) {
  std::vector<int32_t> positions;
  if (job.positions.device == kHost) {
    positions.resize(job.num_tokens());
    check_indices(launch.op, "positions", job.positions, IndexRule::ids(kBadPosition, job.cos_sin.shape[0]),
                  positions.data());
  }
  if (job.num_tokens() == 0) return;
  if (launch.device == kHost) {
    const bool explained = explain_route(launch, kCpuRoute);
    const std::unique_ptr<char[]> scratch(explained ? nullptr : new char[key_bytes(job)]);
    return rotate_then_write(job, launch, explained ? placeholder_address() : scratch.get(),
                             [&](const Heads& heads, const View& dst) {
                               if (!explained) cpu::rotate(job, heads, positions, dst);
                             });
  }

  const char* lacking = cuda::fused_write_needs(job);
  explain_route(launch, lacking ? kRotateFirstRoute : kFusedRoute);
  cuda::DeviceScope scope(launch);
  job.positions = kernel_indices(launch, job.positions, "positions");
  if (lacking) {
    explain_reason(launch, "the fused write needs ", lacking);
    return rotate_then_write(job, launch, job.scratch, [&](const Heads& heads, const View& dst) {
      cuda::rotate(job, heads, dst, launch);
    });
  }
  if (job.slots.device == kHost)
    check_indices(launch.op, "slots", job.slots, IndexRule::ids(kBadSlot, job.cache->num_slots()));
  job.slots = kernel_indices(launch, job.slots, "slots");
  cuda::fused_write(job, launch);
}

}  // namespace kv
