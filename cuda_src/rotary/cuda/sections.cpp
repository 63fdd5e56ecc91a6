// Which calls the vector kernel takes, and their sections.
#include "rotary/cuda/sections.h"

#include "core/explanation.h"
#include "rotary/cuda/launch.h"
#include "runtime/device.h"
#include "runtime/residence.h"

namespace kv::cuda {
namespace {

// The lanes of a head that is measured, for a norm or a scale, lie in one warp.
constexpr int64_t kMaxMeasuredDim = 32 * kLaneNumbers;
// Offsets within a head take 32 bits.
constexpr int64_t kMaxVectorDim = 1 << 20;
// Padding less than doubles the lanes, so a section's threads can be counted in 31 bits.
constexpr int64_t kMaxSectionNumbers = int64_t{1} << 33;

// Whether the last axis is contiguous and starts at multiples of 16 bytes, at strides that fit 32 bits.
bool has_aligned_rows(const View& view) {
  uint64_t stride_bits = 0;
  for (int axis = 0; axis + 1 < view.ndim; ++axis) stride_bits |= view.strides[axis];
  return (uint64_t(view.data) | stride_bits) % 16 == 0 && stride_bits <= UINT32_MAX &&
         view.strides[view.ndim - 1] == view.itemsize;
}

bool has_vector_heads(const View& view) {
  return has_aligned_rows(view) && view.shape[2] % kLaneNumbers == 0 && view.shape[2] <= kMaxVectorDim &&
         view.size() > 0 && view.size() <= kMaxSectionNumbers;
}

bool has_vector_factors(const View& view, DType type) {
  return (view.dtype == type || view.dtype == kFloat32) && has_aligned_rows(view);
}

// Each of these functions returns the condition that fails, or null.

const char* vectors_need(const RotateJob& job, const Heads& heads, const View* dst) {
  const int64_t rotated = job.cos_sin.shape[1];
  if (!is_16bit_float(heads.dtype())) return "tokens of a 16-bit type";
  if (heads.num_pieces > (heads.has_norm ? 1 : kMaxSections - 2))
    return "a key of up to two arrays, or one with a norm";
  int64_t start = 0;
  for (int piece = 0; piece < heads.num_pieces; start += heads.pieces[piece++].shape[2]) {
    if (!has_vector_heads(heads.pieces[piece]) || (dst && !has_aligned_rows(*dst)))
      return "contiguous, aligned heads of a multiple of 16 numbers";
    if (start > heads.first_rotated && start < heads.first_rotated + rotated)
      return "the rotated numbers in one array";
  }
  if (rotated % kLaneNumbers || heads.first_rotated % 8)
    return "a multiple of 16 rotated numbers, from a multiple of 8 on";
  if (rotated && !has_vector_factors(job.cos_sin, heads.dtype()))
    return "contiguous, aligned rows of cos_sin, in float32 or the tokens' dtype";
  if (!heads.has_norm) return nullptr;
  if (!has_vector_factors(heads.norm, heads.dtype()))
    return "a contiguous, aligned norm, in float32 or the tokens' dtype";
  return heads.dim > kMaxMeasuredDim ? "heads of up to 512 numbers for a norm" : nullptr;
}

bool is_strided(const Part& part) {
  const Axis* axes = part.axes;
  return axes[kBlock].is_strided() && axes[kToken].is_strided() && axes[kHead].is_strided() &&
         axes[kDim].is_strided();
}

HeadPlaces places_in(const PartView& layer) {
  const Axis* axes = layer.axes;
  return {layer.address({0, 0}), axes[kBlock].step.bytes, axes[kToken].step.bytes, axes[kHead].step.bytes};
}

bool is_aligned(const HeadPlaces& places, int bytes) {
  return (uint64_t(places.data) | places.block_bytes | places.token_bytes | places.head_bytes) % bytes == 0;
}

const char* cache_needs(const RotateJob& job) {
  const Cache& cache = *job.cache;
  const Format& format = cache.format;
  const bool quantises = is_8bit(format.dtype);
  if (cache.device != job.key.pieces[0].device) return "the cache on the tokens' GPU";
  if (cache.num_slots() == 0 || cache.num_slots() > kMaxIndex) return "a cache of 1 to 2**31 - 1 slots";
  if (quantises ? !format.has_values() : format.dtype != job.key.dtype())
    return "a cache of the tokens' dtype, or of 8 bits";
  if (!format.is_basic()) return "at most one scale for a head, of float32";
  for (int index = 0; index < cache.num_parts; ++index) {
    const Part &numbers = cache.parts[index], &scales = cache.scales[index];
    if (!is_strided(numbers)) return "a layer in one array, with no split axis";
    if (numbers.axes[kDim].step.bytes != format.itemsize ||
        !is_aligned(places_in(host_view(numbers, job.layer)), quantises ? 4 : 16))
      return "contiguous, aligned heads in the cache";
    if (!format.has_scale_arrays()) continue;
    if (!is_strided(scales) || !is_aligned(places_in(host_view(scales, job.layer)), sizeof(float)))
      return "a layer's scales aligned, in one array";
    if (format.has_token_scales() && (job.key.num_pieces > 1 || numbers.axes[kDim].size > kMaxMeasuredDim))
      return "heads of up to 512 numbers, in one array, for token scales";
  }
  return nullptr;
}

class SectionBuilder {
 public:
  SectionBuilder(const RotateJob& job, Launch& launch) : job_(job), launch_(launch) {
    all_.tokens = uint32_t(job.num_tokens());
    all_.num_positions = uint32_t(job.cos_sin.shape[0]);
    all_.positions = all_.slots = IndexArray<1>(job.positions);
    all_.cos_sin = job.cos_sin.data;
    all_.position_bytes = uint32_t(job.cos_sin.strides[0]);
    all_.eps = job.eps;
    all_.wide_cos_sin = job.cos_sin.dtype == kFloat32;
    all_.interleaved = job.interleaved;
    all_.faults = fault_sink(launch);
  }

  void add_to_array(const Heads& heads, const View& dst) {
    Section target{};
    target.dst = {dst.data, 0, dst.strides[0], dst.strides[1]};
    add_heads(heads, target, dst.itemsize);
  }

  void add_to_cache() {
    const Cache& cache = *job_.cache;
    all_.num_slots = uint32_t(cache.num_slots());
    all_.block_size = FastDivmod::of(uint32_t(cache.size(kToken)));
    all_.slots = IndexArray<1>(job_.slots);
    all_.scale = cache.format.scale;
    all_.computes_scales = cache.format.has_token_scales();
    all_.rule = cache.format.rule;
    all_.cache_type = cache.format.dtype;
    add_heads(job_.key, cache_target(0), cache.format.itemsize);
    if (cache.num_parts == 2) add(job_.value, cache_target(1));
  }

  void launch(DType type) { launch_sections(launch_, all_, count_, type); }

 private:
  Section cache_target(int part) {
    const Cache& cache = *job_.cache;
    Section target{};
    target.to_cache = true;
    target.quantises = is_8bit(cache.format.dtype);
    target.dst = places_in(host_view(cache.parts[part], job_.layer));
    target.in_words = !is_aligned(target.dst, 8);
    if (!cache.format.has_scale_arrays()) return target;
    const Part& scales = cache.scales[part];
    const bool on_host = !scales.storage->constants.empty();
    target.scales =
        places_in(on_host ? device_view(launch_, scales, job_.layer) : host_view(scales, job_.layer));
    return target;
  }

  void add_heads(const Heads& heads, Section target, int dst_itemsize) {
    if (heads.has_norm) {
      target.weights = heads.norm.data;
      target.wide_weights = heads.norm.dtype == kFloat32;
      target.inverse_dim = 1.f / heads.dim;
    }
    int64_t first_rotated = heads.first_rotated;
    for (int index = 0; index < heads.num_pieces; ++index) {
      const int64_t dim = heads.pieces[index].shape[2];
      const bool rotates = first_rotated >= 0 && first_rotated < dim;
      target.first_rotated = rotates ? uint32_t(first_rotated) : 0;
      target.half_rotated = rotates ? uint32_t(job_.num_pairs()) : 0;
      add(heads.pieces[index], target);
      target.dst.data += dim * dst_itemsize;
      first_rotated -= dim;
    }
  }

  void add(const View& src, Section section) {
    section.heads = uint32_t(src.shape[1]);
    section.src = src.data;
    section.src_token_bytes = uint32_t(src.strides[0]);
    section.src_head_bytes = uint32_t(src.strides[1]);
    // In place and without a norm, the numbers that are not rotated stay where they are.
    const bool keeps_rest = section.half_rotated && !section.weights && !section.to_cache &&
                            section.dst.data == src.data && section.dst.token_bytes == src.strides[0] &&
                            section.dst.head_bytes == src.strides[1];
    section.half_rest = keeps_rest ? 0 : uint32_t(src.shape[2] / 2) - section.half_rotated;
    uint32_t lanes = (section.half_rotated + section.half_rest) / 8;
    if (section.weights || (section.to_cache && all_.computes_scales)) {
      while (lanes & (lanes - 1)) ++lanes;
    }
    section.lanes = FastDivmod::of(lanes);
    all_.each[count_++] = section;
  }

  const RotateJob& job_;
  Launch& launch_;
  Sections all_{};
  int count_ = 0;
};

}  // namespace

const char* fused_write_needs(const RotateJob& job) {
  if (const char* failed = vectors_need(job, job.key, nullptr)) return failed;
  if (job.cache->num_parts == 2 && !has_vector_heads(job.value))
    return "contiguous, aligned values of a multiple of 16 numbers";
  if (job.has_query()) {
    if (job.query.dtype() != job.key.dtype()) return "a query of the key's dtype";
    if (const char* failed = vectors_need(job, job.query, &job.out)) return failed;
  }
  return cache_needs(job);
}

void fused_write(const RotateJob& job, Launch& launch) {
  SectionBuilder builder(job, launch);
  if (job.has_query()) builder.add_to_array(job.query, job.out);
  builder.add_to_cache();
  builder.launch(job.key.dtype());
}

void rotate(const RotateJob& job, const Heads& heads, const View& dst, Launch& launch) {
  if (const char* lacking = vectors_need(job, heads, &dst)) {
    explain_reason(launch, "rotating in vectors needs ", lacking);
    return rotate_scalars(job, heads, dst, launch);
  }
  SectionBuilder builder(job, launch);
  builder.add_to_array(heads, dst);
  builder.launch(heads.dtype());
}

}  // namespace kv::cuda
