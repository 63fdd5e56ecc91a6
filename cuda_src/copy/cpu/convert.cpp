#include <array>
#include <utility>

#include "copy/cpu/copy.h"
#include "copy/plan/lines.h"
#include "core/number.h"
#include "core/row_convert.h"
#include "core/scale_rule.h"
#include "runtime/threads.h"

namespace kv::cpu {
namespace {

constexpr int64_t kBufferElements = 512, kMostPatchElements = 4096;
// A line of this many elements is worth converting by itself.
constexpr int64_t kLongLineElements = 64;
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

// One side of a patch: the elements of a move's innermost axes, as runs of bytes.
class PatchSide {
 public:
  PatchSide(const Move& move, Role side, int num_axes) : run_bytes_(move.element_bytes(side)) {
    int index = 0;
    while (index < num_axes && move.axes[index].steps[side].bytes == run_bytes_)
      run_bytes_ *= move.axes[index++].size;
    for (; index < num_axes; ++index) {
      const MoveAxis& axis = move.axes[index];
      const size_t inner_runs = starts_.size();
      for (size_t run = inner_runs; run < inner_runs * axis.size; ++run)
        starts_.push_back(starts_[run - inner_runs] + axis.steps[side].bytes);
    }
  }

  bool is_one_run() const { return starts_.size() == 1; }

  void gather(const char* at, char* packed) const {
    for_each_run(
        [=](int64_t start, int64_t place, auto bytes) { memcpy(packed + place, at + start, bytes); });
  }

  void scatter(const char* packed, char* at) const {
    for_each_run(
        [=](int64_t start, int64_t place, auto bytes) { memcpy(at + start, packed + place, bytes); });
  }

 private:
  // A short run's length is passed as a constant, which makes its copy one instruction.
  template <int64_t kBytes = 1, class Visit>
  void for_each_run(Visit visit) const {
    auto visit_all = [&](auto bytes) {
      int64_t place = 0;
      for (int64_t start : starts_) visit(start, std::exchange(place, place + bytes), bytes);
    };
    if constexpr (kBytes > 32)
      visit_all(run_bytes_);
    else if (run_bytes_ == kBytes)
      visit_all(std::integral_constant<int64_t, kBytes>());
    else
      for_each_run<2 * kBytes>(visit);
  }

  int64_t run_bytes_;
  std::vector<int64_t> starts_{0};
};

// How many inner axes make a patch: a good number of elements that share their lookup, token count and
// scales.
int count_patch_axes(const Move& move) {
  int count = 0;
  for (int64_t elements = 1; count < move.axes.size() && elements < kBufferElements; ++count) {
    const MoveAxis& axis = move.axes[count];
    if (!axis.is_plain() || axis.tokens || axis.steps[kSrcScale].bytes || axis.steps[kDstScale].bytes ||
        axis.size > kMostPatchElements / elements) {
      break;
    }
    elements *= axis.size;
  }
  return count;
}

// Short lines are packed side by side, so that the conversion's loops are long and contiguous.
void convert_patches(const Move& move, int num_axes, const int32_t* host_ids) {
  const PatchSide src(move, kSrc, num_axes), dst(move, kDst, num_axes);
  const int64_t patches = count_items(move, num_axes), elements = count_items(move, 0) / patches;
  const Format* formats = move.formats;
  parallel_for(patches, kGrainElements / elements, [&](int64_t begin, int64_t end) {
    float values[kMostPatchElements];
    char packed[sizeof values];
    for_each_line(move, host_ids, num_axes, begin, end, [&](const Line& line) {
      for (int64_t patch = 0; patch < line.count; ++patch) {
        if (line.zeros) {
          std::fill_n(values, elements, 0.f);
        } else {
          const char* from = line.at[kSrc] + patch * line.strides[kSrc];
          if (!src.is_one_run()) src.gather(from, packed);
          decode_row(src.is_one_run() ? from : packed, formats[kSrc].itemsize, formats[kSrc].dtype,
                     scale_at(move, line, kSrc, patch), values, elements);
        }
        char* to = line.at[kDst] + patch * line.strides[kDst];
        encode_row(values, scale_at(move, line, kDst, patch), dst.is_one_run() ? to : packed,
                   formats[kDst].itemsize, formats[kDst].dtype, elements);
        if (!dst.is_one_run()) dst.scatter(packed, to);
      }
    });
  });
}

// A row is gathered into `values` a segment at a time, measured, and scattered the same way.
void quantise_rows(const Plan& plan, const int32_t* host_ids) {
  const Move& move = plan.move;
  int64_t rows = count_items(move, plan.num_row_axes), row_elements = count_items(move, 0) / rows;
  const bool has_segments = plan.num_row_axes && move.axes[0].is_plain();
  const MoveAxis segment = has_segments ? move.axes[0] : MoveAxis{1};
  std::vector<std::array<Step, 2>> starts(row_elements / segment.size);
  for (size_t index = 0; index < starts.size(); ++index) {
    for (int64_t axis = has_segments, rest = index; axis < plan.num_row_axes;
         rest /= move.axes[axis++].size) {
      for (Role role : {kSrc, kDst})
        starts[index][role] =
            starts[index][role] + move.axes[axis].steps[role] * (rest % move.axes[axis].size);
    }
  }
  parallel_for(rows, kGrainElements / row_elements, [&](int64_t begin, int64_t end) {
    std::vector<float> values(row_elements);
    for_each_line(move, host_ids, plan.num_row_axes, begin, end, [&](const Line& line) {
      for (int64_t row = 0; row < line.count; ++row) {
        auto at = [&](int role) { return line.at[role] + row * line.strides[role]; };
        auto segment_at = [&](Role role, size_t index) {
          const Step start = starts[index][role];
          if (!start.entries) return at(role) + start.bytes;
          // The row goes on in another array of a list.
          char* const* arrays = &move.operands[role].storage->arrays[line.entries[role]];
          return arrays[start.entries] + (at(role) - arrays[0]) + start.bytes;
        };
        for (size_t index = 0; index < starts.size(); ++index) {
          decode_row(segment_at(kSrc, index), segment.steps[kSrc].bytes, move.formats[kSrc].dtype,
                     scale_at(move, line, kSrc, row), &values[index * segment.size], segment.size);
        }
        float scale =
            ScaleRule().scale_for(largest_finite(values.data(), row_elements), move.formats[kDst].dtype);
        store_number(at(kDstScale), kFloat32, scale);
        for (size_t index = 0; move.work == Work::kQuantise && index < starts.size(); ++index) {
          encode_row(&values[index * segment.size], scale, segment_at(kDst, index), segment.steps[kDst].bytes,
                     move.formats[kDst].dtype, segment.size);
        }
      }
    });
  });
}

}  // namespace

void convert(const Plan& plan, const int32_t* host_ids) {
  if (plan.move.computes_scales()) return quantise_rows(plan, host_ids);
  const int patch_axes = count_patch_axes(plan.move);
  if (patch_axes > 1 && plan.move.axes[0].size < kLongLineElements)
    return convert_patches(plan.move, patch_axes, host_ids);
  parallel_for(count_items(plan.move, 0), kGrainElements, [&](int64_t begin, int64_t end) {
    for_each_line(plan.move, host_ids, 0, begin, end,
                  [&](const Line& line) { convert_line(plan.move, line); });
  });
}

}  // namespace kv::cpu
