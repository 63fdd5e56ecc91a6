#include <array>

#include "copy/cpu/copy.h"
#include "copy/plan/lines.h"
#include "core/number.h"
#include "core/row_convert.h"
#include "runtime/threads.h"

namespace kv::cpu {
namespace {

constexpr int64_t kBufferElements = 512;
constexpr int64_t kGrainElements = kGrainBytes / 8;

float scale_at(const Move& move, const Line& line, int side, int64_t item) {
  int role = kSrcScale + side;
  return move.operands[role].present ? load_number(line.at[role] + item * line.strides[role], kFloat32)
                                     : move.formats[side].scale;
}

void convert_line(const Move& move, const Line& line) {
  float buffer[kBufferElements];
  int64_t batch = line.strides[kSrcScale] || line.strides[kDstScale] ? 1 : kBufferElements;
  for (int64_t item = 0; item < line.count; item += batch) {
    int64_t count = std::min(batch, line.count - item);
    if (line.zeros)
      std::fill_n(buffer, count, 0.f);
    else
      decode_row(line.at[kSrc] + item * line.strides[kSrc], line.strides[kSrc], move.formats[kSrc].dtype,
                 scale_at(move, line, kSrc, item), buffer, count);
    encode_row(buffer, scale_at(move, line, kDst, item), line.at[kDst] + item * line.strides[kDst],
               line.strides[kDst], move.formats[kDst].dtype, count);
  }
}

KV_VECTORISED float largest_finite(const float* values, int64_t count) {
  int32_t largest = 0;
  for (int64_t index = 0; index < count; ++index) {
    int32_t magnitude = bits_of(values[index]) & kMagnitudeBits;
    largest = std::max<int32_t>(largest, choose(magnitude < int32_t(kInfinityBits), magnitude, 0));
  }
  return float_of(largest);
}

// A row is gathered into `values` a segment at a time, measured, and scattered the same way.
void quantise_rows(const Plan& plan, const int32_t* host_ids) {
  const Move& move = plan.move;
  int64_t rows = count_items(move, plan.num_row_axes), row_elements = count_items(move, 0) / rows;
  const MoveAxis segment = plan.num_row_axes ? move.axes[0] : MoveAxis{1};
  std::vector<std::array<int64_t, 2>> starts(row_elements / segment.size);
  for (size_t index = 0; index < starts.size(); ++index) {
    for (int64_t axis = 1, rest = index; axis < plan.num_row_axes; rest /= move.axes[axis++].size) {
      for (Role role : {kSrc, kDst})
        starts[index][role] += rest % move.axes[axis].size * move.axes[axis].steps[role].bytes;
    }
  }
  parallel_for(rows, kGrainElements / row_elements, [&](int64_t begin, int64_t end) {
    std::vector<float> values(row_elements);
    for_each_line(move, host_ids, plan.num_row_axes, begin, end, [&](const Line& line) {
      for (int64_t row = 0; row < line.count; ++row) {
        auto at = [&](int role) { return line.at[role] + row * line.strides[role]; };
        for (size_t index = 0; index < starts.size(); ++index) {
          decode_row(at(kSrc) + starts[index][kSrc], segment.steps[kSrc].bytes, move.formats[kSrc].dtype,
                     scale_at(move, line, kSrc, row), &values[index * segment.size], segment.size);
        }
        float scale =
            std::max(largest_finite(values.data(), row_elements) / largest_of(move.formats[kDst].dtype),
                     kSmallestScale);
        store_number(at(kDstScale), kFloat32, scale);
        for (size_t index = 0; move.work == Work::kQuantise && index < starts.size(); ++index) {
          encode_row(&values[index * segment.size], scale, at(kDst) + starts[index][kDst],
                     segment.steps[kDst].bytes, move.formats[kDst].dtype, segment.size);
        }
      }
    });
  });
}

}  // namespace

void convert(const Plan& plan, const int32_t* host_ids) {
  if (plan.move.computes_scales()) return quantise_rows(plan, host_ids);
  parallel_for(count_items(plan.move, 0), kGrainElements, [&](int64_t begin, int64_t end) {
    for_each_line(plan.move, host_ids, 0, begin, end,
                  [&](const Line& line) { convert_line(plan.move, line); });
  });
}

}  // namespace kv::cpu
