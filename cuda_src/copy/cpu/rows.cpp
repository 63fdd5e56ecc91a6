// A span of a row is widened into a buffer, and narrowed from there one group at a time.
#include "copy/cpu/copy.h"
#include "copy/plan/row_loop.h"
#include "core/explanation.h"
#include "core/row_convert.h"
#include "runtime/threads.h"

namespace kv::cpu {
namespace {

const Route kRowsRoute("cpu rows");

// For an unchanged span, whose numbers have 16 bits.
void copy_span(const SpanView& span, const RowPair& pair) {
  const SpanView::Source& source = span.sources[0];
  const NumberView::Row from = source.view.row(pair.sides[kSrc]), to = span.dst.row(pair.sides[kDst]);
  for (int64_t dim = 0; dim < span.width; ++dim)
    memmove(span.dst.address(to, span.dst_first + dim), source.view.address(from, source.shift + dim), 2);
}

void convert_span(const SpanView& span, const RowPair& pair, float* values) {
  if (pair.zeros) std::fill_n(values, span.width, 0.f);
  for (int64_t index = 0, dim = 0; !pair.zeros && index < span.num_sources; dim = span.sources[index++].end) {
    const SpanView::Source& source = span.sources[index];
    read_numbers(source.view, pair.sides[kSrc], source.shift + dim, source.end - dim, values + dim);
  }
  write_numbers(span.dst, pair.sides[kDst], span.dst_first, span.width, values);
}

}  // namespace

void run_rows(const Launch& launch, const Move& move, const int32_t* host_ids) {
  const RowCopy& rows = *move.rows;
  if (launch.explanation) {
    for (const Span& span : rows.spans) explain_route(launch, kRowsRoute, span_text(rows, span));
    return;
  }
  std::vector<SpanView> spans(rows.spans.size());
  int64_t width = 0;
  for (size_t index = 0; index < spans.size(); ++index) {
    describe_span(
        rows, rows.spans[index], [](const Part& part) { return host_view(part, kAllLayers); }, spans[index]);
    width += spans[index].width;
  }
  auto entries = [&](uint32_t pair, int32_t (&found)[kNumLists]) {
    for (int list = 0; list < kNumLists; ++list) {
      if (move.lists[list].place != Ids::kAbsent)
        found[list] = host_ids[move.lists[list].first_host_id + pair];
    }
  };
  for (const RowLoop& loop : row_loops(move)) {
    parallel_for(loop.num_rows, kGrainBytes / 8 / width, [&](int64_t begin, int64_t end) {
      std::vector<float> values(width);
      RowPair pair;
      for (int64_t row = begin; row < end; ++row) {
        if (!loop.find(loop.spell(uint32_t(row)), entries, pair)) continue;
        for (const SpanView& span : spans)
          span.unchanged && !pair.zeros ? copy_span(span, pair) : convert_span(span, pair, values.data());
      }
    });
  }
}

}  // namespace kv::cpu
