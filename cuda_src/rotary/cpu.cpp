#include "rotary/cpu.h"

#include "core/row_convert.h"
#include "runtime/threads.h"

namespace kv::cpu {
namespace {

// The least work that is worth waking a thread for.
constexpr int64_t kGrainNumbers = 1 << 15;

void load_floats(const char* first, int64_t stride, DType type, std::vector<float>& values) {
  if (type != kFloat64) return decode_row(first, stride, type, 1, values.data(), values.size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = load_weight(first + int64_t(i) * stride, type);
}

KV_VECTORISED void normalise(float* values, const float* weights, int64_t dim, float eps) {
  constexpr int kLanes = 8;  // of sums, which the compiler may not reorder by itself
  double sums[kLanes] = {}, sum = 0;
  int64_t first = 0;
  for (; first + kLanes <= dim; first += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += values[first + lane] * values[first + lane];
  }
  for (; first < dim; ++first) sum += values[first] * values[first];
  for (double part : sums) sum += part;
  const float factor = norm_factor(sum, dim, eps);
  for (int64_t i = 0; i < dim; ++i) values[i] = values[i] * factor * weights[i];
}

KV_VECTORISED void rotate_pairs(float* values, const float* __restrict cos_sin, int64_t pairs,
                                bool interleaved) {
  const float *cos = cos_sin, *sin = cos_sin + pairs;
  if (interleaved) {
    for (int64_t i = 0; i < pairs; ++i) rotate_pair(values[2 * i], values[2 * i + 1], cos[i], sin[i]);
  } else {
    for (int64_t i = 0; i < pairs; ++i) rotate_pair(values[i], values[i + pairs], cos[i], sin[i]);
  }
}

}  // namespace

void rotate(const RotateJob& job, const Heads& heads, const std::vector<int32_t>& positions,
            const View& dst) {
  const View& table = job.cos_sin;
  const int64_t count = heads.count(), dim = heads.dim;
  std::vector<float> weights(heads.has_norm ? dim : 0);
  if (heads.has_norm) load_floats(heads.norm.data, heads.norm.strides[0], heads.norm.dtype, weights);
  parallel_for(job.num_tokens() * count, ceil_div(kGrainNumbers, dim), [&](int64_t begin, int64_t end) {
    std::vector<float> values(dim), cos_sin(table.shape[1]);
    std::vector<char> rounded(weights.size() * dst.itemsize);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t token = row / count, head = row % count, position = positions[token];
      float* next = values.data();
      for (int index = 0; index < heads.num_pieces; ++index) {
        const View& piece = heads.pieces[index];
        const char* first = piece.data + token * piece.strides[0] + head * piece.strides[1];
        decode_row(first, piece.strides[2], piece.dtype, 1, next, piece.shape[2]);
        next += piece.shape[2];
      }
      if (heads.has_norm) {
        normalise(values.data(), weights.data(), dim, job.eps);
        encode_row(values.data(), 1, rounded.data(), dst.itemsize, dst.dtype, dim);
        decode_row(rounded.data(), dst.itemsize, dst.dtype, 1, values.data(), dim);
      }
      if (position >= 0) {
        if (row == begin || head == 0)
          load_floats(table.data + position * table.strides[0], table.strides[1], table.dtype, cos_sin);
        rotate_pairs(values.data() + heads.first_rotated, cos_sin.data(), job.num_pairs(), job.interleaved);
      }
      char* target = dst.data + token * dst.strides[0] + head * dst.strides[1];
      encode_row(values.data(), 1, target, dst.strides[2], dst.dtype, dim);
    }
  });
}

}  // namespace kv::cpu
