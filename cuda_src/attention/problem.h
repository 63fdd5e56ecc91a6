// Paged attention as both back ends see it: the arguments, their checks, and which keys each row sees.
//
// The query heads that share a KV head are packed: row r of a sequence and KV head is query r / group of
// head kv_head * group + r % group. Scores are kept in base 2.
//
// Sparse attention is the same problem: each query is a sequence, whose table lists slots in place of blocks.
#pragma once

#include "attention/softmax.h"
#include "core/cache.h"
#include "core/fast_divmod.h"
#include "core/index_array.h"
#include "core/number_view.h"

namespace kv {

// The most keys in a sequence, sequences in a call, and queries times heads in a call.
constexpr int kMaxAttentionCount = 1 << 30;
constexpr int kMaxHeadSize = 1024;
constexpr int kMaxSplits = 256;  // a larger num_splits counts as this
constexpr int kMaxTreeNodes = 256;

constexpr float kLog2E = 1.44269504088896341f;
constexpr float kLn2 = 0.693147180559945309f;

struct AttentionCall {
  View q, block_table, seq_lens, query_offsets, sinks, key_ranges, tree_mask, alibi_slopes, out, lse;
  View slots;  // with has_slots, in place of block_table and seq_lens
  const Cache* cache = nullptr;
  int64_t layer = 0;
  bool has_offsets = false, has_sinks = false, has_lse = false, causal = true;
  bool has_ranges = false, has_tree = false, has_slopes = false, has_slots = false;
  double softmax_scale = 1;
  double softcap = 0;  // 0 for none, like the next two
  int64_t window = 0, num_splits = 0;
  int64_t value_dim = 0;  // for a cache without values: they are this many of each key's first numbers

  int64_t value_width() const { return value_dim ? value_dim : cache->width(1); }
};

// Checks the inputs' types and shapes, and the indices that lie on the host.
void check_attention(const AttentionCall& call, const char* op);

// Some consecutive packed rows of one sequence and KV head.
struct RowTile {
  int sequence, kv_head;
  int first_query;  // the sequence's, along the query axis of q
  int num_queries, length;
  int first_row, num_rows;
};

struct KeyRange {
  int begin, end;

  KV_HD int size() const { return end - begin; }

  KV_HD bool covers(int first, int count) const { return first >= begin && first + count <= end; }

  // The least range that holds both. An empty `other` adds nothing.
  KV_HD KeyRange joined(KeyRange other) const {
    if (other.size() <= 0) return *this;
    return {size() > 0 && begin < other.begin ? begin : other.begin, end > other.end ? end : other.end};
  }

  // A bit for each of the 32 keys from `first` on, set if it lies in the range.
  KV_HD uint32_t bits_from(int first) const {
    auto below = [](int count) { return count <= 0 ? 0 : count >= 32 ? ~0u : (1u << count) - 1; };
    return below(end - first) & ~below(begin - first);
  }

  // The part from `skip` to `skip + take` keys in, as far as it exists.
  KV_HD KeyRange slice(int64_t skip, int64_t take) const {
    return {skip < size() ? begin + int(skip) : end, skip + take < size() ? begin + int(skip + take) : end};
  }

  // One of `count` nearly equal parts, cut at multiples of `unit`.
  KV_HD KeyRange split(int index, int count, int unit) const {
    int64_t take = int64_t(ceil_div(ceil_div(size(), unit), count)) * unit;
    return slice(index * take, take);
  }
};

struct RowIndex {
  int sequence, query, head;
};

// q, out, lse, or a tree mask, which is the same for all heads.
struct RowArray {
  char* data;
  int64_t sequence_bytes, query_bytes, head_bytes, dim_bytes;

  KV_HD char* at(RowIndex row) const {
    return data + row.sequence * sequence_bytes + row.query * query_bytes + row.head * head_bytes;
  }
};

// Sinks or slopes.
struct HeadArray {
  const char* data;  // or null
  int64_t head_bytes;
  DType dtype;

  KV_HD float in_base_2(int head) const {
    const char* at = data + head * head_bytes;
    return kLog2E * (dtype == kFloat32   ? load_number(at, kFloat32)
                     : dtype == kFloat16 ? load_number(at, kFloat16)
                                         : load_number(at, kBFloat16));
  }
};

// Stands in for a kernel's FaultSink where the host has checked the indices already.
struct SilentFaults {
  KV_HD int32_t checked(FaultKind, int64_t index, int64_t limit) const {
    return uint64_t(index) < uint64_t(limit) ? int32_t(index) : -1;
  }

  KV_HD int64_t clamped(FaultKind, int64_t value, int64_t low, int64_t high) const {
    return value < low ? low : value > high ? high : value;
  }
};

struct AttentionProblem {
  RowArray q, out, lse;  // lse.data may be null
  IndexArray<3> table;   // [kv_head, sequence, column]; with one table for all heads, the first stride is 0
  IndexArray<2> lens;
  IndexArray<1> offsets;
  HeadArray sinks;
  DType dtype, q_dtype;  // the first is the result's
  bool ragged, causal;
  bool has_ranges, has_slopes;
  bool has_masks;  // key_ranges or a tree mask
  bool has_slots;  // the table lists max_length slots for each sequence, and there are no `lens`
  int batch;
  int num_queries;  // of each sequence; if ragged, of all together
  int num_kv_heads, num_blocks, head_dim, value_dim;
  int max_length;  // what a row of the table can hold
  int window;
  FastDivmod group, block_size;
  // A score is product * score_factor; or, unless cap_factor is 0, cap_factor * tanh of that.
  float score_factor, cap_factor;
  int tree_nodes;  // 0 without a tree mask
  RowArray tree;
  IndexArray<3> ranges;  // [sequence, query, 2]
  bool ranges_are_unsigned;
  HeadArray slopes;

  // Ragged queries before the first offset and past the last form two more sequences, without keys. Their
  // results then need no code of their own.
  KV_HD int num_sequences() const { return ragged ? batch + 2 : batch; }

  // Where a ragged sequence starts, before any clamping.
  KV_HD int64_t boundary(int index) const {
    return index == 0 ? 0 : index > batch + 1 ? num_queries : offsets.load(index - 1);
  }

  // All the rows of a sequence whose queries are known.
  template <class Faults>
  KV_HD RowTile rows_from(int sequence, int kv_head, int first_query, int queries,
                          const Faults& faults) const {
    int length = int(faults.clamped(kBadLength, length_of(sequence, kv_head), 0, max_length));
    return {sequence, kv_head, first_query, queries, length, 0, queries * int(group.value)};
  }

  KV_HD int64_t length_of(int sequence, int kv_head) const {
    return sequence >= 0 && sequence < batch ? lens.load(kv_head, sequence) : 0;
  }

  // All the rows of a sequence; `index` is below num_sequences(). Its length and offsets are asked for
  // together.
  template <class Faults>
  KV_HD RowTile rows_of(int index, int kv_head, const Faults& faults) const {
    RowTile tile{ragged ? index - 1 : index, kv_head, 0, num_queries, 0, 0, 0};
    int64_t length = length_of(tile.sequence, kv_head);
    if (ragged) {
      int64_t begin = boundary(index), end = boundary(index + 1);
      tile.first_query = int(faults.clamped(kBadOffset, begin, 0, num_queries));
      tile.num_queries =
          int(faults.clamped(kBadOffset, end, tile.first_query, num_queries)) - tile.first_query;
    }
    tile.length = int(faults.clamped(kBadLength, length, 0, max_length));
    tile.num_rows = tile.num_queries * int(group.value);
    return tile;
  }

  // With has_slots, in place of rows_of().
  KV_HD RowTile picked_rows(int query, int kv_head) const {
    return {query, kv_head, 0, 1, max_length, 0, int(group.value)};
  }

  KV_HD int64_t num_slots() const { return int64_t(num_blocks) * block_size.value; }

  // Where a key lies, for code that takes one at a time. The block is -1 if the key is masked or misplaced.
  struct KeyPlace {
    int block;
    uint32_t token;
  };

  template <class Faults>
  KV_HD KeyPlace place_of_key(const RowTile& tile, int key, const Faults& faults) const {
    uint32_t rest = key;
    if (has_slots) {
      const int slot = faults.checked(kBadSlot, table.load(tile.kv_head, tile.sequence, key), num_slots());
      if (slot < 0) return {-1, 0};
      rest = slot;
    }
    const uint32_t token = block_size.take_digit(rest);
    if (has_slots) return {int(rest), token};
    return {faults.checked(kBadBlockId, table.load(tile.kv_head, tile.sequence, rest), num_blocks), token};
  }

  // Tiles of `tile_rows` are numbered without knowing the offsets: a ragged sequence's first has the number
  // of whole tiles before it plus its index, which leaves room for all of its own and a few unused numbers.
  KV_HD int64_t num_tiles(int tile_rows) const {
    int rows = num_queries * int(group.value);
    return ragged ? int64_t(rows / tile_rows) + num_sequences() : int64_t(ceil_div(rows, tile_rows)) * batch;
  }

  KV_HD int first_tile(int index, int tile_rows) const {
    int64_t queries = SilentFaults{}.clamped(kBadOffset, boundary(index), 0, num_queries);
    return int(queries) * int(group.value) / tile_rows + index;
  }

  // The sequence that a tile belongs to, and the tile's place in it, which may lie past its rows.
  struct TilePlace {
    int index, first_row;
  };

  KV_HD TilePlace place_of(int tile, int tile_rows) const {
    if (!ragged) {
      int each = ceil_div(num_queries * int(group.value), tile_rows);
      return {tile / each, tile % each * tile_rows};
    }
    int low = 0, high = num_sequences(), first = 0;
    while (high - low > 1) {
      int middle = low + (high - low) / 2, start = first_tile(middle, tile_rows);
      if (start <= tile) {
        low = middle;
        first = start;
      } else {
        high = middle;
      }
    }
    int64_t first_row = int64_t(tile - first) * tile_rows;
    return {low, first_row < kMaxAttentionCount ? int(first_row) : kMaxAttentionCount};
  }

  // Up to `count` of a tile's rows, from its row `skip` on.
  static KV_HD RowTile narrow(RowTile tile, int skip, int count) {
    int left = tile.num_rows - skip;
    tile.first_row += skip;
    tile.num_rows = left < 0 ? 0 : left < count ? left : count;
    return tile;
  }

  KV_HD RowIndex index_of(const RowTile& tile, int row) const {
    uint32_t query = tile.first_row + row, member = group.take_digit(query);
    return {tile.sequence, tile.first_query + int(query), int(tile.kv_head * group.value + member)};
  }

  // Queries count from their sequence's first, whose position is that of a tree's first node.
  KV_HD int query_of(const RowTile& tile, int row) const { return int(group.quotient(tile.first_row + row)); }
  KV_HD int last_query_of(const RowTile& tile) const { return query_of(tile, tile.num_rows - 1); }
  static KV_HD int position_of(const RowTile& tile, int query) {
    return tile.length - tile.num_queries + query;
  }

  // The keys that `causal` and `window` leave a query.
  KV_HD KeyRange window_of(const RowTile& tile, int query) const {
    if (!causal) return {0, tile.length};
    int end = position_of(tile, query) + 1;
    return {end > window ? end - window : 0, end > 0 ? end : 0};
  }

  KV_HD KeyRange keys_of(const RowTile& tile, int row) const { return window_of(tile, query_of(tile, row)); }

  // Those that they leave any of a tile's rows.
  KV_HD KeyRange keys_of(const RowTile& tile) const {
    if (tile.num_rows == 0) return {0, 0};
    return {keys_of(tile, 0).begin, keys_of(tile, tile.num_rows - 1).end};
  }

  // A query's window, cut by its entry of key_ranges. An empty range may end before it begins. This and what
  // follows read memory, so the query must exist.
  KV_HD KeyRange range_of(const RowTile& tile, int query) const {
    const KeyRange keys = window_of(tile, query);
    if (!has_ranges) return keys;
    auto bound = [&](int side) {
      int64_t given = ranges.load(tile.sequence, tile.first_query + query, side);
#ifndef __CUDA_ARCH__
      if (ranges_are_unsigned && given < 0) return keys.end;
#endif
      return int(SilentFaults{}.clamped(kBadPosition, given, keys.begin, keys.end));
    };
    return {bound(0), bound(1)};
  }

  // The least range that holds those of every `step`-th query of a tile with rows, from the `skip`-th on.
  KV_HD KeyRange hull_of(const RowTile& tile, int skip = 0, int step = 1) const {
    KeyRange hull = {0, 0};
    KV_UNROLL(1)
    for (int query = query_of(tile, 0) + skip, last = last_query_of(tile); query <= last; query += step)
      hull = hull.joined(range_of(tile, query));
    return hull;
  }

  KV_HD const char* tree_row(const RowTile& tile, int query) const {
    return tree.at({tile.sequence, tile.first_query + query, 0});
  }

  // The part of a range that a tree mask can't touch.
  KV_HD KeyRange before_tree(const RowTile& tile, KeyRange keys) const {
    const int root = position_of(tile, 0);
    return {keys.begin, tree_nodes && root < keys.end ? root : keys.end};
  }

  // A bit for each of the 32 keys from `first_key` on, set if all masks let the query see it.
  KV_HD uint32_t seen_by(const RowTile& tile, int query, int first_key) const {
    uint32_t seen = range_of(tile, query).bits_from(first_key);
    const int first_node = first_key - position_of(tile, 0), skip = first_node < 0 ? -first_node : 0;
    const int end = tree_nodes - first_node < 32 ? tree_nodes - first_node : 32;
    if (skip >= end) return seen;
    // Four entries are read at a time, so that their loads overlap.
    const char* row = tree_row(tile, query);
    KV_UNROLL(1)
    for (int first = skip; first < end; first += 4) {
      for (int next = 0; next < 4; ++next) {
        const int bit = first + next < end ? first + next : first;
        seen &= ~(uint32_t(row[(first_node + bit) * tree.dim_bytes] == 0) << bit);
      }
    }
    return seen;
  }

  // A score falls by this for each position between its query and its key.
  KV_HD float slope_of(const RowTile& tile, int row) const {
    return slopes.in_base_2(index_of(tile, row).head);
  }

  // Ends a row: adds its sink, stores its lse if asked to, and returns the factor that turns `acc` into the
  // result.
  KV_HD float finish_row(RowIndex row, SoftmaxState<Exp2> state, bool stores_lse) const {
    float rescale = 1;
    if (sinks.data) {
      float sink = sinks.in_base_2(row.head);
      rescale = state.raise_max(fmaxf(state.row_max, sink));
      state.add(sink);
    }
    if (stores_lse && lse.data)
      store_number(lse.at(row), kFloat32, fmaf(state.row_max, kLn2, logf(state.row_sum)));
    return state.row_sum == 0 ? 0 : rescale / state.row_sum;
  }
};

// For a checked call whose results are set.
AttentionProblem describe_attention(const AttentionCall& call);

// One layer of a cache, for code that takes any layout.
struct CacheLayer {
  PartView parts[2], scales[2];
  Format format;

  KV_HD float scale_of(int part, int block, int token, int head) const {
    if (!format.has_scale_arrays()) return format.scale;
    if (format.has_head_scales()) block = token = 0;
    return load_number(scales[part].address(block, token, head, 0), kFloat32);
  }
};

// `view_of(part, layer)` gives a PartView. Of a joined cache, this has only a format that is not basic.
template <class ViewOf>
CacheLayer layer_of(const AttentionCall& call, ViewOf view_of) {
  const Cache& cache = *call.cache;
  CacheLayer layer{{}, {}, cache.format};
  if (!cache.joined.empty()) {
    layer.format.has_groups = true;
    return layer;
  }
  for (int part = 0; part < 2; ++part) {
    const int stored = part % cache.num_parts;
    layer.parts[part] = view_of(cache.parts[stored], call.layer);
    if (cache.format.has_scale_arrays()) layer.scales[part] = view_of(cache.scales[stored], call.layer);
  }
  if (call.value_dim) layer.parts[1].axes[kDim].size = call.value_dim >> cache.format.is_packed();
  return layer;
}

// The same for a format that is not basic: four bits, scales for groups or in a byte, or joined caches.
struct GroupedLayer {
  NumberView parts[kMaxMembers];  // the keys and the values, or the caches that are joined
  int widths[kMaxMembers];
  int first_value_part;

  // Calls visit(view, begin, end) for each part that holds some of the first `dims` numbers of a key, or with
  // `of_values` of a value. The view's own dims count from `begin`.
  template <class Visit>
  KV_HD void for_each_span(bool of_values, int dims, Visit visit) const {
    KV_UNROLL(1)
    for (int part = of_values ? first_value_part : 0, begin = 0; begin < dims; begin += widths[part++])
      visit(parts[part], begin, begin + widths[part] < dims ? begin + widths[part] : dims);
  }
};

template <class ViewOf>
GroupedLayer grouped_layer_of(const AttentionCall& call, ViewOf view_of) {
  const Cache& cache = *call.cache;
  auto in_layer = [&](const Part& part) { return view_of(part, call.layer); };
  GroupedLayer layer{{}, {}, cache.num_parts - 1};
  for (int part = 0, count = 0; part < cache.num_parts; ++part) {
    for (int index = 0; index < cache.num_members(part); ++index, ++count) {
      layer.parts[count] = number_view(cache.member(part, index), part, in_layer);
      layer.widths[count] = int(cache.member(part, index).width(part));
    }
  }
  if (cache.num_parts == 1 && cache.joined.empty()) layer.parts[1] = layer.parts[0];
  return layer;
}

}  // namespace kv
