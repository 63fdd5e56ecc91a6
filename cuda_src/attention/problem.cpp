#include "attention/problem.h"

#include <algorithm>

#include "core/error.h"

namespace kv {
namespace {

int64_t batch_of(const AttentionCall& call) {
  return call.has_offsets ? call.query_offsets.shape[0] - 1 : call.q.shape[0];
}

int64_t max_length_of(const AttentionCall& call) {
  if (call.has_slots) return call.slots.shape[call.slots.ndim - 1];
  int64_t width = std::min<int64_t>(call.block_table.shape[call.block_table.ndim - 1], kMaxAttentionCount);
  return std::min<int64_t>(width * call.cache->size(kToken), kMaxAttentionCount);
}

void check_format(const Format& format, const char* op) {
  if (!format.has_numbers()) {
    fail(ErrorKind::kType, op, "cache must be float32, float16, bfloat16, fp8, int8 or e2m1, got ",
         name_of(format.dtype));
  }
  if (!format.has_values())
    fail(ErrorKind::kValue, op, "an ", name_of(format.dtype), " cache must have scales, got none");
}

void check_cache(const Cache& cache, int64_t value_dim, const char* op) {
  if (cache.num_parts != 2 && !value_dim) {
    fail(ErrorKind::kValue, op, "cache must have keys and values, got keys alone; if the values are the ",
         "first numbers of each key (MLA), say how many with value_dim");
  }
  if (cache.num_parts == 2 && value_dim)
    fail(ErrorKind::kValue, op, "value_dim must be None for a cache with values, got ", value_dim);
  if (value_dim > cache.width(0)) {
    fail(ErrorKind::kValue, op, "value_dim must be at most the cache's head_dim, ", cache.width(0), ", got ",
         value_dim);
  }
  for (int index = 0; index < cache.num_members(0); ++index) check_format(cache.member(0, index).format, op);
  for (int part = 0; part < cache.num_parts; ++part) {
    if (cache.width(part) < 1 || cache.width(part) > kMaxHeadSize) {
      fail(ErrorKind::kValue, op, "cache must have head sizes from 1 to ", kMaxHeadSize, ", got ",
           cache.width(part));
    }
  }
  if (cache.size(kHead) < 1) fail(ErrorKind::kValue, op, "cache must have at least one head, got 0");
  if (cache.size(kToken) < 1 || cache.size(kToken) > kMaxAttentionCount) {
    fail(ErrorKind::kValue, op, "cache must have a block size from 1 to ", kMaxAttentionCount, ", got ",
         cache.size(kToken));
  }
}

void check_queries(const AttentionCall& call, const char* op) {
  const View& q = call.q;
  if (!is_compute_type(q.dtype) && !is_fp8(q.dtype)) {
    fail(ErrorKind::kType, op, "q must be float32, float16, bfloat16 or fp8, got ", name_of(q.dtype));
  }
  if (call.has_slots) {
    if (q.ndim != 3) fail(ErrorKind::kValue, op, "q must be [query, head, dim], got ", shape_text(q));
  } else if (call.has_offsets) {
    if (q.ndim != 3) {
      fail(ErrorKind::kValue, op, "with query_offsets, q must be [total, head, dim], got ", shape_text(q));
    }
    if (call.query_offsets.ndim != 1 || call.query_offsets.shape[0] < 1) {
      fail(ErrorKind::kValue, op, "query_offsets must be [batch + 1], got ", shape_text(call.query_offsets));
    }
  } else if (q.ndim != 3 && q.ndim != 4) {
    fail(ErrorKind::kValue, op, "q must be [batch, head, dim] or [batch, q_len, head, dim], got ",
         shape_text(q));
  }
  int64_t heads = q.shape[q.ndim - 2], kv_heads = call.cache->size(kHead), dim = call.cache->size(kDim);
  if (q.shape[q.ndim - 1] != dim) {
    fail(ErrorKind::kValue, op, "q must end in the cache's head_dim, ", dim, ", got ", shape_text(q));
  }
  if (heads < 1 || heads % kv_heads != 0) {
    fail(ErrorKind::kValue, op, "q must have a positive multiple of the cache's ", kv_heads, " heads, got ",
         heads, " in ", shape_text(q));
  }
  double rows = 1;
  for (int axis = 0; axis < q.ndim - 1; ++axis) rows *= double(std::max<int64_t>(q.shape[axis], 1));
  if (rows > kMaxAttentionCount || double(batch_of(call)) * double(kv_heads) > kMaxAttentionCount / 2) {
    fail(ErrorKind::kValue, op, "q must have at most 2**30 rows, and 2**29 sequences times KV heads, got ",
         shape_text(q), " in ", batch_of(call), " sequences");
  }
}

void check_head_array(const AttentionCall& call, const char* op, const char* name, const View& view) {
  const int64_t heads = call.q.shape[call.q.ndim - 2];
  if (!is_compute_type(view.dtype))
    fail(ErrorKind::kType, op, name, " must be float32, float16 or bfloat16, got ", name_of(view.dtype));
  if (view.ndim != 1 || view.shape[0] != heads)
    fail(ErrorKind::kValue, op, name, " must have shape (", heads, ",), got ", shape_text(view));
}

// Throws unless the view broadcasts to [*query axes, columns].
void check_query_array(const AttentionCall& call, const char* op, const char* name, const View& view,
                       int64_t columns) {
  View full = call.q;
  full.ndim -= 1;
  full.shape[full.ndim - 1] = columns;
  bool fits = view.ndim <= full.ndim;
  for (int axis = 0; fits && axis < view.ndim; ++axis)
    fits = view.shape[axis] == 1 || view.shape[axis] == full.shape[full.ndim - view.ndim + axis];
  // An empty list has one axis, whatever it stands for.
  if (!fits && (view.size() || call.q.size()))
    fail(ErrorKind::kValue, op, name, " must broadcast to ", shape_text(full), ", got ", shape_text(view));
}

void check_modifiers(const AttentionCall& call, const char* op) {
  if (call.has_sinks) check_head_array(call, op, "sinks", call.sinks);
  if (call.has_slopes) check_head_array(call, op, "alibi_slopes", call.alibi_slopes);
  if (call.has_ranges) check_query_array(call, op, "key_ranges", call.key_ranges, 2);
  if (!call.has_tree) return;
  const View& tree = call.tree_mask;
  if (tree.ndim == 0 || tree.shape[tree.ndim - 1] > kMaxTreeNodes) {
    fail(ErrorKind::kValue, op, "tree_mask must end in an axis of at most ", kMaxTreeNodes, " nodes, got ",
         shape_text(tree));
  }
  check_query_array(call, op, "tree_mask", tree, tree.shape[tree.ndim - 1]);
}

void check_tables(const AttentionCall& call, const char* op) {
  const View &lens = call.seq_lens, &table = call.block_table;
  int64_t batch = batch_of(call), kv_heads = call.cache->size(kHead);
  bool per_head = lens.ndim == 2;
  if (per_head ? lens.shape[0] != kv_heads || lens.shape[1] != batch
               : lens.ndim != 1 || lens.shape[0] != batch) {
    fail(ErrorKind::kValue, op, "seq_lens must have shape (", batch, ",) or (", kv_heads, ", ", batch,
         "), got ", shape_text(lens));
  }
  // An empty list has one axis, whatever it stands for.
  bool is_empty_list = batch == 0 && table.ndim == lens.ndim;
  if ((table.ndim != lens.ndim + 1 && !is_empty_list) ||
      !std::equal(lens.shape, lens.shape + lens.ndim, table.shape)) {
    fail(ErrorKind::kValue, op, "block_table must be ",
         per_head ? "[kv_head, batch, width]" : "[batch, width]", " to match seq_lens of shape ",
         shape_text(lens), ", got ", shape_text(table));
  }
  if (call.window && !call.causal) fail(ErrorKind::kValue, op, "window needs causal=True, got causal=False");
  // A head's own table leaves blocks out, and so changes the positions.
  if (per_head && (call.window || call.has_ranges || call.has_slopes)) {
    const char* option = call.window ? "window" : call.has_ranges ? "key_ranges" : "alibi_slopes";
    fail(ErrorKind::kValue, op, option, " needs one table for all heads, got seq_lens of shape ",
         shape_text(lens));
  }
}

// The lengths say which entries count, so a host table beside GPU lengths is left to the kernel.
void check_host_tables(const AttentionCall& call, const char* op) {
  check_indices(op, "seq_lens", call.seq_lens, IndexRule::lengths(max_length_of(call)));
  if (call.block_table.device != kHost) return;
  const IndexArray<2> lens(call.seq_lens);
  const IndexRule blocks = IndexRule::ids(kBadBlockId, call.cache->size(kBlock));
  for (int64_t row = 0, batch = batch_of(call); row < call.seq_lens.size(); ++row) {
    int64_t columns = ceil_div(lens.load(row / batch, row % batch), call.cache->size(kToken));
    check_indices(op, "block_table", call.block_table, blocks, {row, 0, columns});
  }
}

void check_slots(const AttentionCall& call, const char* op) {
  const View& slots = call.slots;
  const int64_t queries = call.q.shape[0], kv_heads = call.cache->size(kHead);
  // An empty list has one axis, whatever it stands for.
  const bool has_axes =
      slots.ndim == 2 || (slots.ndim == 3 && slots.shape[1] == kv_heads) || (slots.ndim == 1 && queries == 0);
  if (!has_axes || slots.shape[0] != queries) {
    fail(ErrorKind::kValue, op, "slots must have shape (", queries, ", k) or (", queries, ", ", kv_heads,
         ", k), got ", shape_text(slots));
  }
  if (max_length_of(call) > kMaxAttentionCount)
    fail(ErrorKind::kValue, op, "slots must list at most 2**30 for a query, got ", shape_text(slots));
  if (slots.device == kHost)
    check_indices(op, "slots", slots, IndexRule::ids(kBadSlot, call.cache->num_slots()));
}

RowArray row_array(const AttentionCall& call, const View& view) {
  int head_axis = call.q.ndim - 2;
  return {view.data, call.has_offsets ? 0 : view.strides[0], view.strides[head_axis - 1],
          view.strides[head_axis], view.ndim == call.q.ndim ? view.strides[head_axis + 1] : 0};
}

// For a view that broadcasts to [*query axes, columns].
RowArray query_array(const AttentionCall& call, const View& view) {
  auto stride = [&](int axis_from_end) {
    const int axis = view.ndim - axis_from_end;
    return axis >= 0 && view.shape[axis] > 1 ? view.strides[axis] : 0;
  };
  return {view.data, call.has_offsets ? 0 : stride(call.q.ndim - 1), stride(2), 0, stride(1)};
}

HeadArray head_array(const View& view) { return {view.data, view.strides[0], view.dtype}; }

void describe_masks(const AttentionCall& call, AttentionProblem& problem) {
  if (call.has_ranges) {
    const RowArray rows = query_array(call, call.key_ranges);
    problem.ranges = IndexArray<3>(call.key_ranges);
    problem.ranges.strides[0] = rows.sequence_bytes;
    problem.ranges.strides[1] = rows.query_bytes;
    problem.ranges.strides[2] = rows.dim_bytes;
    problem.ranges_are_unsigned = is_unsigned(call.key_ranges.dtype);
  }
  if (call.has_tree) {
    problem.tree = query_array(call, call.tree_mask);
    problem.tree_nodes = int(call.tree_mask.shape[call.tree_mask.ndim - 1]);
  }
  problem.has_ranges = call.has_ranges;
  problem.has_masks = call.has_ranges || problem.tree_nodes > 0;
}

}  // namespace

void check_attention(const AttentionCall& call, const char* op) {
  check_cache(*call.cache, call.value_dim, op);
  check_queries(call, op);
  check_modifiers(call, op);
  if (call.has_slots) return check_slots(call, op);
  check_tables(call, op);
  if (call.has_offsets && call.query_offsets.device == kHost)
    check_indices(op, "query_offsets", call.query_offsets, IndexRule::offsets(call.q.shape[0]));
  if (call.seq_lens.device == kHost) check_host_tables(call, op);
}

AttentionProblem describe_attention(const AttentionCall& call) {
  const Cache& cache = *call.cache;
  AttentionProblem problem{};
  problem.q = row_array(call, call.q);
  problem.out = row_array(call, call.out);
  if (call.has_lse) problem.lse = row_array(call, call.lse);
  if (call.has_slots) {
    problem.table = IndexArray<3>(call.slots, 1);
    std::swap(problem.table.strides[0], problem.table.strides[1]);
  } else {
    problem.table = IndexArray<3>(call.block_table);
    problem.lens = IndexArray<2>(call.seq_lens);
  }
  problem.has_slots = call.has_slots;
  if (call.has_offsets) problem.offsets = IndexArray<1>(call.query_offsets);
  if (call.has_sinks) problem.sinks = head_array(call.sinks);
  if (call.has_slopes) problem.slopes = head_array(call.alibi_slopes);
  problem.has_slopes = call.has_slopes;
  describe_masks(call, problem);
  problem.dtype = call.out.dtype;
  problem.q_dtype = call.q.dtype;
  problem.ragged = call.has_offsets;
  problem.causal = call.causal;
  problem.batch = int(batch_of(call));
  problem.num_queries = int(call.has_offsets ? call.q.shape[0] : call.q.ndim == 4 ? call.q.shape[1] : 1);
  problem.num_kv_heads = int(cache.size(kHead));
  problem.num_blocks = int(std::min(cache.size(kBlock), kMaxIndex));
  problem.head_dim = int(cache.size(kDim));
  problem.value_dim = int(call.value_width());
  problem.max_length = int(max_length_of(call));
  problem.window = int(call.window ? std::min<int64_t>(call.window, INT32_MAX) : INT32_MAX);
  problem.group = FastDivmod::of(uint32_t(call.q.shape[call.q.ndim - 2] / cache.size(kHead)));
  problem.block_size = FastDivmod::of(uint32_t(cache.size(kToken)));
  problem.score_factor =
      float(call.softcap ? call.softmax_scale / call.softcap : call.softmax_scale * M_LOG2E);
  problem.cap_factor = float(call.softcap * M_LOG2E);
  return problem;
}

}  // namespace kv
