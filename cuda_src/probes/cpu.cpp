#include "probes/api.h"

#include <algorithm>

#include "runtime/threads.h"

namespace kv::cpu {

void fill_random(char* data, int64_t size_bytes, DType type, uint64_t seed) {
  constexpr int64_t kGrainWords = 1 << 18;
  int64_t words = size_bytes / 8;
  parallel_for(words, kGrainWords, [=](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      uint64_t word = random_word(seed, index, type);
      memcpy(data + 8 * index, &word, 8);
    }
  });
  uint64_t last = random_word(seed, words, type);
  if (size_bytes % 8) memcpy(data + 8 * words, &last, size_bytes % 8);
}

void threaded_memcpy(char* dst, const char* src, int64_t size_bytes) {
  // The largest pieces possible, so that the C library can choose non-temporal stores.
  int64_t pieces = num_threads(), piece_bytes = ceil_div<int64_t>(size_bytes, pieces * 64) * 64;
  parallel_for(pieces, 1, [=](int64_t begin, int64_t end) {
    int64_t first = std::min(begin * piece_bytes, size_bytes), last = std::min(end * piece_bytes, size_bytes);
    memcpy(dst + first, src + first, last - first);
  });
}

}  // namespace kv::cpu
