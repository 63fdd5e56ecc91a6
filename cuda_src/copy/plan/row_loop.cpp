#include "copy/plan/row_loop.h"

namespace kv {
namespace {

// Across the link the host's transactions are the scarce ones. Else it is the narrower side whose short rows
// and scales gain most from being visited in order.
Role lead_side(const RowCopy& rows) {
  const Span& span = rows.spans[0];
  if ((rows.caches[kSrc].device == kHost) != (rows.caches[kDst].device == kHost))
    return rows.caches[kSrc].device == kHost ? kSrc : kDst;
  const int src_bits = rows.cache_of(kSrc, span, span.sources[0]).format.bits();
  return src_bits < rows.cache_of(kDst, span, span.dst).format.bits() ? kSrc : kDst;
}

}  // namespace

std::vector<RowLoop> row_loops(const Move& move) {
  const RowCopy& rows = *move.rows;
  const Span& span = rows.spans[0];
  const Role lead = lead_side(rows);
  const Axis* axes =
      rows.cache_of(lead, span, lead == kSrc ? span.sources[0] : span.dst).parts[span.part].axes;
  auto distance = [&](AxisName name) {
    const bool steps_by_token = name == kBlock && rows.by_token && axes[kToken].size > 1;
    return axes[steps_by_token ? kToken : name].step.distance();
  };
  AxisName order[] = {kHead, kToken, kBlock, kLayer};
  std::sort(order, order + kDim, [&](AxisName a, AxisName b) { return distance(a) < distance(b); });

  RowLoop loop{};
  loop.by_token = rows.by_token;
  loop.zero_missing = move.zero_missing;
  loop.skip_equal_ids = move.skip_equal_ids;
  for (Role side : {kSrc, kDst}) {
    loop.block_sizes[side] = FastDivmod::of(uint32_t(rows.caches[side].size(kToken)));
    loop.by_pair[side] = rows.by_pair[side];
    loop.first_pairs[side] = uint32_t(rows.first_pairs[side]);
  }
  std::vector<RowLoop> loops;
  const int64_t most_pairs = kMaxIndex / rows.pair_rows();
  for (int64_t pair = 0; pair < rows.num_pairs; pair += most_pairs) {
    const int64_t sizes[] = {axes[kLayer].size, std::min(most_pairs, rows.num_pairs - pair), rows.num_tokens,
                             axes[kHead].size};
    loop.first_pair = uint32_t(move.first_pair + pair);
    loop.num_rows = 1;
    for (AxisName name : order) {
      loop.counters[name] = {FastDivmod::of(loop.num_rows), FastDivmod::of(uint32_t(sizes[name]))};
      loop.num_rows *= uint32_t(sizes[name]);
    }
    loops.push_back(loop);
  }
  return loops;
}

}  // namespace kv
