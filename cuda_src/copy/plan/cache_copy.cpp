#include "copy/plan/cache_copy.h"

#include <cstdlib>
#include <numeric>

#include "copy/plan/spans.h"

namespace kv {
namespace {

using Parts = const Part* [kNumRoles];

// How many indices from `start` on lie evenly spaced.
int64_t linear_span(const Axis& axis, int64_t start) {
  if (axis.split == 0) return INT64_MAX;
  int64_t digit = (axis.first + start * axis.pace) % axis.split;
  return axis.pace > 0 ? ceil_div(axis.split - digit, axis.pace) : digit / -axis.pace + 1;
}

void append_digits(const Axis& axis, InlineVector<Digit, kMaxDigits>& digits) {
  auto append = [&](int64_t base, Step step) {
    int count = digits.size();
    if (base <= 1) return;
    if (count && digits[count - 1].step * digits[count - 1].base == step)
      digits[count - 1].base *= base;
    else
      digits.push_back({base, step});
  };
  append(axis.split ? axis.split : axis.size, axis.step);
  if (axis.split) append(axis.size / axis.split, axis.outer_step);
}

// Covers layer, head, token and dim with boxes in which every operand is linear, and emits a move for each.
class MoveBuilder {
 public:
  // With `values`, which must have the keys' axes, a move covers both.
  MoveBuilder(const CacheCopy& copy, const Parts& parts, const Parts* values, Work work,
              const Format (&formats)[2], std::vector<Move>& moves)
      : copy_(copy), parts_(parts), moves_(moves) {
    move_.work = work;
    std::copy_n(formats, 2, move_.formats);
    move_.zero_missing = copy.zero_missing;
    move_.skip_equal_ids = copy.caches[0].same_memory(copy.caches[1]);
    std::copy_n(copy.lists, kNumLists, move_.lists);
    MoveAxis pair_axis{copy.num_pairs}, kv_axis{2};
    pair_axis.pairs = 1;
    kv_axis.joins_parts = true;
    for (int role = 0; role < kNumRoles; ++role) {
      const Cache& cache = copy.caches[role & 1];
      if (!parts[role]) continue;
      const Part& part = *parts[role];
      Operand& operand = move_.operands[role];
      operand.present = true;
      operand.device = cache.device;
      operand.storage = part.storage;
      operand.origin = part.origin;
      if (values) kv_axis.steps[role] = (*values)[role]->origin - part.origin;
      if (copy.lists[role & 1].place == Ids::kAbsent) {
        pair_axis.steps[role] = part.axes[kBlock].step;
      } else if (!operand.is_constant()) {
        if (copy.by_token) append_digits(part.axes[kToken], operand.digits);
        append_digits(part.axes[kBlock], operand.digits);
      }
    }
    if (copy.num_pairs > 1) move_.axes.push_back(pair_axis);
    if (values) move_.axes.push_back(kv_axis);
  }

  void cover_from(int level) {
    if (level == 4) return moves_.push_back(move_);
    AxisName name = kOrder[level];
    int64_t count = name != kToken ? parts_[kSrc]->axes[name].size : copy_.by_token ? 1 : copy_.num_tokens;
    if (count == 0) return;
    MoveAxis loop = loop_over(name, count, 1);
    for (int role = 0; role < move_.num_roles(); ++role) {
      const Axis* axis = axis_of(role, name);
      if (axis && axis->split) return cover(level, 0, count);
      if (axis) loop.steps[role] = axis->step;
    }
    if (count > 1) move_.axes.push_back(loop);
    cover_from(level + 1);
    if (count > 1) move_.axes.truncate(move_.axes.size() - 1);
  }

 private:
  static constexpr AxisName kOrder[] = {kLayer, kHead, kToken, kDim};

  // A scale has one value for all of `dim`.
  const Axis* axis_of(int role, AxisName name) const {
    return parts_[role] && !(role >= kSrcScale && name == kDim) ? &parts_[role]->axes[name] : nullptr;
  }

  void cover(int level, int64_t start, int64_t count) {
    AxisName name = kOrder[level];
    int depth = move_.axes.size();
    while (count > 0) {
      int64_t linear = count, period = 1;
      for (int role = 0; role < kNumRoles; ++role) {
        const Axis* axis = axis_of(role, name);
        if (!axis || linear_span(*axis, start) >= count) continue;
        linear = std::min(linear, linear_span(*axis, start));
        period = std::min(count, std::lcm(period, axis->split / std::gcd(axis->split, std::abs(axis->pace))));
      }
      int64_t covered = linear;
      if (linear < count && period < count) {
        // The splits repeat with this period, so the repeats are one more loop.
        covered = count / period * period;
        push_axis(name, start, count / period, period);
        cover(level, start, period);
      } else {
        push_axis(name, start, linear, 1);
        shift(name, start, 1);
        cover_from(level + 1);
        shift(name, start, -1);
      }
      move_.axes.truncate(depth);
      start += covered;
      count -= covered;
    }
  }

  MoveAxis loop_over(AxisName name, int64_t size, int64_t pace) const {
    bool counted = name == kToken && copy_.lists[kTokenCounts].place != Ids::kAbsent;
    return {size, {}, 0, counted ? pace : 0, name == kDim};
  }

  void push_axis(AxisName name, int64_t start, int64_t size, int64_t pace) {
    if (size == 1) return;
    MoveAxis loop = loop_over(name, size, pace);
    for (int role = 0; role < kNumRoles; ++role) {
      if (const Axis* axis = axis_of(role, name))
        loop.steps[role] = axis->offset(start + pace) - axis->offset(start);
    }
    move_.axes.push_back(loop);
  }

  void shift(AxisName name, int64_t index, int sign) {
    for (int role = 0; role < kNumRoles; ++role) {
      Step& origin = move_.operands[role].origin;
      if (const Axis* axis = axis_of(role, name)) origin = origin + axis->offset(index) * sign;
    }
    if (name == kToken) move_.first_token += index * sign;
  }

  const CacheCopy& copy_;
  const Parts& parts_;
  std::vector<Move>& moves_;
  Move move_;
};

// Where values follow keys along `dim`, as in "(kv dim)", the two are one wider part.
bool join(const Part& keys, const Part& values, Part& joined) {
  const Axis &key_dim = keys.axes[kDim], &value_dim = values.axes[kDim];
  Step step = key_dim.size > 1 ? key_dim.step : value_dim.step;
  if (!keys.storage || keys.storage != values.storage || key_dim.split || value_dim.split ||
      (value_dim.size > 1 && value_dim.step != step) || values.origin != keys.origin + step * key_dim.size ||
      !std::equal(keys.axes, keys.axes + kDim, values.axes)) {
    return false;
  }
  joined = keys;
  joined.axes[kDim] = {key_dim.size + value_dim.size, step};
  return true;
}

void append_part(const CacheCopy& copy, const Parts& parts, const Parts* values, Work work,
                 const Format (&formats)[2], std::vector<Move>& moves) {
  int64_t src_split = parts[kSrc]->axes[kDim].split, dst_split = parts[kDst]->axes[kDim].split;
  if (work == Work::kQuantise && src_split && dst_split && src_split % dst_split && dst_split % src_split) {
    // No one move holds a whole row, so the scales are computed first, over the source's own rows.
    Parts measured = {parts[kSrc], parts[kSrc], parts[kSrcScale], parts[kDstScale]}, measured_values = {};
    if (values) {
      std::copy_n(*values, kNumRoles, measured_values);
      measured_values[kDst] = measured_values[kSrc];
    }
    size_t first = moves.size();
    MoveBuilder(copy, measured, values ? &measured_values : nullptr, Work::kScalesOnly, formats, moves)
        .cover_from(0);
    for (size_t index = first; index < moves.size(); ++index) {
      moves[index].operands[kDst] = Operand();
      for (MoveAxis& axis : moves[index].axes) axis.steps[kDst] = {0, 0};
    }
    work = Work::kConvert;
  }
  MoveBuilder(copy, parts, values, work, formats, moves).cover_from(0);
}

void append_parts(const CacheCopy& copy, const Parts& keys, const Parts& values, Work work,
                  const Format (&formats)[2], std::vector<Move>& moves) {
  if (copy.caches[0].num_parts == 1) return append_part(copy, keys, nullptr, work, formats, moves);
  bool alike = true;
  for (int role = 0; role < kNumRoles; ++role) {
    alike = alike && (!keys[role] ||
                      (keys[role]->storage == values[role]->storage && keys[role]->same_axes(*values[role])));
  }
  if (alike) return append_part(copy, keys, &values, work, formats, moves);
  Part src, dst;
  if (work == Work::kBytes && join(*keys[kSrc], *values[kSrc], src) &&
      join(*keys[kDst], *values[kDst], dst)) {
    return append_part(copy, {&src, &dst}, nullptr, work, formats, moves);
  }
  append_part(copy, keys, nullptr, work, formats, moves);
  append_part(copy, values, nullptr, work, formats, moves);
}

// Where a head's token scales directly follow its numbers, the two are one wider part of bytes.
bool join_scales(const Part& numbers, const Part& scales, int scale_bytes, Part& cells) {
  const Axis &dim = numbers.axes[kDim], &groups = scales.axes[kDim];
  if (!numbers.storage || groups.split || (groups.size > 1 && groups.step != Step{scale_bytes, 0}))
    return false;
  const std::vector<char*>&arrays = numbers.storage->arrays, &scale_arrays = scales.storage->arrays;
  if (dim.split || (dim.size > 1 && dim.step != Step{1, 0}) || arrays.size() != scale_arrays.size() ||
      numbers.origin.entries != scales.origin.entries ||
      !std::equal(numbers.axes, numbers.axes + kDim, scales.axes)) {
    return false;
  }
  const int64_t gap = numbers.origin.bytes + dim.size - scales.origin.bytes;
  auto follows = [gap](const char* array, const char* scale_array) { return scale_array - array == gap; };
  if (!std::equal(arrays.begin(), arrays.end(), scale_arrays.begin(), follows)) return false;
  cells = numbers;
  cells.axes[kDim] = {dim.size + groups.size * scale_bytes, {1, 0}};
  return true;
}

// Appends the moves of whole cells, if both sides have inline scales throughout.
bool append_cells(const CacheCopy& copy, std::vector<Move>& moves) {
  Part cells[2][2];
  for (int side : {kSrc, kDst}) {
    const Cache& cache = copy.caches[side];
    for (int part = 0; part < cache.num_parts; ++part) {
      if (cache.scales[part].storage != cache.scales[0].storage &&
          cache.parts[part].storage == cache.parts[0].storage)
        return false;
      if (!join_scales(cache.parts[part], cache.scales[part], scale_bytes_of(cache.format.scale_dtype),
                       cells[side][part]))
        return false;
    }
  }
  const size_t first = moves.size();
  const Format formats[] = {copy.caches[kSrc].format, copy.caches[kDst].format};
  append_parts(copy, {&cells[kSrc][0], &cells[kDst][0]}, {&cells[kSrc][1], &cells[kDst][1]}, Work::kBytes,
               formats, moves);
  for (size_t index = first; index < moves.size(); ++index) {
    for (int side : {kSrc, kDst}) {
      const Cache& cache = copy.caches[side];
      Operand& operand = moves[index].operands[side];
      operand.inline_scales = cache.scales[operand.storage != cache.parts[0].storage].storage;
    }
  }
  return true;
}

// The host can't compare live scales, so they are equal only where they are the same memory.
bool share_live_scales(const Cache& src, const Cache& dst) {
  if (!src.format.has_live_scales() || !dst.format.has_live_scales() || src.device != dst.device)
    return false;
  for (int part = 0; part < src.num_parts; ++part) {
    const Part &ours = src.scales[part], &theirs = dst.scales[part];
    if (ours.address({0, 0}) != theirs.address({0, 0}) || !ours.same_axes(theirs)) return false;
  }
  return true;
}

bool equal_static_scales(const Cache& src, const Cache& dst) {
  if (src.format.has_live_scales() || dst.format.has_live_scales()) return share_live_scales(src, dst);
  if (!src.static_scales(0) && !dst.static_scales(0)) return src.format.scale == dst.format.scale;
  for (int part = 0; part < src.num_parts; ++part) {
    for (int64_t layer = 0; layer < src.size(kLayer); ++layer) {
      for (int64_t head = 0; head < src.size(kHead); ++head) {
        if (src.static_scale(part, layer, head) != dst.static_scale(part, layer, head)) return false;
      }
    }
  }
  return true;
}

bool equal_token_scales(const Cache& src, const Cache& dst) {
  if (src.format.has_token_scales() != dst.format.has_token_scales()) return false;
  for (int part = 0; src.format.has_token_scales() && part < src.num_parts; ++part) {
    if (src.scale_group(part) != dst.scale_group(part)) return false;
  }
  return src.format.scale_dtype == dst.format.scale_dtype;
}

}  // namespace

bool needs_conversion(const Cache& src, const Cache& dst, const char* op, const char* const names[2]) {
  if (src.format.dtype == dst.format.dtype && equal_token_scales(src, dst) && equal_static_scales(src, dst))
    return false;
  check_conversion(src.format, dst.format, op, names);
  return true;
}

void append_moves(const CacheCopy& copy, std::vector<Move>& moves) {
  if (copy.num_pairs == 0) return;
  if (!copy.spans.empty()) return append_span_moves(copy, moves);
  const Cache &src = copy.caches[0], &dst = copy.caches[1];
  if (!copy.converts && src.format.has_token_scales() && append_cells(copy, moves)) return;
  auto scales = [&](const Cache& cache, int part) {
    return copy.converts && cache.format.has_scale_arrays() ? &cache.scales[part] : nullptr;
  };
  Work work = !copy.converts                  ? Work::kBytes
              : dst.format.has_token_scales() ? Work::kQuantise
                                              : Work::kConvert;
  const Format formats[] = {src.format, dst.format};
  append_parts(copy, {&src.parts[0], &dst.parts[0], scales(src, 0), scales(dst, 0)},
               {&src.parts[1], &dst.parts[1], scales(src, 1), scales(dst, 1)}, work, formats, moves);
  if (!copy.converts && src.format.has_token_scales()) {
    const Format scale = Format::plain(src.format.scale_dtype, scale_bytes_of(src.format.scale_dtype));
    const Format scale_formats[] = {scale, scale};
    append_parts(copy, {&src.scales[0], &dst.scales[0]}, {&src.scales[1], &dst.scales[1]}, Work::kBytes,
                 scale_formats, moves);
  }
}

void append_byte_moves(const CacheCopy& copy, const Part& src, const Part& dst, int itemsize,
                       std::vector<Move>& moves) {
  const Format bytes = Format::plain(kFirstOpaque, itemsize), formats[] = {bytes, bytes};
  append_part(copy, {&src, &dst}, nullptr, Work::kBytes, formats, moves);
}

void describe_tokens(const View& key, const View* value, Cache& cache) {
  cache.num_parts = value ? 2 : 1;
  cache.format = Format::plain(key.dtype, key.itemsize);
  cache.device = key.device;
  for (int index = 0; index < cache.num_parts; ++index) {
    const View& view = index ? *value : key;
    Part& part = cache.parts[index];
    part.origin = {reinterpret_cast<int64_t>(view.data), 0};
    const AxisName names[] = {kDim, kHead, kBlock, kLayer};
    for (int back = 0; back < view.ndim; ++back) {
      part.axes[names[back]] = {view.shape[view.ndim - 1 - back], {view.strides[view.ndim - 1 - back], 0}};
    }
  }
}

}  // namespace kv
