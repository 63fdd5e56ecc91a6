#include "copy/api.h"

#include <optional>

#include "copy/plan/spans.h"
#include "core/explanation.h"
#include "indices/api.h"
#include "runtime/device.h"
#include "runtime/memory.h"
#include "runtime/peers.h"

namespace kv {
namespace {

const Route kDirectWriteRoute("direct write");

// Appends a GPU list's entries, of which a bad one gets the treatment that a kernel gives it.
void fetch_list(Launch& launch, const Ids& ids, int64_t num_pairs, std::vector<int32_t>& host_ids) {
  DType type = ids.on_gpu.wide ? kInt64 : kInt32;
  std::vector<char> raw(num_pairs * bytes_of(type), -1);
  View there{ids.on_gpu.data, launch.device, type, bytes_of(type), 1, {num_pairs}, {ids.on_gpu.strides[0]}};
  View here{raw.data(), kHost, type, bytes_of(type), 1, {num_pairs}, {bytes_of(type)}};
  copy_array(launch, there, here);
  const IndexArray<1> entries(here);
  for (int64_t pair = 0; pair < num_pairs; ++pair) {
    int64_t entry = entries.load(pair);
    if (!ids.rule.admits(entry)) {
      cuda::record_fault(launch, ids.rule.kind, entry);
      entry = ids.rule.kind == kBadTokenCount && entry > 0 ? ids.rule.high : -1;
    }
    host_ids.push_back(int32_t(entry));
  }
}

// Moves the GPU lists of some moves to the host, each once.
void fetch_gpu_lists(Launch& launch, std::vector<Move>& moves, int64_t num_pairs,
                     std::vector<int32_t>& host_ids) {
  std::vector<Ids> fetched;
  for (Move& move : moves) {
    for (Ids& ids : move.lists) {
      if (ids.place != Ids::kOnGpu) continue;
      auto known = std::find_if(fetched.begin(), fetched.end(), [&](const Ids& other) {
        return other.on_gpu.data == ids.on_gpu.data && other.on_gpu.same_layout(ids.on_gpu) &&
               other.rule.kind == ids.rule.kind && other.rule.high == ids.rule.high;
      });
      if (known == fetched.end()) {
        known = fetched.insert(known, {Ids::kOnGpu, ids.on_gpu, int64_t(host_ids.size()), ids.rule});
        fetch_list(launch, ids, num_pairs, host_ids);
      }
      ids = {Ids::kOnHost, {}, known->first_host_id, ids.rule};
    }
  }
}

// Replaces the unsigned GPU lists of some moves by signed copies, each once.
void widen_gpu_lists(Launch& launch, std::vector<Move>& moves, int64_t num_pairs) {
  std::vector<std::pair<IndexArray<1>, IndexArray<1>>> widened;
  for (Move& move : moves) {
    for (Ids& ids : move.lists) {
      if (!ids.is_unsigned) continue;
      const IndexArray<1> given = ids.on_gpu;
      auto known = std::find_if(widened.begin(), widened.end(), [&](const auto& pair) {
        return pair.first.data == given.data && pair.first.same_layout(given);
      });
      if (known == widened.end()) {
        DType type = given.wide ? kUInt64 : kUInt32;
        View list{given.data, launch.device, type, bytes_of(type), 1, {num_pairs}, {given.strides[0]}};
        known = widened.emplace(known, given, IndexArray<1>(kernel_indices(launch, list, "indices")));
      }
      ids.on_gpu = known->second;
      ids.is_unsigned = false;
    }
  }
}

// With `dry`, only checks. Returns whether the host has work to do.
bool run_moves(Launch& launch, const CopyOptions& options, std::vector<Move>& moves, int64_t num_pairs,
               cuda::HostIds& ids, cuda::PackBuffer* shared_buffer = nullptr, bool dry = false) {
  std::optional<cuda::DeviceScope> scope;
  if (launch.device != kHost) scope.emplace(launch);
  cuda::PackBuffer own_buffer, &pack_buffer = shared_buffer ? *shared_buffer : own_buffer;
  Router router(launch, options, ids, pack_buffer);
  bool involves_host = router.prepare(moves.data(), moves.size());
  if (dry) return involves_host;
  widen_gpu_lists(launch, moves, num_pairs);
  if (involves_host && launch.device != kHost) {
    std::vector<int32_t> all(ids.data, ids.data + ids.count);
    fetch_gpu_lists(launch, moves, num_pairs, all);
    if (all.size() > ids.count) {
      cuda::HostIds with_fetched{all.data(), all.size()};
      Router(launch, options, with_fetched, pack_buffer).run(moves.data(), moves.size());
      return true;
    }
  }
  router.run(moves.data(), moves.size());
  return involves_host;
}

cuda::HostIds host_ids_of(const PairLists& lists) {
  return {lists.host_ids().data(), lists.host_ids().size()};
}

// The copy's other side holds the tokens.
void move_tokens(Launch& launch, CacheCopy& copy, const Cache& whole, int64_t layer, const View& slots,
                 Role cache_side) {
  Cache& cache = copy.caches[cache_side] = whole;
  if (layer >= 0) cache.select(kLayer, layer, 1, 1);
  const char* names[2];
  names[cache_side] = "cache";
  names[1 - cache_side] = cache_side == kDst ? "key" : "the result";
  copy.by_token = true;
  match_formats(copy, launch.op, names, Role(1 - cache_side));
  PairLists lists;
  copy.lists[cache_side] = lists.add(slots, IndexRule::ids(kBadSlot, cache.num_slots()), launch.op, "slots");
  copy.num_pairs = slots.shape[0];
  copy.zero_missing = cache_side == kSrc;
  // An engine makes this call for every layer of every step, so it allocates nothing.
  thread_local std::vector<Move> spare;
  std::vector<Move>& moves = spare;
  moves.clear();
  append_moves(copy, moves);
  cuda::HostIds ids = host_ids_of(lists);
  run_moves(launch, {}, moves, copy.num_pairs, ids);
}

void move_tokens(Launch& launch, const Cache& cache, int64_t layer, const View& key, const View& value,
                 const View& slots, Role cache_side) {
  CacheCopy copy;
  describe_tokens(key, cache.num_parts == 2 ? &value : nullptr, copy.caches[1 - cache_side]);
  move_tokens(launch, copy, cache, layer, slots, cache_side);
}

void write_directly(Launch& launch, TokenWrite& write, const View& slots) {
  explain_route(launch, kDirectWriteRoute);
  cuda::DeviceScope scope(launch);
  if (is_unsigned(slots.dtype)) write.slots = IndexArray<1>(kernel_indices(launch, slots, "slots"));
  cuda::run_token_write(launch, write);
}

int64_t count_tokens(const CacheCopy& copy, const std::vector<int32_t>& host_ids) {
  int64_t tokens = 0;
  for (int64_t pair = 0; pair < copy.num_pairs; ++pair) {
    auto entry = [&](List list, int64_t otherwise) -> int64_t {
      const Ids& ids = copy.lists[list];
      return ids.place == Ids::kOnHost ? host_ids[ids.first_host_id + pair] : otherwise;
    };
    if (entry(kSrcIds, 0) >= 0 && entry(kDstIds, 0) >= 0)
      tokens += copy.by_token ? 1 : std::max<int64_t>(entry(kTokenCounts, copy.num_tokens), 0);
  }
  return tokens;
}

}  // namespace

void CopyJob::begin(const char* op, bool by_token, const CopyOptions& options) {
  op_ = op;
  by_token_ = by_token;
  options_ = options;
}

Ids CopyJob::add_list(const View& list, IndexRule rule, const char* name) {
  Ids ids = lists_.add(list, rule, op_, name);
  if (ids.place == Ids::kOnGpu && list.shape[0]) gpu_lists_.push_back(list);
  return ids;
}

int CopyJob::add_ids(const View& view, const Cache& cache, const char* name) {
  IndexRule rule = by_token_ ? IndexRule::ids(kBadSlot, cache.num_slots())
                             : IndexRule::ids(kBadBlockId, cache.size(kBlock));
  for (size_t index = 0; view.ndim == 1 && index < id_lists_.size(); ++index) {
    const IdList& known = id_lists_[index];
    if (known.data == view.data && known.stride == view.strides[0] && known.count == view.shape[0] &&
        known.dtype == view.dtype && known.ids.rule.high == rule.high) {
      return int(index);
    }
  }
  Ids ids = add_list(view, rule, name);
  if (!id_lists_.empty() && view.shape[0] != id_lists_[0].count) {
    fail(ErrorKind::kValue, op_, name, " must have as many entries as ", id_lists_[0].name, ", ",
         id_lists_[0].count, "; got ", view.shape[0]);
  }
  id_lists_.push_back({view.data, view.strides[0], view.shape[0], view.dtype, ids, name});
  return int(id_lists_.size()) - 1;
}

void CopyJob::limit_tokens(const View& counts, const Cache& cache) {
  counts_ = add_list(counts, IndexRule::token_counts(cache.size(kToken)), "num_tokens");
  num_counts_ = counts.shape[0];
}

void CopyJob::add_caches(const Cache& src, const Cache& dst, int src_ids, int dst_ids, int64_t src_head,
                         int64_t dst_head, int64_t num_heads) {
  CacheCopy& copy = copies_.emplace_back();
  copy.caches[kSrc] = src;
  copy.caches[kDst] = dst;
  if (num_heads != src.size(kHead)) copy.caches[kSrc].select(kHead, src_head, 1, num_heads);
  if (num_heads != dst.size(kHead)) copy.caches[kDst].select(kHead, dst_head, 1, num_heads);
  const char* names[] = {"src", "dst"};
  copy.by_token = by_token_;
  match_formats(copy, op_, names);
  copy.lists[kSrcIds] = id_lists_[src_ids].ids;
  copy.lists[kDstIds] = id_lists_[dst_ids].ids;
  copy.lists[kTokenCounts] = counts_;
  copy.num_pairs = id_lists_[src_ids].count;
  copy.num_tokens = num_tokens_ < 0 ? src.size(kToken) : num_tokens_;
  if (counts_.place != Ids::kAbsent && num_counts_ != copy.num_pairs) {
    fail(ErrorKind::kValue, op_, "num_tokens must be an int or have an entry for each of the ",
         copy.num_pairs, " pairs; got ", num_counts_);
  }
  if (!by_token_ && copy.num_tokens)
    lists_.check_conflicts(copy.lists, copy.num_pairs, copy.caches[kSrc].same_memory(copy.caches[kDst]), op_);
}

std::vector<Move> CopyJob::describe(int64_t first_layer, int64_t num_layers) const {
  std::vector<Move> moves;
  moves.reserve(copies_.size());
  for (const CacheCopy& whole : copies_) {
    if (num_layers == whole.caches[kSrc].size(kLayer)) {
      append_moves(whole, moves);
      continue;
    }
    CacheCopy copy = whole;
    for (Cache& cache : copy.caches) cache.select(kLayer, first_layer, 1, num_layers);
    append_moves(copy, moves);
  }
  return moves;
}

int64_t CopyJob::written_bytes() const {
  int64_t bytes = 0;
  for (const CacheCopy& copy : copies_)
    bytes += count_tokens(copy, lists_.host_ids()) * copy.caches[kDst].token_bytes();
  return bytes;
}

void CopyJob::snapshot_gpu_lists(Launch& launch, Launch& runner) {
  for (View& list : gpu_lists_) {
    View snapshot = list;
    snapshot.make_contiguous();
    snapshot.device = launch.device;
    std::shared_ptr<char> memory = cuda::shared_scratch(launch, list.size() * list.itemsize);
    runner.held.push_back(memory);
    snapshot.data = memory.get();
    copy_array(launch, list, snapshot);
    const IndexArray<1> original(list);
    for (CacheCopy& copy : copies_) {
      for (Ids& ids : copy.lists) {
        if (ids.place == Ids::kOnGpu && ids.on_gpu.data == original.data && ids.on_gpu.same_layout(original))
          ids.on_gpu = IndexArray<1>(snapshot);
      }
    }
    list = snapshot;
  }
}

bool CopyJob::check(Launch& launch) {
  if (copies_.empty()) return false;
  for (const View& list : gpu_lists_) {
    if (list.device == launch.device) continue;
    cuda::enable_peer_access(launch.device, list.device, op_);
    cuda::require_access(cuda::memory_access(launch.device, list.data, op_), false, launch.device,
                         list.device, op_);
  }
  std::vector<Move> moves = describe(0, copies_[0].caches[kSrc].size(kLayer));
  return run_moves(launch, options_, moves, copies_[0].num_pairs, host_ids_, nullptr, true);
}

int64_t CopyJob::layers_per_step(Launch& launch) {
  std::vector<Move> layer = describe(0, 1), whole = describe(0, copies_[0].caches[kSrc].size(kLayer));
  if (layer.empty()) return 1;
  cuda::DeviceScope scope(launch);
  return Router(launch, options_, host_ids_, pack_buffer_).layers_per_step(layer[0], whole[0]);
}

void CopyJob::run(Launch& launch, int64_t first_layer, int64_t num_layers) {
  if (copies_.empty()) return;
  if (!host_ids_.data) host_ids_ = host_ids_of(lists_);
  std::vector<Move> moves = describe(first_layer, num_layers);
  run_moves(launch, options_, moves, copies_[0].num_pairs, host_ids_, &pack_buffer_);
}

cuda::StepFunction CopyJob::in_steps(Launch& launch, int64_t least_layers, bool fits_route) {
  return [this, &launch, step_layers = least_layers, fits_route](int64_t first) mutable {
    if (copies_.empty()) return step_layers;
    const int64_t left = copies_[0].caches[kSrc].size(kLayer) - first;
    if (first == 0 && fits_route && step_layers < left)
      step_layers = std::max(step_layers, layers_per_step(launch));
    const int64_t count = std::min(step_layers, left);
    run(launch, first, count);
    return count;
  };
}

void write_tokens(Launch& launch, const Cache& cache, int64_t layer, const View& key, const View& value,
                  const View& slots) {
  TokenWrite write;
  if (const char* lacking = plan_token_write(cache, layer, key, value, slots, write)) {
    move_tokens(launch, cache, layer, key, value, slots, kDst);
    if (cache.device != kHost) explain_reason(launch, "the direct write needs ", lacking);
    return;
  }
  write_directly(launch, write, slots);
}

void write_joined_tokens(Launch& launch, const Cache& cache, int64_t layer, const View* keys, int num_keys,
                         const View& value, const View& slots) {
  TokenWrite write;
  if (!plan_joined_write(cache, layer, keys, num_keys, slots, write))
    return write_directly(launch, write, slots);
  CacheCopy copy;
  Cache &tokens = copy.caches[kSrc], member;
  describe_tokens(keys[0], cache.num_parts == 2 ? &value : nullptr, tokens);
  const Format format = tokens.format;
  for (int index = 0; index < num_keys; ++index) {
    describe_tokens(keys[index], nullptr, member);
    tokens.join(member);
  }
  tokens.format = format;  // of the values
  move_tokens(launch, copy, cache, layer, slots, kDst);
}

void read_tokens(Launch& launch, const Cache& cache, int64_t layer, const View& key, const View& value,
                 const View& slots) {
  move_tokens(launch, cache, layer, key, value, slots, kSrc);
}

void copy_array(Launch& launch, const View& src, const View& dst) {
  if (src.size() == 0) return;
  std::vector<Move> moves{move_between(src, dst)};
  cuda::HostIds ids;
  run_moves(launch, {}, moves, 0, ids);
}

void gather_rows(Launch& launch, const View& x, const View& row_map, const View& out, const char* map_name) {
  if (x.shape[0] > kMaxIndex)
    fail(ErrorKind::kValue, launch.op, "x may have at most ", kMaxIndex, " rows; got ", x.shape[0]);
  PairLists lists;
  Ids rows = lists.add(row_map, IndexRule::ids(kBadRow, x.shape[0]), launch.op, map_name);
  if (out.size() == 0) return;
  View one_row = x;
  one_row.shape[0] = out.shape[0];
  one_row.strides[0] = 0;
  std::vector<Move> moves{move_between(one_row, out)};
  Move& move = moves[0];
  if (out.shape[0] > 1) move.axes[move.axes.size() - 1].pairs = 1;
  if (x.shape[0] > 1) move.operands[kSrc].digits.push_back({x.shape[0], {x.strides[0], 0}});
  move.lists[kSrcIds] = rows;
  move.zero_missing = true;
  cuda::HostIds ids = host_ids_of(lists);
  run_moves(launch, {}, moves, out.shape[0], ids);
}

}  // namespace kv
