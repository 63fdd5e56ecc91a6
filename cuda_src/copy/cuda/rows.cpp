// From the spans of a RowCopy to kernel launches.
#include "copy/cuda/rows.h"

#include <cmath>

#include "copy/cuda/copy.h"
#include "copy/cuda/thread_map.h"
#include "core/explanation.h"
#include "runtime/residence.h"

namespace kv::cuda {
namespace {

constexpr unsigned kScalarThreads = 128, kMostTeamThreads = 256;
constexpr int64_t kMostBatchLines = 256;
// The offsets within a line must fit 32 bits.
constexpr int64_t kMostRowStepBytes = (1 << 30) / kLongestLine;
// A thread takes this many items for each lookup, or in a small copy fewer, until each SM has this many CTAs.
constexpr int64_t kMostTurns = 12, kCtasPerSm = 20;
// The last CTAs of a launch take at most this many.
constexpr int64_t kShortTurns = 4;
constexpr int64_t kMostVectorNumbers = 1 << 20;

// Whether a part's rows are linear and contiguous, and aligned to `alignment` from their byte `start` on.
bool has_vectors(const Part& part, int itemsize, int64_t start, int alignment) {
  const Axis& dim = part.axes[kDim];
  if (dim.size > 1 && !(dim.is_strided() && dim.step.bytes == itemsize)) return false;
  int64_t bits = (part.origin.bytes + start) | (part.storage ? part.storage->address_bits : 0);
  for (int name = 0; name < kDim; ++name) {
    if (part.axes[name].split) return false;
    if (part.axes[name].size > 1) bits |= part.axes[name].step.bytes;
  }
  return bits % alignment == 0;
}

// What the kernel for vectors needs and a span lacks, or null.
const char* vector_obstacle(const RowCopy& rows, const Span& span) {
  if (span.sources.size() > 1) return "groups that lie in one part of a joined source";
  const int item = item_numbers(rows.cache_of(kDst, span, span.dst).format.bits());
  for (Role side : {kSrc, kDst}) {
    const Stretch& stretch = side == kSrc ? span.sources[0] : span.dst;
    const Cache& cache = rows.cache_of(side, span, stretch);
    const int bits = cache.format.bits();
    if (stretch.first % item || stretch.count % item || stretch.count > kMostVectorNumbers)
      return "heads of a multiple of 16 numbers";
    if (!has_vectors(cache.parts[span.part], cache.format.itemsize, stretch.first * bits / 8,
                     std::min(item * bits / 8, 16))) {
      return "contiguous, aligned heads, and no split axis";
    }
    if (!cache.format.has_token_scales()) continue;
    const int64_t group = cache.scale_group(span.part);
    if (group % item || (side == kDst && group > 32 * item))
      return "groups of a multiple of 16 numbers, up to 512";
    const int scale_bytes = scale_bytes_of(cache.format.scale_dtype);
    if (!has_vectors(cache.scales[span.part], scale_bytes, 0, scale_bytes))
      return "contiguous, aligned scales for a head, and no split axis";
  }
  return nullptr;
}

// Whether computed scales have at most four significant bits, and positive, normal reciprocals.
bool has_short_scales(const NumberView& view) {
  const Format& format = view.format;
  if (format.scale_dtype == kE8M0) return format.rule.min_scale <= 1 / kSmallestScale;
  int exponent;
  return format.scale_dtype == kE4M3 && !view.static_scales.at &&
         std::frexp(format.scale, &exponent) == 0.5f && std::abs(exponent) < 64;
}

LinearRows linear_rows(const PartView& view, int64_t start_bytes) {
  LinearRows rows{view.table ? view.table + view.origin.entries : nullptr, view.origin.bytes + start_bytes};
  for (int name = 0; name < kDim; ++name) {
    rows.bytes[name] = view.axes[name].step.bytes;
    rows.entries[name] = int32_t(view.axes[name].step.entries);
  }
  return rows;
}

class RowLauncher {
 public:
  RowLauncher(Launch& launch, const Move& move, HostIds& ids, int max_sms)
      : launch_(launch),
        rows_(*move.rows),
        loops_(row_loops(move)),
        num_sms_(device_info(launch.device).num_sms),
        max_sms_(max_sms < num_sms_ ? max_sms : 0) {
    describe_lists(launch, move, ids, params_);
  }

  void add(const Span& span) {
    if (const char* lacking = vector_obstacle(rows_, span)) return launch_scalars(span, lacking);
    const int src_bits = rows_.cache_of(kSrc, span, span.sources[0]).format.bits();
    const int dst_bits = rows_.cache_of(kDst, span, span.dst).format.bits();
    const bool is_tail = src_bits > 8 && dst_bits > 8;
    const bool fits = is_tail ? src_bits == tail_bits(src_bits_) && dst_bits == tail_bits(dst_bits_)
                              : src_bits == src_bits_ && dst_bits == dst_bits_;
    if (!fits || num_spans_ == VectorSpans::kMaxSpans) flush();
    if (num_spans_ == 0) {
      src_bits_ = is_tail && dst_bits == 32 ? 8 : src_bits;
      dst_bits_ = is_tail && dst_bits == 16 ? 8 : dst_bits;
    }
    VectorSpan& vectors = batch_.spans[num_spans_++] = describe(span, item_numbers(dst_bits));
    vectors.is_tail = is_tail;
    explain(span);
  }

  // Launches the spans that have gathered.
  void flush() {
    if (num_spans_ == 0) return;
    for (const RowLoop& loop : loops_) {
      if (launch_tokens(loop)) continue;
      const CopyGrid grid = divide_rows(loop);
      params_.loop = loop;
      launch_row_vectors(launch_, grid, params_, batch_, src_bits_, dst_bits_);
    }
    num_spans_ = 0;
  }

 private:
  auto view_of() {
    return [this](const Part& part) { return device_view(launch_, part, kAllLayers); };
  }

  // False, with nothing done, unless the spans make a TokenSpans.
  bool launch_tokens(const RowLoop& loop) const {
    const Role side = src_bits_ == 16 ? kDst : kSrc, plain = Role(1 - side);
    const RowParams::List& slots = params_.lists[side];
    const bool has_only_slots = loop.by_token && loop.by_pair[plain] && !loop.by_pair[side] &&
                                slots.array.data && !params_.lists[plain].present &&
                                !params_.lists[kTokenCounts].present;
    if (std::max(src_bits_, dst_bits_) != 16 || !has_only_slots || loop.counters[kLayer].size.value > 1 ||
        loop.first_pair || loop.skip_equal_ids || loop.zero_missing != (side == kSrc) || max_sms_) {
      return false;
    }
    TokenSpans tokens{slots.array,
                      uint32_t(slots.high) + 1,
                      loop.counters[kBlock].size.value,
                      loop.block_sizes[side],
                      loop.counters[kHead].size,
                      params_.faults};
    return launch_row_tokens(launch_, tokens, batch_.spans, num_spans_, src_bits_, dst_bits_);
  }

  // Whether the rows along an axis lie at small fixed steps in every span, and differ in nothing else.
  bool can_be_in_line(int axis) const {
    if (axis != kHead && (axis != kToken || params_.lists[kTokenCounts].present)) return false;
    auto is_plain = [&](const LinearRows& rows) {
      return !rows.entries[axis] && std::abs(rows.bytes[axis]) <= kMostRowStepBytes;
    };
    return std::all_of(batch_.spans, batch_.spans + num_spans_, [&](const VectorSpan& span) {
      return std::all_of(span.numbers, span.numbers + 2, is_plain) &&
             std::all_of(span.scales, span.scales + 2, is_plain) && !span.spare_bytes &&
             (axis != kHead || !(span.static_scales[kSrc].head_bytes | span.static_scales[kDst].head_bytes));
    });
  }

  // Makes lines of the loop's innermost axis, so that one lookup serves a good number of items.
  void choose_lines(const RowLoop& loop, int64_t widest) {
    batch_.line_rows = 1;
    for (int axis = 0; axis < kDim; ++axis) {
      const RowLoop::Counter& counter = loop.counters[axis];
      if (counter.stride.value > 1 || counter.size.value == 1 || !can_be_in_line(axis)) continue;
      batch_.line_rows = uint32_t(good_divisor(counter.size.value, widest));
      for (VectorSpan* span = batch_.spans; span != batch_.spans + num_spans_; ++span) {
        for (Role side : {kSrc, kDst}) {
          span->row_bytes[side] = int32_t(span->numbers[side].bytes[axis]);
          span->row_scale_bytes[side] = int32_t(span->scales[side].bytes[axis]);
        }
      }
    }
  }

  // Gives the CTAs of all spans about as many items.
  CopyGrid divide_rows(const RowLoop& loop) {
    VectorSpan *const first = batch_.spans, *const end = first + num_spans_;
    uint32_t widest = 0, row_places = 0;
    for (VectorSpan* span = first; span != end; ++span) {
      widest = std::max(widest, span->row_places.value);
      row_places += span->row_places.value;
    }
    choose_lines(loop, widest);
    const uint32_t team = std::min(widest * batch_.line_rows, kMostTeamThreads);
    const uint32_t threads = max_sms_ ? kMaxCtaThreads : ceil_div(fullest_teams(team) * team, 32u) * 32;
    const int64_t ctas = max_sms_ ? max_sms_ : kCtasPerSm * num_sms_;
    const int64_t round = row_turns(src_bits_, dst_bits_);
    const int64_t turns = std::min<int64_t>(
        ceil_div(int64_t{loop.num_rows} * row_places, ctas * threads * round) * round, kMostTurns);
    uint32_t most_teams = 0;
    for (VectorSpan* span = first; span != end; ++span) {
      span->line_places = span->row_places.value * batch_.line_rows;
      span->team_threads = FastDivmod::of(std::min(span->line_places, threads));
      span->teams = threads / span->team_threads.value;
      most_teams = std::max(most_teams, span->teams);
    }
    divide_lines(loop.num_rows / batch_.line_rows, most_teams, turns, threads);
    return grid_of(batch_.num_batches, threads);
  }

  // A stripe is one CTA's lines in the narrowest span, which has the most teams. As many lines as the GPU
  // holds at once are left to short stripes.
  void divide_lines(uint32_t lines, uint32_t most_teams, int64_t turns, uint32_t threads) {
    VectorSpan *const first = batch_.spans, *const end = first + num_spans_;
    const bool tapers = !max_sms_ && most_teams * turns <= kMostBatchLines;
    auto count_lines = [&](uint32_t teams, uint32_t (&counts)[2]) {
      counts[0] = uint32_t(std::min(teams * turns, kMostBatchLines));
      counts[1] = tapers ? uint32_t(teams * std::min(turns, kShortTurns)) : counts[0];
    };
    count_lines(most_teams, batch_.stripe_lines);
    uint32_t stripe_ctas = 0;
    for (VectorSpan* span = first; span != std::end(batch_.spans); ++span) {
      span->first_cta = stripe_ctas;
      if (span >= end) continue;
      count_lines(span->teams, span->cta_lines);
      stripe_ctas += ceil_div(batch_.stripe_lines[0], span->cta_lines[0]);
    }
    const uint32_t resident_stripes = num_sms_ * (kMaxCtaThreads / threads) / stripe_ctas;
    const uint32_t all_whole = lines / batch_.stripe_lines[0];
    batch_.whole_stripes = all_whole - std::min(all_whole, resident_stripes);
    const uint32_t short_stripes =
        ceil_div(lines - batch_.whole_stripes * batch_.stripe_lines[0], batch_.stripe_lines[1]);
    batch_.stripe_ctas = FastDivmod::of(stripe_ctas);
    batch_.num_batches = (batch_.whole_stripes + short_stripes) * stripe_ctas;
  }

  CopyGrid grid_of(unsigned ctas, unsigned threads) const {
    return {max_sms_ ? std::min<unsigned>(ctas, max_sms_) : ctas, threads, max_sms_ != 0};
  }

  void explain(const Span& span) const {
    if (!launch_.explanation) return;
    explain_route(launch_, kKernelRoute, span_text(rows_, span),
                  max_sms_ ? concatenate(", on ", max_sms_, " SMs") : "");
  }

  VectorSpan describe(const Span& span, uint32_t item) {
    VectorSpan vectors{};
    vectors.unchanged = span.unchanged;
    vectors.group_items = 1;
    for (Role side : {kSrc, kDst}) {
      const Stretch& stretch = side == kSrc ? span.sources[0] : span.dst;
      const NumberView view = number_view(rows_.cache_of(side, span, stretch), span.part, view_of());
      vectors.numbers[side] = linear_rows(view.numbers, stretch.first * view.format.bits() / 8);
      vectors.static_scales[side] = view.static_scales;
      vectors.formats[side] = view.format;
      if (!view.format.has_token_scales()) continue;
      const int64_t group = view.group.value, scale_bytes = scale_bytes_of(view.format.scale_dtype);
      vectors.scales[side] = linear_rows(view.scales, stretch.first / group * scale_bytes);
      if (side == kSrc) {
        vectors.src_group_items = FastDivmod::of(uint32_t(group / item));
        vectors.first_src_item = uint32_t(stretch.first % group / item);
        continue;
      }
      vectors.divides_in_halves = vectors.formats[kSrc].dtype == kBFloat16 && has_short_scales(view);
      vectors.finder = {view.format.rule, view.format.dtype};
      vectors.group_items = uint32_t(group / item);
      vectors.lane_bits = bits_for(vectors.group_items);
      vectors.spare_start = int32_t(stretch.count / group * scale_bytes);
      if (stretch.first + stretch.count == view.scales.axes[kDim].size * group)
        vectors.spare_bytes = view.spare_bytes;
    }
    vectors.row_places =
        FastDivmod::of(uint32_t(span.dst.count / item / vectors.group_items) << vectors.lane_bits);
    return vectors;
  }

  void launch_scalars(const Span& span, const char* lacking) {
    SpanView view;
    describe_span(rows_, span, view_of(), view);
    explain(span);
    explain_reason(launch_, "vectors need ", lacking);
    const unsigned threads = max_sms_ ? kMaxCtaThreads : kScalarThreads;
    for (const RowLoop& loop : loops_) {
      params_.loop = loop;
      launch_row_scalars(launch_, grid_of(ceil_div(loop.num_rows, threads / 32), threads), params_, view);
    }
  }

  Launch& launch_;
  const RowCopy& rows_;
  const std::vector<RowLoop> loops_;
  const int num_sms_, max_sms_;
  RowParams params_;
  // The launch that is gathering spans, and its kernel's widths.
  VectorSpans batch_;
  int num_spans_ = 0, src_bits_ = 0, dst_bits_ = 0;
};

}  // namespace

void describe_lists(Launch& launch, const Move& move, HostIds& ids, RowParams& params) {
  const bool inlined = ids.count <= kMaxInlineIds;
  for (int index = 0; index < kNumLists; ++index) {
    const Ids& given = move.lists[index];
    RowParams::List& list = params.lists[index];
    list = {{}, 0, int32_t(given.rule.high), given.rule.kind, given.place != Ids::kAbsent};
    if (given.place == Ids::kOnGpu) {
      list.array = given.on_gpu;
    } else if (list.present && inlined) {
      list.first_inline = int32_t(given.first_host_id);
    } else if (list.present) {
      list.array.data =
          reinterpret_cast<char*>(const_cast<int32_t*>(ids.on_gpu(launch) + given.first_host_id));
      list.array.strides[0] = sizeof(int32_t);
    }
  }
  if (inlined) std::copy_n(ids.data, ids.count, params.inline_ids);
  params.faults = fault_sink(launch);
}

void run_row_kernels(Launch& launch, const Move& move, HostIds& ids, int max_sms) {
  RowLauncher launcher(launch, move, ids, max_sms);
  for (const Span& span : move.rows->spans) launcher.add(span);
  launcher.flush();
}

}  // namespace kv::cuda
