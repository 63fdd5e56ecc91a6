// How the kernels that dispatch find the rows of padding. They have extra CTAs, each of which scans a few
// rows.
#pragma once

#include "device/warp.cuh"
#include "moe/plan.h"

namespace kv::cuda {

// Rows that a CTA scans: few where there is room for much padding, a warp's worth otherwise.
constexpr int kPaddedScanRows = 4;
constexpr int kDenseScanRows = 32;

struct PaddingScan {
  IndexArray<1> input_permutation, rows_in_use;
  uint32_t tokens, num_rows, scan_rows;

  static PaddingScan of(const DispatchJob& job) {
    const int64_t rows = job.rows.shape[0];
    IndexArray<1> last_offset(job.expert_offsets);
    last_offset.data = last_offset.at(job.expert_offsets.shape[0] - 1);
    return {IndexArray<1>(job.input_permutation), last_offset, uint32_t(job.x.shape[0]), uint32_t(rows),
            uint32_t(rows > job.output_permutation.size() ? kPaddedScanRows : kDenseScanRows)};
  }

  int64_t num_ctas() const { return ceil_div<int64_t>(num_rows, scan_rows); }

  // Each warp finds the padding among the CTA's rows, and all its lanes call visit(row) for each.
  template <class Visit>
  __device__ __forceinline__ void for_each_row(uint32_t cta, uint32_t lane, const FaultSink& faults,
                                               Visit visit) const {
    const uint32_t first_row = cta * scan_rows;
    const bool scans = lane < scan_rows && first_row + lane < num_rows;
    FetchedIndex fetched;
    if (scans) input_permutation.fetch(fetched, first_row + lane);
    const int64_t used = faults.clamped(kBadOffset, rows_in_use.load(0), 0, num_rows);
    const int64_t token = input_permutation.value_of(fetched);
    const bool is_padding = scans && first_row + lane < used && faults.checked(kBadToken, token, tokens) < 0;
    for (unsigned left = __ballot_sync(kAllLanes, is_padding); left; left &= left - 1)
      visit(first_row + __ffs(left) - 1);
  }
};

}  // namespace kv::cuda
