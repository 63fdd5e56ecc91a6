#include "copy/cpu/copy.h"

#include "copy/plan/lines.h"
#include "core/explanation.h"
#include "runtime/threads.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace kv::cpu {
namespace {

constexpr Engine kEngine = {kDst, 256, 64};
// A copy this large would only push other data out of the cache, and stores that bypass it save reading
// the destination first.
constexpr int64_t kStreamingTotalBytes = 8 << 20;
constexpr int64_t kStreamingRunBytes = 256;

#ifdef __x86_64__
const bool has_streaming_stores = [] {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2");
}();

__attribute__((target("avx2"))) inline void stream_line(char* dst, const char* src) {
  __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(src));
  __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(src + 32));
  _mm256_stream_si256(reinterpret_cast<__m256i*>(dst), low);
  _mm256_stream_si256(reinterpret_cast<__m256i*>(dst + 32), high);
}

__attribute__((target("avx2"))) void stream_bytes(char* dst, const char* src, int64_t bytes) {
  // Intel's prefetcher follows each page apart, so four pages at once keep more reads in flight.
  static const bool across_pages = __builtin_cpu_is("intel");
  constexpr int64_t kPage = 4096;
  int64_t done = std::min<int64_t>(bytes, -reinterpret_cast<uintptr_t>(dst) & 63);
  memmove(dst, src, done);
  for (; across_pages && done + 4 * kPage <= bytes; done += 4 * kPage) {
    for (int64_t line = done; line < done + kPage; line += 128) {
      for (int64_t at = line; at < line + 4 * kPage; at += kPage) {
        __builtin_prefetch(src + at + 256);
        __builtin_prefetch(src + at + 320);
        stream_line(dst + at, src + at);
        stream_line(dst + at + 64, src + at + 64);
      }
    }
  }
  for (; done + 64 <= bytes; done += 64) stream_line(dst + done, src + done);
  memmove(dst + done, src + done, bytes - done);
}

void finish_streaming() { _mm_sfence(); }
#else
constexpr bool has_streaming_stores = false;
void stream_bytes(char* dst, const char* src, int64_t bytes) { memmove(dst, src, bytes); }
void finish_streaming() {}
#endif

template <int kBytes>
void copy_short_runs(const Line& line) {
  const char* src = line.at[kSrc];
  char* dst = line.at[kDst];
  const int64_t src_stride = line.strides[kSrc], dst_stride = line.strides[kDst], count = line.count;
  for (int64_t item = 0; item < count; ++item) {
    char run[kBytes];
    memcpy(run, src + item * src_stride, kBytes);
    memcpy(dst + item * dst_stride, run, kBytes);
  }
}

// Bytes [offset, offset + bytes) of each run of a line.
void copy_runs(const Line& line, int64_t offset, int64_t bytes, bool streaming) {
  if (!line.zeros && offset == 0) {
    switch (bytes) {
      case 1: return copy_short_runs<1>(line);
      case 2: return copy_short_runs<2>(line);
      case 4: return copy_short_runs<4>(line);
      case 8: return copy_short_runs<8>(line);
      case 16: return copy_short_runs<16>(line);
    }
  }
  for (int64_t item = 0; item < line.count; ++item) {
    char* dst = line.at[kDst] + item * line.strides[kDst] + offset;
    if (line.zeros)
      memset(dst, 0, bytes);
    else if (streaming)
      stream_bytes(dst, line.at[kSrc] + item * line.strides[kSrc] + offset, bytes);
    else
      memmove(dst, line.at[kSrc] + item * line.strides[kSrc] + offset, bytes);
  }
}

void run_runs(const Plan& plan, const int32_t* host_ids) {
  int64_t items = count_items(plan.move, 0);
  bool streaming = has_streaming_stores && plan.run_bytes >= kStreamingRunBytes &&
                   items * plan.run_bytes >= kStreamingTotalBytes;
  // Long runs are cut, so that threads can share them.
  int64_t cuts = ceil_div(plan.run_bytes, kGrainBytes);
  parallel_for(items * cuts, kGrainBytes / plan.run_bytes, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      int64_t item = begin / cuts, first_cut = begin % cuts;
      int64_t whole_items = first_cut == 0 ? (end - begin) / cuts : 0;
      int64_t num_cuts = whole_items ? cuts : std::min(cuts - first_cut, end - begin);
      int64_t offset = first_cut * kGrainBytes,
              bytes = std::min(plan.run_bytes - offset, num_cuts * kGrainBytes);
      int64_t num_items = std::max<int64_t>(whole_items, 1);
      for_each_line(plan.move, host_ids, 0, item, item + num_items,
                    [&](const Line& line) { copy_runs(line, offset, bytes, streaming); });
      begin += num_items * num_cuts;
    }
    if (streaming) finish_streaming();
  });
}

// Interleaving line i with line i + n/2, log2(n) times over, transposes n lines.
template <class T>
void transpose_tile(const char* src, int64_t src_stride, char* dst, int64_t dst_stride) {
  constexpr int n = tile_side_for(sizeof(T));
  typedef T Vector __attribute__((vector_size(n * sizeof(T))));
  Vector low, high, lines[n], next[n];
  for (int index = 0; index < n; ++index) {
    low[index] = T(index / 2 + index % 2 * n);
    high[index] = T(low[index] + n / 2);
    memcpy(&lines[index], src + index * src_stride, sizeof(Vector));
  }
#pragma GCC unroll 3
  for (int round = 1; round < n; round *= 2) {
    for (int index = 0; index < n / 2; ++index) {
      next[2 * index] = __builtin_shuffle(lines[index], lines[index + n / 2], low);
      next[2 * index + 1] = __builtin_shuffle(lines[index], lines[index + n / 2], high);
    }
    std::copy_n(next, n, lines);
  }
  for (int index = 0; index < n; ++index) memcpy(dst + index * dst_stride, &lines[index], sizeof(Vector));
}

template <class T>
void run_tiles(const Plan& plan, const int32_t* host_ids) {
  static const char zeros[16] = {};
  int64_t grain = kGrainBytes / (plan.tile_side * plan.tile_side * sizeof(T));
  parallel_for(count_items(plan.move, 0), grain, [&](int64_t begin, int64_t end) {
    for_each_line(plan.move, host_ids, 0, begin, end, [&](const Line& line) {
      for (int64_t item = 0; item < line.count; ++item) {
        transpose_tile<T>(line.zeros ? zeros : line.at[kSrc] + item * line.strides[kSrc],
                          line.zeros ? 0 : plan.tile_strides[kSrc], line.at[kDst] + item * line.strides[kDst],
                          plan.tile_strides[kDst]);
      }
    });
  });
}

const Route kRunsRoute("cpu runs"), kTilesRoute("cpu tiles"), kConvertRoute("cpu convert"),
    kQuantiseRoute("cpu quantise");

const Route& route_of(const Plan& plan) {
  if (plan.shape == Shape::kElements) return plan.move.computes_scales() ? kQuantiseRoute : kConvertRoute;
  return plan.shape == Shape::kRuns ? kRunsRoute : kTilesRoute;
}

}  // namespace

void run_move(const Launch& launch, const Move& move, const int32_t* host_ids) {
  if (move.rows) return run_rows(launch, move, host_ids);
  Plan plan;
  make_plan(move, kEngine, plan);
  if (launch.explanation) {
    explain_route(launch, route_of(plan), plan_text(plan));
    return;
  }
  if (plan.shape == Shape::kRuns)
    run_runs(plan, host_ids);
  else if (plan.shape == Shape::kElements)
    convert(plan, host_ids);
  else if (plan.run_bytes == 1)
    run_tiles<uint8_t>(plan, host_ids);
  else if (plan.run_bytes == 2)
    run_tiles<uint16_t>(plan, host_ids);
  else
    run_tiles<uint32_t>(plan, host_ids);
}

}  // namespace kv::cpu
