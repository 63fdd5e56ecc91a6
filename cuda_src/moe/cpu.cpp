#include "moe/cpu.h"

#include <algorithm>
#include <utility>

#include "core/row_convert.h"
#include "runtime/threads.h"

namespace kv::cpu {
namespace {

// The least work that is worth waking a thread for.
constexpr int64_t kGrainRoutes = 1 << 15;
constexpr int64_t kGrainBytes = 1 << 17;

// Columns summed at a time: two float32 buffers of this size stay in the L1 cache.
constexpr int64_t kSumColumns = 2048;

int64_t grain_for(int64_t item_bytes) { return ceil_div(kGrainBytes, std::max<int64_t>(item_bytes, 1)); }

template <int kBytes>
void copy_elements(char* dst, const char* src, const RowRuns& runs) {
  for (int64_t i = 0; i < runs.count; ++i) {
    memcpy(dst + i * runs.dst_stride, src + i * runs.src_stride, kBytes ? kBytes : runs.bytes);
  }
}

void copy_row(char* dst, const char* src, const RowRuns& runs) {
  switch (runs.bytes) {
    case 1: return copy_elements<1>(dst, src, runs);
    case 2: return copy_elements<2>(dst, src, runs);
    case 4: return copy_elements<4>(dst, src, runs);
    default: return copy_elements<0>(dst, src, runs);
  }
}

// Calls visit(row) for each row of padding.
template <class Visit>
void for_each_padding_row(const std::vector<int32_t>& row_tokens, int64_t grain, Visit visit) {
  if (std::find(row_tokens.begin(), row_tokens.end(), -1) == row_tokens.end()) return;
  parallel_for(row_tokens.size(), grain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      if (row_tokens[row] < 0) visit(row);
    }
  });
}

void zero_row(char* dst, const RowRuns& runs) {
  for (int64_t i = 0; i < runs.count; ++i) memset(dst + i * runs.dst_stride, 0, runs.bytes);
}

// From a contiguous buffer into a row of an array.
RowRuns runs_into(const View& dst) {
  View buffer = dst;
  buffer.make_contiguous();
  return row_runs(buffer, dst);
}

KV_VECTORISED void add_weighted(float* sums, const float* values, float weight, int64_t count) {
  for (int64_t i = 0; i < count; ++i) sums[i] += weight * values[i];
}

}  // namespace

// A counting sort. Each tile of consecutive routes has a counter for each expert, which becomes the next
// row that the tile gives to that expert.
void moe_prepare(const PrepareJob& job, const std::vector<int32_t>& experts) {
  const RoutingWriter writer(job);
  const int64_t routes = job.num_routes(), topk = job.topk_ids.shape[1], num_experts = job.num_experts;
  const int64_t tiles = std::clamp<int64_t>(routes / std::max(kGrainRoutes, num_experts), 1, num_threads());
  std::vector<uint32_t> counters(tiles * num_experts);
  auto for_each_route = [&](auto visit) {
    parallel_for(tiles, 1, [&](int64_t begin, int64_t end) {
      for (int64_t tile = begin; tile < end; ++tile) {
        for (int64_t route = routes * tile / tiles, stop = routes * (tile + 1) / tiles; route < stop;
             ++route) {
          visit(route, experts[route], &counters[tile * num_experts]);
        }
      }
    });
  };

  for_each_route([](int64_t, int32_t expert, uint32_t* counts) {
    if (expert >= 0) ++counts[expert];
  });

  uint32_t row = 0, scale_row = 0;
  for (int expert = 0; expert < num_experts; ++expert) {
    writer.write_offsets(expert, row, scale_row);
    const uint32_t first_row = row;
    for (int64_t tile = 0; tile < tiles; ++tile)
      row += std::exchange(counters[tile * num_experts + expert], row);
    const uint32_t count = row - first_row;
    writer.write_count(expert, count);
    scale_row += writer.blockscaled(count);
    for (uint32_t end = first_row + writer.aligned(count); row < end; ++row) writer.write_empty_row(row);
  }
  writer.write_offsets(int(num_experts), row, scale_row);
  for (; row < job.num_rows(); ++row) writer.write_empty_row(row);

  const FastDivmod by_topk = FastDivmod::of(uint32_t(std::max<int64_t>(topk, 1)));
  for_each_route([&](int64_t route, int32_t expert, uint32_t* next_rows) {
    uint32_t token = uint32_t(route), choice = by_topk.take_digit(token);
    int32_t place = expert < 0 ? -1 : int32_t(next_rows[expert]++);
    writer.output_permutation.store(place, token, choice);
    if (place >= 0) writer.write_row(place, int32_t(route), token, expert);
  });
}

void moe_dispatch(const DispatchJob& job, const std::vector<int32_t>& route_rows,
                  const std::vector<int32_t>& row_tokens) {
  const View &x = job.x, &rows = job.rows;
  const RowRuns runs = row_runs(x, rows);
  const int64_t topk = job.output_permutation.shape[1], grain = grain_for(runs.count * runs.bytes);
  parallel_for(route_rows.size(), grain, [&](int64_t begin, int64_t end) {
    for (int64_t route = begin; route < end; ++route) {
      if (route_rows[route] < 0) continue;
      copy_row(rows.data + route_rows[route] * rows.strides[0], x.data + route / topk * x.strides[0], runs);
    }
  });
  for_each_padding_row(row_tokens, grain,
                       [&](int64_t row) { zero_row(rows.data + row * rows.strides[0], runs); });
}

void moe_dispatch_scaled(const ScaledDispatchJob& job, const std::vector<int32_t>& route_rows,
                         const std::vector<int32_t>& row_tokens) {
  const View &x = job.x, &rows = job.rows, &scales = job.scales;
  const RowRuns number_runs = runs_into(rows), scale_runs = runs_into(scales);
  const int64_t topk = job.output_permutation.shape[1], width = x.shape[1], size = job.scale_group;
  parallel_for(x.shape[0], grain_for(width * (x.itemsize + topk)), [&](int64_t begin, int64_t end) {
    std::vector<float> values(size), token_scales(width / size);
    std::vector<char> numbers(width);
    for (int64_t token = begin; token < end; ++token) {
      for (int64_t first = 0; first < width; first += size) {
        const char* source = x.data + token * x.strides[0] + first * x.strides[1];
        decode_row(source, x.strides[1], x.dtype, 1, values.data(), size);
        const float scale = job.rule.scale_for(largest_finite(values.data(), size), rows.dtype);
        encode_row(values.data(), scale, &numbers[first], 1, rows.dtype, size);
        token_scales[first / size] = scale;
      }
      for (int64_t choice = 0; choice < topk; ++choice) {
        const int64_t row = route_rows[token * topk + choice];
        if (row < 0) continue;
        copy_row(rows.data + row * rows.strides[0], numbers.data(), number_runs);
        copy_row(scales.data + row * scales.strides[0], reinterpret_cast<char*>(token_scales.data()),
                 scale_runs);
      }
    }
  });
  for_each_padding_row(row_tokens, grain_for(width), [&](int64_t row) {
    zero_row(rows.data + row * rows.strides[0], number_runs);
    zero_row(scales.data + row * scales.strides[0], scale_runs);
  });
}

void moe_combine(const CombineJob& job, const std::vector<int32_t>& route_rows) {
  const View &rows = job.rows, &weights = job.weights, &y = job.y;
  const int64_t topk = job.output_permutation.shape[1], width = y.shape[1];
  const int64_t chunks = ceil_div(width, kSumColumns);
  const int64_t grain = grain_for(topk * std::min(width, kSumColumns) * rows.itemsize);
  parallel_for(y.shape[0] * chunks, grain, [&](int64_t begin, int64_t end) {
    float sums[kSumColumns], values[kSumColumns];
    for (int64_t item = begin; item < end; ++item) {
      const int64_t token = item / chunks, column = item % chunks * kSumColumns;
      const int64_t count = std::min(kSumColumns, width - column);
      std::fill_n(sums, count, 0.f);
      for (int64_t choice = 0; choice < topk; ++choice) {
        const int64_t row = route_rows[token * topk + choice];
        if (row < 0) continue;
        float weight = 1;
        if (job.has_weights) {
          weight = load_weight(weights.data + token * weights.strides[0] + choice * weights.strides[1],
                               weights.dtype);
        }
        const char* first = rows.data + row * rows.strides[0] + column * rows.strides[1];
        decode_row(first, rows.strides[1], rows.dtype, 1, values, count);
        add_weighted(sums, values, weight, count);
      }
      encode_row(sums, 1, y.data + token * y.strides[0] + column * y.strides[1], y.strides[1], y.dtype,
                 count);
    }
  });
}

}  // namespace kv::cpu
