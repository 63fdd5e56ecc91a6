#include "attention/merge/cpu.h"

#include <algorithm>

#include "core/row_convert.h"
#include "runtime/threads.h"

namespace kv::cpu {
namespace {

constexpr int64_t kTaskNumbers = 1 << 15;

}  // namespace

void merge_attention(const MergePlan& plan) {
  const MergeShape& shape = plan.shape;
  int64_t grain = 1 + kTaskNumbers / ((shape.dim + 1) * (shape.num_partials + 1));
  parallel_for(shape.num_rows, grain, [&](int64_t begin, int64_t end) {
    std::vector<float> acc(shape.dim), weighted(shape.dim);
    for (int64_t row = begin; row < end; ++row) {
      auto row_of = [&](int entry) { return shape.row_of(plan.table.data(), entry, uint32_t(row)); };
      SoftmaxState<NaturalExp> state;
      for (int partial = 1; partial <= shape.num_partials; ++partial) {
        float lse = load_number(row_of(partial).lse, kFloat32);
        if (!is_empty_row(lse)) state.row_max = std::max(state.row_max, lse);
      }
      std::fill(acc.begin(), acc.end(), 0.f);
      for (int partial = 1; partial <= shape.num_partials; ++partial) {
        MergeRow from = row_of(partial);
        float lse = load_number(from.lse, kFloat32);
        if (is_empty_row(lse)) continue;
        float weight = state.add(lse);
        decode_row(from.out, from.dim_bytes, shape.dtype, weight, weighted.data(), shape.dim);
        for (int64_t dim = 0; dim < shape.dim; ++dim) acc[dim] += weighted[dim];
      }
      MergeRow to = row_of(0);
      encode_row(acc.data(), state.row_sum == 0 ? 1 : state.row_sum, to.out, to.dim_bytes, shape.dtype,
                 shape.dim);
      store_number(to.lse, kFloat32, state.row_max + std::log(state.row_sum));
    }
  });
}

}  // namespace kv::cpu
