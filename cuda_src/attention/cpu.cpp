// A task is one tile of packed rows of one KV head, with all or one split of its keys. It widens a run of
// keys and values to float32 once, and all its rows use them from the first-level cache.
#include "attention/cpu.h"

#include <algorithm>

#include "core/row_convert.h"
#include "runtime/threads.h"

namespace kv::cpu {
namespace {

constexpr int kTileRows = 32;
constexpr int kTileKeys = 32;
constexpr int kRowGroup = 4;      // rows that share a load of a key or value
constexpr int kRunKeys = 8;       // short sums round less than one long one
constexpr int kWantedTasks = 64;  // fixed, so that the splits don't follow the number of threads
constexpr int kMinSplitKeys = 512;

constexpr int kLanes = 8;
typedef float Lanes __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

// Rows of float32, padded with zeros to whole pairs of vectors.
struct Matrix {
  int width;
  std::vector<float> numbers;

  Matrix(int64_t rows, int dim) : width(ceil_div(dim, 2 * kLanes) * 2 * kLanes), numbers(rows * width) {}
  float* operator[](int64_t row) { return numbers.data() + row * width; }
};

KV_HD Lanes* lanes_of(float* numbers) { return reinterpret_cast<Lanes*>(numbers); }

// products[row][key] for kRowGroup rows and an even number of keys.
KV_VECTORISED void multiply_keys(float* queries, float* keys, int width, int num_keys, double* products) {
  for (int key = 0; key < num_keys; key += 2) {
    Lanes acc[kRowGroup][2] = {};
    for (int dim = 0; dim < width; dim += kLanes) {
      Lanes first = *lanes_of(keys + key * width + dim), second = *lanes_of(keys + (key + 1) * width + dim);
#pragma GCC unroll 4
      for (int row = 0; row < kRowGroup; ++row) {
        Lanes q = *lanes_of(queries + row * width + dim);
        acc[row][0] += q * first;
        acc[row][1] += q * second;
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < 2 * kRowGroup; ++i) {
      Lanes x = acc[i / 2][i % 2];
      products[i / 2 * kTileKeys + key + i % 2] =
          (double(x[0] + x[4]) + double(x[2] + x[6])) + (double(x[1] + x[5]) + double(x[3] + x[7]));
    }
  }
}

// acc[row] = acc[row] * rescale[row] + weights[row] . values, for kRowGroup rows of `width`.
KV_VECTORISED void multiply_values(const float* weights, float* values, int value_step, int num_keys,
                                   const float* rescale, float* acc, int width) {
  for (int dim = 0; dim < width; dim += 2 * kLanes) {
    Lanes tile[2 * kRowGroup] = {};
    for (int first = 0; first < num_keys; first += kRunKeys) {
      Lanes run[2 * kRowGroup] = {};
      for (int key = first; key < std::min(first + kRunKeys, num_keys); ++key) {
        const Lanes* value = lanes_of(values + key * value_step + dim);
#pragma GCC unroll 8
        for (int i = 0; i < 2 * kRowGroup; ++i) run[i] += weights[i / 2 * kTileKeys + key] * value[i % 2];
      }
#pragma GCC unroll 8
      for (int i = 0; i < 2 * kRowGroup; ++i) tile[i] += run[i];
    }
#pragma GCC unroll 8
    for (int i = 0; i < 2 * kRowGroup; ++i) {
      Lanes* sum = lanes_of(acc + i / 2 * width + dim) + i % 2;
      *sum = *sum * rescale[i / 2] + tile[i];
    }
  }
}

// The softmax state of some rows.
struct PartialRows {
  Matrix acc;
  std::vector<SoftmaxState<Exp2, double, double>> states;

  PartialRows(int rows, int dim) : acc(rows, dim), states(rows) {}

  void add(PartialRows& other) {
    for (size_t row = 0; row < states.size(); ++row) {
      float rescale = states[row].raise_max(std::max(states[row].row_max, other.states[row].row_max));
      float weight = states[row].add(other.states[row]);
      for (int dim = 0; dim < acc.width; ++dim)
        acc[row][dim] = acc[row][dim] * rescale + other.acc[row][dim] * weight;
    }
  }
};

// One thread's buffers.
class Worker {
 public:
  // With one part, the values are the keys' first numbers.
  Worker(const AttentionProblem& problem, const CacheLayer& layer, const GroupedLayer& grouped, int num_parts)
      : problem_(problem),
        layer_(layer),
        grouped_(grouped),
        num_parts_(num_parts),
        queries_(kTileRows, problem.head_dim),
        parts_{{kTileKeys, problem.head_dim}, {num_parts == 2 ? kTileKeys : 0, problem.value_dim}} {}

  PartialRows attend(const RowTile& tile, KeyRange keys) {
    PartialRows state(ceil_div(tile.num_rows, kRowGroup) * kRowGroup, problem_.value_dim);
    for (int row = 0; row < tile.num_rows; ++row) {
      decode_row(problem_.q.at(problem_.index_of(tile, row)), problem_.q.dim_bytes, problem_.q_dtype, 1,
                 queries_[row], problem_.head_dim);
      if (problem_.has_slopes) slopes_[row] = problem_.slope_of(tile, row);
    }
    for (int first = keys.begin; first < keys.end; first += kTileKeys) {
      int count = gather(tile, {first, std::min(first + kTileKeys, keys.end)});
      for (int row = 0; row < tile.num_rows && count > 0; row += kRowGroup) add_keys(tile, row, count, state);
    }
    return state;
  }

 private:
  // Notes which of the keys from `first_key` on each row sees, and returns those that any row does.
  uint32_t find_seen(const RowTile& tile, int first_key) {
    static_assert(kTileKeys == 32);
    uint32_t by_any = 0;
    for (int row = 0; row < tile.num_rows; ++row)
      by_any |= seen_[row] = problem_.seen_by(tile, problem_.query_of(tile, row), first_key);
    first_key_ = first_key;
    return by_any;
  }

  // Widens the keys and values that are present and seen, one after another, and returns how many there are.
  int gather(const RowTile& tile, KeyRange keys) {
    int count = 0, blocks[kTileKeys], tokens[kTileKeys];
    const char* rows[2][kTileKeys];
    const uint32_t seen = find_seen(tile, keys.begin);
    for (int key = keys.begin; key < keys.end; ++key) {
      if (!(seen >> (key - keys.begin) & 1)) continue;
      const auto [block, token] = problem_.place_of_key(tile, key, SilentFaults{});
      if (block < 0) continue;
      for (int part = 0; part < num_parts_ && layer_.format.dtype != kJoined; ++part) {
        // Scattered rows are too short for the processor to see them coming.
        const char* row = rows[part][count] = layer_.parts[part].address(block, token, tile.kv_head, 0);
        int bytes = parts_[part].width * layer_.format.bits() / 8;
        for (int offset = 0; offset < bytes; offset += 64) __builtin_prefetch(row + offset);
      }
      positions_[count] = key;
      blocks[count] = block;
      tokens[count++] = token;
    }
    for (int i = 0; i < count; ++i) {
      for (int part = 0; part < num_parts_; ++part) {
        if (!layer_.format.is_basic()) {
          const HeadIndex row{0, uint32_t(blocks[i]), uint32_t(tokens[i]), uint32_t(tile.kv_head)};
          grouped_.for_each_span(part, part ? problem_.value_dim : problem_.head_dim,
                                 [&](const NumberView& view, int begin, int end) {
                                   read_numbers(view, row, 0, end - begin, parts_[part][i] + begin);
                                 });
          continue;
        }
        const PartView& view = layer_.parts[part];
        const Axis& dims = view.axes[kDim];
        float scale = layer_.scale_of(part, blocks[i], tokens[i], tile.kv_head), *to = parts_[part][i];
        if (dims.is_strided()) {
          decode_row(rows[part][i], dims.step.bytes, layer_.format.dtype, scale, to, dims.size);
          continue;
        }
        for (int64_t dim = 0, run = dims.step.entries ? 1 : dims.split; dim < dims.size; dim += run) {
          const char* from = view.address(blocks[i], tokens[i], tile.kv_head, dim);
          decode_row(from, dims.step.bytes, layer_.format.dtype, scale, to + dim, run);
        }
      }
    }
    return count;
  }

  void add_keys(const RowTile& tile, int first_row, int count, PartialRows& state) {
    double scores[kRowGroup][kTileKeys];
    float weights[kRowGroup][kTileKeys], rescale[kRowGroup] = {};
    multiply_keys(queries_[first_row], parts_[0][0], queries_.width, count + count % 2, scores[0]);
    for (int i = 0; i < kRowGroup; ++i) {
      int row = first_row + i;
      if (row >= tile.num_rows) {
        std::fill_n(weights[i], count, 0.f);
        continue;
      }
      const int position = problem_.position_of(tile, problem_.query_of(tile, row));
      double new_max = state.states[row].row_max;
      for (int key = 0; key < count; ++key) {
        double score = scores[i][key] * problem_.score_factor;
        if (problem_.cap_factor != 0) score = problem_.cap_factor * std::tanh(float(score));
        if (problem_.has_slopes) score -= double(slopes_[row]) * std::abs(position - positions_[key]);
        scores[i][key] = seen_[row] >> (positions_[key] - first_key_) & 1 ? score : -INFINITY;
        new_max = std::max(new_max, scores[i][key]);
      }
      rescale[i] = state.states[row].raise_max(new_max);
      for (int key = 0; key < count; ++key) weights[i][key] = state.states[row].add(scores[i][key]);
    }
    Matrix& values = parts_[num_parts_ - 1];
    multiply_values(weights[0], values[0], values.width, count, rescale, state.acc[first_row],
                    state.acc.width);
  }

  const AttentionProblem& problem_;
  const CacheLayer& layer_;
  const GroupedLayer& grouped_;
  const int num_parts_;
  Matrix queries_, parts_[2];
  int first_key_, positions_[kTileKeys];
  uint32_t seen_[kTileRows];
  float slopes_[kTileRows];
};

void store_rows(const AttentionProblem& problem, const RowTile& tile, PartialRows& state) {
  for (int row = 0; row < tile.num_rows; ++row) {
    RowIndex index = problem.index_of(tile, row);
    const auto& ended = state.states[row];
    float factor = problem.finish_row(index, {float(ended.row_max), float(ended.row_sum)}, true);
    float* acc = state.acc[row];
    for (int dim = 0; dim < problem.value_dim; ++dim) acc[dim] *= factor;
    encode_row(acc, 1, problem.out.at(index), problem.out.dim_bytes, problem.dtype, problem.value_dim);
  }
}

}  // namespace

void paged_attention(const AttentionCall& call) {
  AttentionProblem problem = describe_attention(call);
  CacheLayer layer = layer_of(call, host_view);
  const GroupedLayer grouped = grouped_layer_of(call, host_view);
  int64_t units = problem.num_tiles(kTileRows) * problem.num_kv_heads;
  int64_t useful = std::min<int64_t>(kWantedTasks / units, problem.max_length / kMinSplitKeys);
  int splits = int(std::clamp<int64_t>(call.num_splits ? call.num_splits : useful, 1, kMaxSplits));
  auto tile_of = [&](int64_t unit) {
    AttentionProblem::TilePlace place = problem.place_of(int(unit / problem.num_kv_heads), kTileRows);
    const int kv_head = int(unit % problem.num_kv_heads);
    RowTile rows = problem.has_slots ? problem.picked_rows(place.index, kv_head)
                                     : problem.rows_of(place.index, kv_head, SilentFaults{});
    return problem.narrow(rows, place.first_row, kTileRows);
  };

  // Splits are taken a few units at a time, which bounds the memory of their partial sums.
  int64_t round_units = splits == 1 ? units : std::min<int64_t>(units, kWantedTasks);
  std::vector<PartialRows> partials(splits == 1 ? 0 : round_units * splits, PartialRows(0, 0));
  for (int64_t first = 0; first < units; first += round_units) {
    int64_t count = std::min(round_units, units - first);
    std::vector<RowTile> tiles(splits == 1 ? 0 : count);
    for (size_t i = 0; i < tiles.size(); ++i) tiles[i] = tile_of(first + i);
    parallel_for(count * splits, 1, [&](int64_t begin, int64_t end) {
      Worker worker(problem, layer, grouped, call.cache->num_parts);
      for (int64_t task = begin; task < end; ++task) {
        RowTile tile = splits == 1 ? tile_of(task) : tiles[task / splits];
        KeyRange keys = problem.has_ranges && tile.num_rows ? problem.hull_of(tile) : problem.keys_of(tile);
        PartialRows state = worker.attend(tile, keys.split(int(task % splits), splits, kTileKeys));
        if (splits == 1)
          store_rows(problem, tile, state);
        else
          partials[task] = std::move(state);
      }
    });
    if (splits == 1) return;
    parallel_for(count, 8, [&](int64_t begin, int64_t end) {
      for (int64_t unit = begin; unit < end; ++unit) {
        PartialRows* parts = &partials[unit * splits];
        for (int split = 1; split < splits; ++split) parts[0].add(parts[split]);
        store_rows(problem, tiles[unit], parts[0]);
      }
    });
  }
}

}  // namespace kv::cpu
