#include "attention/cuda/schedule.h"

#include <algorithm>

#include "runtime/tensor_map.h"

namespace kv {
namespace {

constexpr int kMinSplitKeys = 256;        // fewer are not worth a merge
constexpr int kMinDecodeSplitKeys = 128;  // in the decode kernel, which merges without another launch
constexpr int kStaticSharedBytes = 1024;  // of the decode kernel, with the padding after them
constexpr int kTiledCtasPerSm = 2;
constexpr int kMinWorkers = 16;  // with fewer for each head, whole workers fill the SMs badly
constexpr int kMaxBalancedEntries = 1 << 24;
constexpr int kStartRounds = 4;  // what starting and ending a sequence costs, in tiles for each warp
// Reads that leave L2 first spare it the writing back of other kernels' data, but stream a little slower.
constexpr double kMaxEvictFirstBytes = 384 << 20;
// A batch that reads less is over before the prefill kernel and its merge would have repaid their launches.
constexpr double kMaxRereadBytes = 32 << 20;
// A small batch goes to the decode kernel, whose tiles of rows read their keys again, mostly from L2. Counted
// in tiles of 16 rows, these are the most bytes for which those beat tiles of 32 or the other kernels, and
// for which tiles of 32 do.
constexpr double kMaxHalvedBytes = 24e6, kMaxTinyBytes = 48e6, kMaxSmallBytes = 140e6;
// With 32 rows of heads over 64, the decode kernel is slow to start and end a sequence. The persistent kernel
// hides that.
constexpr int kMostShortKeys = 4096;

bool is_multiple(const void* address, int bytes) { return reinterpret_cast<uintptr_t>(address) % bytes == 0; }

// Whether every token's row starts at a multiple of `bytes`, at an address linear in block, token and head.
bool has_aligned_rows(const PartView& part, int bytes) {
  auto is_aligned = [&](AxisName name) {
    return part.axes[name].is_strided() && part.axes[name].step.bytes % bytes == 0;
  };
  return !part.table && part.origin.bytes % bytes == 0 && is_aligned(kBlock) && is_aligned(kToken) &&
         is_aligned(kHead);
}

// What the tensor-core kernels need and the call lacks, or null.
const char* tensor_core_obstacle(const AttentionProblem& problem, const CacheLayer& layer, GpuShape gpu) {
  const Format& format = layer.format;
  const bool is_nvfp4 = format.is_packed() && format.scale_dtype == kE4M3;
  if (!format.is_basic() && !is_nvfp4)
    return "NVFP4, or numbers of 8 bits or more with at most one float32 scale a head";
  if (!is_16bit_float(problem.q_dtype)) return "16-bit queries, or fp8 ones";
  if (format.bits() > 8 && (format.dtype != problem.q_dtype || format.is_scaled()))
    return "a cache of 8 bits, or of the queries' dtype";
  const RowArray& q = problem.q;
  if (q.dim_bytes != 2 || !is_multiple(q.data, 4) || (q.sequence_bytes | q.query_bytes | q.head_bytes) % 4)
    return "contiguous queries that are aligned to 4 bytes";
  for (int part = 0; part < 2; ++part) {
    const Axis& dim = layer.parts[part].axes[kDim];
    if (!dim.is_strided() || dim.step.bytes != format.itemsize) return "contiguous keys and values";
    const Axis& groups = layer.scales[part].axes[kDim];
    if (is_nvfp4 && (2 * dim.size > kMaxTensorDim || dim.size != 8 * groups.size || groups.size % 4 ||
                     !groups.is_strided() || groups.step.bytes != 1))
      return "NVFP4 heads of 64, 128, 192 or 256 numbers, with contiguous scales for groups of 16";
    if (dim.size > (gpu.is_hopper ? sm90::kMaxDim : kMaxTensorDim) || dim.size * format.itemsize % 16 != 0)
      return "heads of up to 256 numbers, 512 on Hopper, and a multiple of 16 bytes";
    if (!has_aligned_rows(layer.parts[part], 16))
      return "a layer in one array, with no split axis and heads aligned to 16 bytes";
    if (format.has_scale_arrays() && !has_aligned_rows(layer.scales[part], 4))
      return "a layer's scales in one array, with no split axis and aligned to 4 bytes";
  }
  return nullptr;
}

// The most keys that the rows of one tile can see.
int max_keys(const AttentionProblem& problem, int tile_rows) {
  return int(std::min<int64_t>(problem.max_length, int64_t(problem.window) + tile_rows));
}

int useful_splits(const AttentionProblem& problem, int tile_rows) {
  return std::clamp(max_keys(problem, tile_rows) / kMinSplitKeys, 1, kMaxSplits);
}

// The caller's count, as far as a grid can hold it.
int allowed_splits(const AttentionProblem& problem, int64_t tiles, int64_t wanted) {
  int64_t room = kMaxAttentionCount / (tiles * problem.num_kv_heads);
  return int(std::clamp<int64_t>(std::min(wanted, room), 1, kMaxSplits));
}

int rows_of_longest(const AttentionProblem& problem) {
  return problem.num_queries * int(problem.group.value);
}

int widest_dim(const AttentionProblem& problem) { return std::max(problem.head_dim, problem.value_dim); }

int padded_value_dim(const AttentionProblem& problem) { return ceil_div(problem.value_dim, 4) * 4; }

AttentionPass tiled_pass(const AttentionProblem& problem, int tile_rows, int64_t num_splits, GpuShape gpu) {
  int64_t tiles = problem.num_tiles(tile_rows);
  int64_t spare = gpu.num_sms * kTiledCtasPerSm / (tiles * problem.num_kv_heads);
  int64_t wanted = num_splits ? num_splits : std::min<int64_t>(spare, useful_splits(problem, tile_rows));
  int splits = allowed_splits(problem, tiles, wanted);
  return {int(tiles * splits), splits, std::min(tile_rows, rows_of_longest(problem)),
          padded_value_dim(problem), int(tiles * splits * problem.num_kv_heads)};
}

bool nearly_fills(int64_t used, int room) { return used >= room - (room >> kEvenSlackShift); }

void schedule_decode(const AttentionCall& call, const AttentionProblem& problem, GpuShape gpu,
                     AttentionSchedule& schedule) {
  DecodeConfig& config = schedule.config;
  DecodeRing ring = decode_ring(schedule.tensor_dim, config.warp_rows, call.cache->format.bits());
  int sm_warps = std::min(kMaxDecodeWarps, (gpu.max_shared_bytes - kStaticSharedBytes) / ring.bytes);
  if (!problem.ragged && config.entries == DecodeEntries::kShortSequences) {
    config.entries = DecodeEntries::kEqualSequences;
    config.equal_queries = problem.num_queries;
  }
  config.num_row_tiles = int(problem.num_tiles(config.warp_rows));
  config.num_entries = config.entries == DecodeEntries::kRowTiles         ? config.num_row_tiles
                       : config.entries == DecodeEntries::kEqualSequences ? problem.batch
                                                                          : problem.num_sequences();
  const bool is_guess = problem.ragged && config.entries == DecodeEntries::kEqualSequences;
  int sequences = config.num_entries, keys = max_keys(problem, config.warp_rows);
  double key_bytes =
      double(problem.num_kv_heads) * (problem.head_dim + problem.value_dim) * call.cache->format.bits() / 8;
  config.evicts_first = key_bytes * keys * problem.batch <= kMaxEvictFirstBytes;

  // Short pieces go to smaller CTAs, two to an SM, which cover each other's starts and ends.
  const bool are_many = int64_t(sequences) * problem.num_kv_heads >= gpu.num_sms * 3 / 4;
  if (call.num_splits || keys <= kMinSplitKeys || (are_many && config.evicts_first))
    config.warps = kMaxDecodeWarps / 2;
  config.warps = std::min(config.warps, 1 << (31 - __builtin_clz(sm_warps)));
  int ctas = gpu.num_sms * (sm_warps / config.warps);

  // More heads in a CTA make more workers, until each has one sequence. The heads must have the same lengths,
  // since they meet at the same barriers.
  int cta_heads = 1;
  auto wants_more_heads = [&] {
    int64_t columns = problem.num_kv_heads / cta_heads;
    return columns * kMinWorkers > ctas || nearly_fills(columns / 2 * sequences, ctas);
  };
  while (call.seq_lens.ndim == 1 && !call.num_splits && cta_heads < config.warps &&
         problem.num_kv_heads % (2 * cta_heads) == 0 && wants_more_heads()) {
    cta_heads *= 2;
  }
  int team_warps = config.warps / cta_heads;
  config.team_shift = __builtin_ctz(team_warps);
  config.columns = FastDivmod::of(problem.num_kv_heads / cta_heads);
  config.start_cost = kStartRounds * team_warps;
  config.min_quota = call.num_splits ? 1 : kMinDecodeSplitKeys / ring.tile_keys;
  config.granule_shift = __builtin_ctz(ring.tile_keys);

  int workers = std::clamp<int>(ctas / config.columns.value, 1, kMaxDecodeSplits);
  int useful = std::clamp(keys / kMinDecodeSplitKeys, 1, kMaxSplits);
  int partial_rows = std::min(config.warp_rows, rows_of_longest(problem));
  // The kernel adds up the costs in 32 bits.
  auto total_cost = [&] {
    return int64_t(is_guess ? config.num_row_tiles : sequences) *
           (ceil_div<int64_t>(keys, int64_t{1} << config.granule_shift) + config.start_cost);
  };
  if (call.num_splits || (sequences == 1 && !is_guess) || keys <= kMinSplitKeys ||
      sequences > kMaxBalancedEntries) {
    int wanted = sequences == 1 && keys > kMinSplitKeys ? std::min(workers, useful) : 1;
    int splits = std::min(allowed_splits(problem, sequences, call.num_splits ? call.num_splits : wanted),
                          kMaxDecodeSplits);
    schedule.decode = {sequences * splits, splits, partial_rows};
  } else {
    while (total_cost() > kMaxAttentionCount) ++config.granule_shift;
    schedule.decode = {int(std::min<int64_t>(without_idle(workers, sequences), int64_t(sequences) * useful)),
                       0, partial_rows};
  }
  schedule.decode.partial_dims = decode_row_floats(schedule.tensor_dim) - kRowHeaderFloats;
  config.runs_at_once = int64_t(schedule.decode.workers) * config.columns.value <= ctas;
  schedule.decode.records = schedule.decode.workers * problem.num_kv_heads;
  config.workers = FastDivmod::of(schedule.decode.workers);
  config.even_splits = FastDivmod::of(std::max(schedule.decode.workers / sequences, 1));
  config.even_run = ceil_div(sequences, schedule.decode.workers);
}

int persistent_shape(const AttentionProblem& problem) {
  auto holds_heads = [&](const sm90::TileShape& shape) {
    return shape.key_dim >= problem.head_dim && shape.value_dim * shape.value_parts >= problem.value_dim;
  };
  return int(std::find_if(std::begin(sm90::kTileShapes), std::end(sm90::kTileShapes), holds_heads) -
             sm90::kTileShapes);
}

int64_t persistent_tiles(const AttentionProblem& problem) {
  return problem.num_tiles(sm90::kTileShapes[persistent_shape(problem)].rows());
}

int fixed_splits(const AttentionCall& call, const AttentionProblem& problem) {
  return call.num_splits ? allowed_splits(problem, persistent_tiles(problem), call.num_splits) : 1;
}

int64_t distinct_items(const AttentionCall& call, const AttentionProblem& problem) {
  return persistent_tiles(problem) * (call.seq_lens.ndim == 2 ? problem.num_kv_heads : 1) *
         fixed_splits(call, problem);
}

// What the persistent kernel needs beyond tensor cores and the call lacks, or null.
const char* persistent_obstacle(const AttentionCall& call, const AttentionProblem& problem,
                                const CacheLayer& layer) {
  if (!layer.format.is_basic()) return "numbers of 8 or 16 bits";
  if (problem.block_size.value % sm90::kBoxKeys || problem.num_blocks == 0)
    return "blocks of a multiple of 16 tokens";
  if (layer.format.has_token_scales()) return "a cache without token scales";
  const RowArray& q = problem.q;
  if (!is_multiple(q.data, 16) || (q.sequence_bytes | q.query_bytes | q.head_bytes) % 16)
    return "queries that are aligned to 16 bytes";
  if (distinct_items(call, problem) > sm90::kMaxDistinctItems)
    return "at most 32768 sequences, tiles of rows and splits of them";
  if (problem.dtype != problem.q_dtype) return "results of a 16-bit cache's dtype";
  if (!has_packed_out(problem)) return "contiguous results that are aligned to 8 bytes";
  for (const PartView& part : layer.parts) {
    for (AxisName name : {kBlock, kToken, kHead}) {
      const Axis& axis = part.axes[name];
      if (axis.size > 1 && (axis.step.bytes <= 0 || axis.step.bytes > cuda::kMaxTensorStride))
        return "a cache with positive strides";
    }
  }
  return nullptr;
}

// Whether the sequences have so few rows that the batch mostly reads.
bool mostly_reads(const AttentionProblem& problem, const sm90::TileShape& shape) {
  return rows_of_longest(problem) <= int64_t(2 * shape.rows()) * (problem.ragged ? problem.batch : 1);
}

// The KV heads of a worker. Where heads share lines of memory, having them all is worth a few idle SMs.
int column_heads(const AttentionCall& call, const AttentionProblem& problem, const sm90::TileShape& shape,
                 int sms) {
  if (call.seq_lens.ndim == 2) return 1;
  const bool wants_all = mostly_reads(problem, shape) && problem.head_dim * call.cache->format.itemsize % 128;
  for (int heads = std::min({problem.num_kv_heads, sms, wants_all ? 8 : 4}); heads > 1; --heads) {
    if (problem.num_kv_heads % heads == 0 && sms % heads <= (wants_all ? sms / 16 : 0)) return heads;
  }
  return 1;
}

void schedule_persistent(const AttentionCall& call, const AttentionProblem& problem, GpuShape gpu,
                         AttentionSchedule& schedule) {
  sm90::WorkPlan& work = schedule.work;
  work.shape = persistent_shape(problem);
  const sm90::TileShape& shape = sm90::kTileShapes[work.shape];
  const int splits = fixed_splits(call, problem), keys = max_keys(problem, shape.rows());
  const int sms = std::max(gpu.num_sms / shape.value_parts, 1);
  work.decode_rows = schedule.decode.workers ? schedule.config.warp_rows : 0;
  work.column_heads = column_heads(call, problem, shape, sms);
  work.keeps_rounds = !mostly_reads(problem, shape);
  work.columns = FastDivmod::of(work.column_heads * shape.value_parts);
  work.sequence_tiles = FastDivmod::of(ceil_div(rows_of_longest(problem), shape.rows()));
  work.items_per_head = FastDivmod::of(uint32_t(persistent_tiles(problem) * splits));
  work.num_items = work.items_per_head.value * (problem.num_kv_heads / work.column_heads);
  work.distinct_items = FastDivmod::of(uint32_t(distinct_items(call, problem)));
  work.fixed_splits = FastDivmod::of(splits);
  work.cuts_items = !call.num_splits && keys > sm90::kMostUncutKeys;
  work.workers = std::min(sms / work.column_heads, work.cuts_items ? sm90::kMaxWorkers : work.num_items);
  work.rounds = FastDivmod::of(ceil_div(work.num_items, work.workers));
  work.per_worker = (1 + 0x1p-20f) / work.workers;
  const int copies = work.num_items / work.distinct_items.value;
  work.copies = FastDivmod::of(copies);
  work.copy_workers = FastDivmod::of(std::max(work.workers / copies, 1));
  work.may_have_few_items = copies <= work.workers && work.distinct_items.value <= sm90::kMostFewItems &&
                            keys <= sm90::kMostFewKeys;
  if (work.rounds.value <= sm90::kMostDealtRounds && work.distinct_items.value <= sm90::kMostDealtItems &&
      work.workers <= sm90::kMaxWorkers && keys <= sm90::kMostFewKeys)
    work.deal_slack = work.keeps_rounds ? sm90::kDealSlack : sm90::kReadingDealSlack;
  for (int parts = 1; parts <= shape.groups; ++parts) work.costs[parts - 1] = sm90::item_cost(shape, parts);
  const int rows = ceil_div(std::min(shape.rows(), rows_of_longest(problem)), sm90::kPartialRowStep) *
                   sm90::kPartialRowStep;
  schedule.persistent = {work.workers, work.cuts_items ? 0 : splits, rows,
                         sm90::partial_row_floats(shape) - kRowHeaderFloats,
                         int(work.columns.value) * (work.cuts_items ? work.workers : work.num_items)};
}

// Sets up the decode kernel for a small batch, if this is one. `fits_warps` if it could take whole sequences.
bool takes_small(const AttentionProblem& problem, int dim, bool fits_warps, GpuShape gpu,
                 DecodeConfig& config) {
  const int64_t tiles =
      (problem.num_tiles(16) - (problem.num_sequences() - problem.batch)) * problem.num_kv_heads;
  const double bytes = 4.0 * dim * tiles * problem.max_length;
  if (tiles > 2 * gpu.num_sms || bytes > (fits_warps ? kMaxHalvedBytes : kMaxSmallBytes)) return false;
  config.entries = DecodeEntries::kRowTiles;
  config.warp_rows = bytes <= kMaxTinyBytes ? 16 : max_warp_rows(dim);
  if (bytes > kMaxTinyBytes) config.warps = kMaxDecodeWarps / 2;
  return true;
}

// Sets up the decode kernel for the whole batch, if that suits it. Only the GPU knows a ragged batch's rows,
// but engines send decodes and drafts with as many queries for each sequence.
bool decode_takes_all(const AttentionProblem& problem, int dim, bool persists, GpuShape gpu,
                      DecodeConfig& config) {
  const int group = problem.group.value, most_rows = max_warp_rows(dim);
  const bool may_be_equal = !problem.ragged || (problem.batch && problem.num_queries % problem.batch == 0);
  config.equal_queries =
      problem.ragged ? std::max(problem.num_queries / std::max(problem.batch, 1), 1) : problem.num_queries;
  const int usual_rows = config.equal_queries * group;
  const bool is_padded = problem.ragged && problem.num_queries < problem.batch && group <= most_rows;
  const bool fits_warps = may_be_equal && usual_rows <= most_rows;
  if ((usual_rows > 16 || !(fits_warps || is_padded)) &&
      takes_small(problem, dim, fits_warps || is_padded, gpu, config))
    return true;
  config.warp_rows = usual_rows <= 16 ? 16 : most_rows;
  const int64_t tiles = problem.num_tiles(config.warp_rows);
  if (fits_warps && (!problem.ragged || tiles <= kMaxBalancedEntries)) {
    config.entries = problem.ragged ? DecodeEntries::kEqualSequences : DecodeEntries::kShortSequences;
    const bool are_many_and_short = int64_t(problem.batch) * problem.num_kv_heads >= gpu.num_sms &&
                                    max_keys(problem, config.warp_rows) <= kMostShortKeys;
    return !(persists && usual_rows > 16 && dim > 64 && are_many_and_short);
  }
  // Each tile reads its keys again. That is cheap for a padded batch of decodes. Where there are few, it
  // still beats the prefill kernel.
  config.entries = DecodeEntries::kRowTiles;
  const double bytes_read =
      double(tiles) * problem.num_kv_heads * problem.max_length * 2 * (problem.head_dim + problem.value_dim);
  return is_padded || (!persists && bytes_read <= kMaxRereadBytes);
}

void schedule_tensor_cores(const AttentionCall& call, const AttentionProblem& problem,
                           const CacheLayer& layer, GpuShape gpu, AttentionSchedule& schedule) {
  const int widest = std::max(widest_dim(problem), layer.format.is_packed() ? 128 : 0);
  schedule.tensor_dim = widest <= 64 ? 64 : widest <= 128 ? 128 : widest <= 256 ? 256 : sm90::kMaxDim;
  if (widest > kMaxTensorDim) return schedule_persistent(call, problem, gpu, schedule);
  const int most_rows = max_warp_rows(schedule.tensor_dim), longest = rows_of_longest(problem);
  DecodeConfig& config = schedule.config;
  config.warps = kMaxDecodeWarps;
  const char* obstacle = gpu.is_hopper ? persistent_obstacle(call, problem, layer) : nullptr;
  const bool persists = gpu.is_hopper && !obstacle;
  if (!call.num_splits && decode_takes_all(problem, schedule.tensor_dim, persists, gpu, config))
    return schedule_decode(call, problem, gpu, schedule);
  // No other kernel reads NVFP4.
  if (layer.format.is_packed()) {
    config.entries = DecodeEntries::kRowTiles;
    if (call.num_splits) config.warp_rows = problem.group.value <= 16 ? 16 : most_rows;
    return schedule_decode(call, problem, gpu, schedule);
  }

  // Otherwise the decode kernel takes the short sequences, and another the rest. With num_splits, which one
  // takes a sequence depends on its own rows alone. Without, the persistent kernel takes them all.
  const int group = problem.group.value, shortest = problem.ragged ? group : longest;
  config.entries = DecodeEntries::kShortSequences;
  if (call.num_splits) config.warp_rows = group <= 16 ? 16 : most_rows;
  if (shortest <= config.warp_rows && (call.num_splits || !persists)) {
    schedule_decode(call, problem, gpu, schedule);
    if (longest <= config.warp_rows) return;
  }
  schedule.obstacle = obstacle;
  if (persists)
    schedule_persistent(call, problem, gpu, schedule);
  else
    schedule.tiled = tiled_pass(problem, kPrefillWarps * most_rows, call.num_splits, gpu);
}

}  // namespace

int without_idle(int workers, int sequences) {
  if (sequences == 0) return workers;
  int busy = sequences > workers ? ceil_div(sequences, ceil_div(sequences, workers))
                                 : workers / sequences * sequences;
  return nearly_fills(busy, workers) ? busy : workers;
}

bool has_packed_out(const AttentionProblem& problem) {
  const RowArray& out = problem.out;
  int64_t starts =
      reinterpret_cast<int64_t>(out.data) | out.sequence_bytes | out.query_bytes | out.head_bytes;
  return problem.dtype != kFloat32 && out.dim_bytes == 2 && problem.value_dim % 4 == 0 && starts % 8 == 0;
}

PartialLayout partial_layout(const AttentionPass& pass) {
  if (!pass.merges()) return {};
  auto padded = [](size_t bytes) { return ceil_div<size_t>(bytes, 256) * 256; };
  size_t records = pass.records;
  // With an even share of all keys, a worker may both end one sequence and begin another.
  size_t rows = records * (pass.splits == 0 ? 2 : 1) * pass.partial_rows;
  PartialLayout layout;
  layout.row_floats = kRowHeaderFloats + pass.partial_dims;
  layout.partials =
      padded(records * std::max(sizeof(SplitRecord), sm90::kMaxConsumerWarps * sizeof(uint64_t)));
  // Kernels read whole padded rows, and so past the last.
  layout.end = layout.partials + padded((rows * layout.row_floats + kMaxTensorDim) * sizeof(float));
  return layout;
}

AttentionSchedule schedule_general(const AttentionCall& call, GpuShape gpu, const char* obstacle) {
  AttentionSchedule schedule;
  schedule.obstacle = obstacle;
  schedule.tiled = tiled_pass(describe_attention(call), kGeneralRows, call.num_splits, gpu);
  schedule.scratch_bytes = partial_layout(schedule.tiled).end;
  return schedule;
}

AttentionSchedule schedule_attention(const AttentionCall& call, GpuShape gpu) {
  AttentionSchedule schedule;
  if (call.q.size() == 0) return schedule;
  const AttentionProblem problem = describe_attention(call);
  const CacheLayer layer = layer_of(call, host_view);
  const char* obstacle = tensor_core_obstacle(problem, layer, gpu);
  if (!obstacle && widest_dim(problem) > kMaxTensorDim) obstacle = persistent_obstacle(call, problem, layer);
  if (obstacle) return schedule_general(call, gpu, obstacle);
  schedule_tensor_cores(call, problem, layer, gpu, schedule);
  schedule.head_start = plan_head_start(call, problem, gpu, schedule);
  for (const AttentionPass& pass : {schedule.persistent, schedule.decode, schedule.tiled})
    schedule.scratch_bytes += partial_layout(pass).end;
  return schedule;
}

}  // namespace kv
