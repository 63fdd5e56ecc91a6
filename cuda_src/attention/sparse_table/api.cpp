#include "attention/sparse_table/api.h"

#include "attention/sparse_table/cpu.h"
#include "attention/sparse_table/cuda.h"
#include "core/explanation.h"
#include "indices/api.h"
#include "runtime/device.h"

namespace kv {
namespace {

const Route kCpuRoute("cpu sparse table");

}  // namespace

void sparse_block_table(SparseJob& job, Launch& launch) {
  check_host_inputs(job, launch.op);
  if (job.lens.size() == 0) return;
  if (launch.device == kHost) {
    if (!explain_route(launch, kCpuRoute)) cpu::sparse_block_table(job);
    return;
  }
  explain_route(launch, kKernelRoute);
  cuda::DeviceScope scope(launch);
  job.block_table = kernel_indices(launch, job.block_table, "block_table");
  job.seq_lens = kernel_indices(launch, job.seq_lens, "seq_lens");
  job.indices = kernel_indices(launch, job.indices, "indices");
  if (job.has_offsets) job.offsets = kernel_indices(launch, job.offsets, "offsets");
  cuda::sparse_block_table(job, launch);
}

}  // namespace kv
