#include "rotary/plan.h"

#include "core/error.h"

namespace kv {
namespace {

void require_float(const char* op, const char* name, const View& view) {
  if (!is_float(view.dtype)) fail(ErrorKind::kType, op, name, " must be floats; got ", name_of(view.dtype));
}

void require_key_dtype(const RotateJob& job, const char* op, const char* name, const View& view) {
  if (view.dtype == job.key.dtype()) return;
  fail(ErrorKind::kType, op, name, " must have the key's dtype, ", name_of(job.key.dtype()), "; got ",
       name_of(view.dtype));
}

void plan_heads(const RotateJob& job, Heads& heads, int64_t count, const char* op, const char* name,
                const char* norm_name) {
  if (!is_compute_type(heads.dtype()))
    fail(ErrorKind::kType, op, name, " must be float32, float16 or bfloat16; got ", name_of(heads.dtype()));
  heads.dim = 0;
  for (int piece = 0; piece < heads.num_pieces; ++piece) {
    require_axes(op, name, heads.pieces[piece], "[n, head, dim]", {job.num_tokens(), count, kAnySize});
    heads.dim += heads.pieces[piece].shape[2];
  }
  require_countable(op, "the head count", heads.count());
  require_countable(op, "a head's dim", heads.dim);

  const int64_t rotated = job.cos_sin.shape[1];
  heads.first_rotated = job.offset < 0 ? heads.dim + job.offset : job.offset;
  if (heads.first_rotated < 0 || heads.first_rotated + rotated > heads.dim) {
    fail(ErrorKind::kValue, op, "the ", rotated, " numbers that cos_sin rotates must lie in the ", heads.dim,
         " of a head of ", name, "; got offset ", job.offset);
  }
  if (!heads.has_norm) return;
  require_float(op, norm_name, heads.norm);
  require_axes(op, norm_name, heads.norm, "[dim]", {heads.dim});
}

}  // namespace

void plan_rotation(RotateJob& job, const char* op) {
  const Cache& cache = *job.cache;
  require_axes(op, "slots", job.slots, "[n]", {kAnySize});
  require_countable(op, "the length of slots", job.num_tokens());
  require_axes(op, "positions", job.positions, "[n]", {job.num_tokens()});
  require_float(op, "cos_sin", job.cos_sin);
  require_axes(op, "cos_sin", job.cos_sin, "[position, R]", {kAnySize, kAnySize});
  require_countable(op, "the length of cos_sin", job.cos_sin.shape[0]);
  if (job.cos_sin.shape[1] % 2) {
    fail(ErrorKind::kValue, op, "cos_sin must have as many sines as cosines, so an even width; got shape ",
         shape_text(job.cos_sin));
  }

  plan_heads(job, job.key, cache.size(kHead), op, "key", "key_norm");
  if (job.key.dim != cache.size(kDim))
    fail(ErrorKind::kValue, op, "key must have the cache's head_dim, ", cache.size(kDim), "; got ",
         job.key.dim);
  for (int piece = 1; piece < job.key.num_pieces; ++piece)
    require_key_dtype(job, op, "each array of key", job.key.pieces[piece]);
  if (job.query.num_pieces) plan_heads(job, job.query, kAnySize, op, "query", "query_norm");
  if (cache.num_parts == 1) return;
  require_axes(op, "value", job.value, "[n, head, dim]",
               {job.num_tokens(), cache.size(kHead), cache.width(1)});
  require_key_dtype(job, op, "value", job.value);
}

View joined_keys(const RotateJob& job, void* data) {
  View keys = job.key.pieces[0];
  keys.data = static_cast<char*>(data);
  keys.shape[2] = job.key.dim;
  keys.make_contiguous();
  return keys;
}

}  // namespace kv
