#include "copy/plan/pairs.h"

#include <utility>

#include "core/error.h"

namespace kv {
namespace {

// Non-negative ids, in time and memory that grow with their number and not with the cache.
class IdSet {
 public:
  explicit IdSet(int64_t capacity)
      : bits_(65 - __builtin_clzll(capacity | 1)), buckets_(size_t{1} << bits_, -1) {}

  bool contains(int32_t id) { return find(id) == id; }
  bool insert(int32_t id) { return std::exchange(find(id), id) != id; }

 private:
  int32_t& find(int32_t id) {
    size_t bucket = uint64_t(id) * 0x9e3779b97f4a7c15 >> (64 - bits_);
    while (buckets_[bucket] != -1 && buckets_[bucket] != id) bucket = (bucket + 1) & (buckets_.size() - 1);
    return buckets_[bucket];
  }

  int bits_;
  std::vector<int32_t> buckets_;
};

}  // namespace

Ids PairLists::add(const View& list, IndexRule rule, const char* op, const char* name) {
  if (list.ndim != 1) fail(ErrorKind::kValue, op, name, " must have one axis; got shape ", shape_text(list));
  int64_t count = list.shape[0];
  if (count > kMaxIndex)
    fail(ErrorKind::kValue, op, name, " may hold at most ", kMaxIndex, " entries; got ", count);
  if (list.device != kHost) return {Ids::kOnGpu, IndexArray<1>(list), 0, rule, is_unsigned(list.dtype)};

  int64_t first = host_ids_.size();
  host_ids_.resize(first + count);
  check_indices(op, name, list, rule, {0, 0, count}, host_ids_.data() + first);
  return {Ids::kOnHost, {}, first, rule};
}

void PairLists::check_conflicts(const Ids (&lists)[kNumLists], int64_t num_pairs, bool same_cache,
                                const char* op) const {
  if (num_pairs < 2 || lists[kSrcIds].place != Ids::kOnHost || lists[kDstIds].place != Ids::kOnHost) return;
  auto entries = [&](List list) {
    return lists[list].place == Ids::kOnHost ? &host_ids_[lists[list].first_host_id] : nullptr;
  };
  const int32_t *src = entries(kSrcIds), *dst = entries(kDstIds), *counts = entries(kTokenCounts);
  auto copies = [&](int64_t pair) {
    return src[pair] >= 0 && dst[pair] >= 0 && !(counts && counts[pair] <= 0) &&
           !(same_cache && src[pair] == dst[pair]);
  };
  IdSet written(num_pairs);
  for (int64_t pair = 0; pair < num_pairs; ++pair) {
    if (copies(pair) && !written.insert(dst[pair])) {
      fail(ErrorKind::kValue, op, "dst_ids must name each block once; got block ", dst[pair], " twice");
    }
  }
  for (int64_t pair = 0; same_cache && pair < num_pairs; ++pair) {
    if (copies(pair) && written.contains(src[pair])) {
      fail(ErrorKind::kValue, op,
           "within one cache dst_ids must not name a block that src_ids reads; got block ", src[pair],
           " in both");
    }
  }
}

}  // namespace kv
