#include "probes/api.h"
#include "runtime/device.h"

namespace kv::cuda {
namespace {

constexpr int kProbeThreads = 256;
constexpr int kLoadsInFlight = 8;

// A thread makes one 8-byte word; the last may be cut short.
__global__ void fill_kernel(char* data, int64_t size_bytes, DType type, uint64_t seed) {
  int64_t index = int64_t(blockIdx.x) * kProbeThreads + threadIdx.x;
  uint64_t word = random_word(seed, index, type);
  if (8 * index + 8 <= size_bytes) {
    reinterpret_cast<uint64_t*>(data)[index] = word;
  } else {
    for (int64_t at = 8 * index; at < size_bytes; ++at, word >>= 8) data[at] = char(word);
  }
}

// A thread moves one byte.
__global__ void gather_kernel(char* dst, const char* const* addresses, int64_t count, int64_t piece_bytes) {
  int64_t index = int64_t(blockIdx.x) * kProbeThreads + threadIdx.x;
  if (index < count * piece_bytes) dst[index] = addresses[index / piece_bytes][index % piece_bytes];
}

__device__ uint32_t read_sink;

// A CTA reads kLoadsInFlight adjacent rows of kProbeThreads vectors; a thread reads one column.
__global__ void read_kernel(const uint4* __restrict__ data, int64_t count) {
  int64_t first = int64_t(blockIdx.x) * kProbeThreads * kLoadsInFlight + threadIdx.x;
  uint4 vectors[kLoadsInFlight];
#pragma unroll
  for (int row = 0; row < kLoadsInFlight; ++row) {
    int64_t index = first + row * kProbeThreads;
    vectors[row] = index < count ? data[index] : uint4{};
  }
  uint32_t folded = 0;
#pragma unroll
  for (const uint4& vector : vectors) folded ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  // All but never true, yet the compiler has to keep the loads.
  if (folded == 0x9e3779b9) read_sink = folded;
}

__global__ void empty_kernel() {}

}  // namespace

void fill_random(char* data, int64_t size_bytes, DType type, uint64_t seed, void* stream) {
  if (size_bytes == 0) return;
  unsigned ctas = unsigned(ceil_div<int64_t>(size_bytes, 8 * kProbeThreads));
  fill_kernel<<<ctas, kProbeThreads, 0, cudaStream_t(stream)>>>(data, size_bytes, type, seed);
  check(cudaGetLastError(), "fill_random", "launching a kernel");
}

void gather(char* dst, const char* const* addresses, int64_t count, int64_t piece_bytes, void* stream) {
  if (count * piece_bytes == 0) return;
  unsigned ctas = unsigned(ceil_div<int64_t>(count * piece_bytes, kProbeThreads));
  gather_kernel<<<ctas, kProbeThreads, 0, cudaStream_t(stream)>>>(dst, addresses, count, piece_bytes);
  check(cudaGetLastError(), "gather", "launching a kernel");
}

void read_through(const char* data, int64_t size_bytes, void* stream) {
  int64_t count = size_bytes / 16;
  if (count == 0) return;
  unsigned ctas = unsigned(ceil_div<int64_t>(count, kProbeThreads * kLoadsInFlight));
  read_kernel<<<ctas, kProbeThreads, 0, cudaStream_t(stream)>>>(reinterpret_cast<const uint4*>(data), count);
  check(cudaGetLastError(), "read", "launching a kernel");
}

void launch_empty(void* stream) {
  empty_kernel<<<1, 32, 0, cudaStream_t(stream)>>>();
  check(cudaGetLastError(), "launch_empty", "launching a kernel");
}

}  // namespace kv::cuda
