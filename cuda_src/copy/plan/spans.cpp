#include "copy/plan/spans.h"

#include "core/error.h"

namespace kv {
namespace {

// The numbers that must be written together: those of one scale, or of one byte.
int64_t granule(const Cache& cache, int part) {
  return cache.format.has_token_scales() ? cache.scale_group(part) : 1 << cache.format.is_packed();
}

bool converts(const Cache& src, const Cache& dst, const char* op, const char* const names[2], Role loose) {
  if (loose == kNumRoles || src.format.dtype != dst.format.dtype)
    return needs_conversion(src, dst, op, names);
  if (!(loose == kSrc ? dst : src).format.has_token_scales()) return false;
  fail(ErrorKind::kValue, op,
       "a cache with token scales needs tokens of another dtype than its own, since "
       "the bytes mean nothing without the scales; got ",
       name_of(src.format.dtype));
}

// A span ends where a source does, unless that is inside a granule of the destination.
void cut_spans(CacheCopy& copy, int part, const char* op, const char* const names[2], Role loose) {
  const Cache &src = copy.caches[kSrc], &dst = copy.caches[kDst];
  Stretch from{0, 0, 0};
  for (int member = 0; member < dst.num_members(part); ++member) {
    const Cache& target = dst.member(part, member);
    const int64_t width = target.width(part), unit = granule(target, part);
    Span span{part, {member, 0, 0}};
    for (int64_t done = 0; done < width;) {
      const Cache& source = src.member(part, from.member);
      from.count = std::min(width - done, source.width(part) - from.first);
      done += from.count;
      span.dst.count += from.count;
      span.sources.push_back(from);
      span.unchanged = !converts(source, target, op, names, loose) && from.count == span.dst.count &&
                       from.first % unit == 0;
      from.first += from.count;
      if (from.first == source.width(part)) from = {from.member + 1, 0, 0};
      if (done % unit) continue;
      copy.spans.push_back(span);
      span = {part, {member, done, 0}};
    }
  }
}

// Bytes that move as they are: a span's numbers, or its scales.
struct Plane {
  Part sides[2];
  int itemsize;

  bool is_contiguous() const {
    auto fits = [&](const Part& part) {
      const Axis& dim = part.axes[kDim];
      return part.storage && (dim.size == 1 || (dim.is_strided() && dim.step.bytes == itemsize));
    };
    return fits(sides[kSrc]) && fits(sides[kDst]);
  }

  int64_t row_bytes() const { return sides[kSrc].axes[kDim].size * itemsize; }

  // For a contiguous plane.
  void extend(int64_t bytes) {
    const Axis dim{row_bytes() + bytes, {1, 0}};
    sides[kSrc].axes[kDim] = sides[kDst].axes[kDim] = dim;
    itemsize = 1;
  }

  bool is_followed_by(const Plane& next) const {
    auto follows = [&](Role side) {
      const Part &ours = sides[side], &theirs = next.sides[side];
      return ours.storage == theirs.storage && theirs.origin == ours.origin + Step{row_bytes(), 0} &&
             std::equal(ours.axes, ours.axes + kDim, theirs.axes);
    };
    return is_contiguous() && next.is_contiguous() && follows(kSrc) && follows(kDst);
  }
};

// The fields of a record adjoin, and so become one run again.
void add_plane(const Plane& plane, std::vector<Plane>& planes) {
  for (Plane& earlier : planes) {
    if (earlier.is_followed_by(plane)) return earlier.extend(plane.row_bytes());
  }
  planes.push_back(plane);
}

// Zeros for the bytes that follow each row's scales.
Plane zero_plane(const Cache& cache, int part) {
  static const Storage& zero = *[] {
    Storage* storage = new Storage;
    storage->constants = {0};
    storage->arrays = {reinterpret_cast<char*>(storage->constants.data())};
    return storage;
  }();
  Plane plane{{{&zero}, cache.scales[part]}, 1};
  Part& spare = plane.sides[kDst];
  spare.origin.bytes += spare.axes[kDim].size * scale_bytes_of(cache.format.scale_dtype);
  spare.axes[kDim] = {cache.spare_bytes, {1, 0}};
  for (int axis = 0; axis < kNumAxes; ++axis) plane.sides[kSrc].axes[axis] = {spare.axes[axis].size};
  return plane;
}

void add_planes(const CacheCopy& copy, const Span& span, std::vector<Plane>& planes) {
  const Stretch stretches[] = {span.sources[0], span.dst};
  const Cache* caches[2];
  Plane numbers, scales;
  bool has_spare[2];
  for (Role side : {kSrc, kDst}) {
    const auto [member, first, count] = stretches[side];
    const Cache& cache = *(caches[side] = &copy.caches[side].member(span.part, member));
    const int packed = cache.format.is_packed();
    numbers.itemsize = cache.format.itemsize;
    numbers.sides[side] = cache.parts[span.part];
    numbers.sides[side].select(kDim, first >> packed, 1, count >> packed);
    if (!cache.format.has_token_scales()) continue;
    const int64_t group = cache.scale_group(span.part);
    scales.itemsize = scale_bytes_of(cache.format.scale_dtype);
    scales.sides[side] = cache.scales[span.part];
    scales.sides[side].select(kDim, first / group, 1, count / group);
    has_spare[side] = cache.spare_bytes && first + count == cache.width(span.part);
  }
  add_plane(numbers, planes);
  if (!caches[kDst]->format.has_token_scales()) return;
  const int spare_bytes = has_spare[kDst] ? caches[kDst]->spare_bytes : 0;
  const bool carries = spare_bytes && has_spare[kSrc] && caches[kSrc]->spare_bytes == spare_bytes;
  if (carries) scales.extend(spare_bytes);
  add_plane(scales, planes);
  if (spare_bytes && !carries) planes.push_back(zero_plane(*caches[kDst], span.part));
}

Move row_move(const CacheCopy& copy, std::vector<Span> spans) {
  auto rows = std::make_shared<RowCopy>();
  rows->spans = std::move(spans);
  rows->num_pairs = copy.num_pairs;
  rows->num_tokens = copy.by_token ? 1 : copy.num_tokens;
  rows->by_token = copy.by_token;
  Move move;
  move.work = Work::kRows;
  for (Role side : {kSrc, kDst}) {
    rows->caches[side] = copy.caches[side];
    rows->by_pair[side] = copy.lists[side].place == Ids::kAbsent;
    move.operands[side].present = true;
    move.operands[side].device = copy.caches[side].device;
  }
  std::copy_n(copy.lists, kNumLists, move.lists);
  move.zero_missing = copy.zero_missing;
  move.skip_equal_ids = copy.caches[kSrc].same_memory(copy.caches[kDst]);
  move.rows = std::move(rows);
  return move;
}

}  // namespace

void match_formats(CacheCopy& copy, const char* op, const char* const names[2], Role loose) {
  const Cache &src = copy.caches[kSrc], &dst = copy.caches[kDst];
  if (src.joined.empty() && dst.joined.empty()) {
    copy.converts = converts(src, dst, op, names, loose);
    if (!copy.converts || (src.format.is_basic() && dst.format.is_basic() && dst.format.rule.is_default()))
      return;
  }
  for (int part = 0; part < src.num_parts; ++part) cut_spans(copy, part, op, names, loose);
  copy.converts =
      std::any_of(copy.spans.begin(), copy.spans.end(), [](const Span& span) { return !span.unchanged; });
  const double rows = double(src.size(kLayer)) * src.size(kHead) * (copy.by_token ? 1 : src.size(kToken));
  if (copy.converts && rows > kMaxIndex) {
    fail(ErrorKind::kValue, op, "a conversion of these formats takes at most ", kMaxIndex,
         " layers times heads times tokens in a block; got ", rows);
  }
}

void keep_formats(CacheCopy& copy) {
  const Cache& cache = copy.caches[kSrc];
  for (int part = 0; !cache.joined.empty() && part < cache.num_parts; ++part) {
    for (int member = 0; member < cache.num_members(part); ++member) {
      Span span{part, {member, 0, cache.member(part, member).width(part)}, {}, true};
      span.sources.push_back(span.dst);
      copy.spans.push_back(span);
    }
  }
}

void append_span_moves(const CacheCopy& copy, std::vector<Move>& moves) {
  if (!copy.by_token && copy.num_tokens == 0) return;
  std::vector<Span> converted;
  std::vector<Plane> planes;
  for (const Span& span : copy.spans) {
    // Beside a conversion, 16-bit numbers save a launch by going along with it.
    const DType type = copy.caches[kDst].member(span.part, span.dst.member).format.dtype;
    if (!span.unchanged || (copy.converts && is_16bit_float(type)))
      converted.push_back(span);
    else
      add_planes(copy, span, planes);
  }
  // The conversion comes first: through a buffer it overwrites whole rows.
  if (!converted.empty()) moves.push_back(row_move(copy, std::move(converted)));
  for (const Plane& plane : planes)
    append_byte_moves(copy, plane.sides[kSrc], plane.sides[kDst], plane.itemsize, moves);
}

std::string span_text(const RowCopy& rows, const Span& span) {
  auto text = [&](Role side, const Stretch& stretch) {
    const Cache& cache = rows.cache_of(side, span, stretch);
    return format_text(cache.format) +
           (cache.format.has_groups ? concatenate(" for groups of ", cache.scale_group(span.part)) : "");
  };
  std::string sources;
  for (const Stretch& source : span.sources) sources += (sources.empty() ? "" : " and ") + text(kSrc, source);
  return concatenate(span.dst.count, " of ", sources, " to ", text(kDst, span.dst));
}

}  // namespace kv
