// The rotation for any types, strides and sizes.
#include <algorithm>

#include "device/launch.cuh"
#include "device/warp.cuh"
#include "rotary/cuda/launch.h"

namespace kv::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int64_t kMaxCtas = 1 << 16;

// Up to three axes of an array.
struct Strided {
  char* data;
  int64_t strides[3];
  DType dtype;

  static Strided of(const View& view) {
    Strided array{view.data, {}, view.dtype};
    std::copy_n(view.strides, view.ndim, array.strides);
    return array;
  }

  __device__ __forceinline__ char* at(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return data + i * strides[0] + j * strides[1] + k * strides[2];
  }
};

struct ScalarRotation {
  Strided pieces[kMaxKeyPieces], dst, cos_sin;
  Strided weights;  // its data is null without a norm
  uint32_t piece_dims[kMaxKeyPieces];
  IndexArray<1> positions;
  uint32_t tokens, heads, dim, first_rotated, pairs, num_positions;
  bool interleaved;
  float eps;
  FaultSink faults;
};

__device__ __noinline__ float load_float(const char* at, DType type) { return load_weight(at, type); }
__device__ __noinline__ void store_float(char* at, DType type, float x) { store_number(at, type, x); }

// The warps stride over the heads of all tokens, and their lanes over a head's pairs and its other numbers. A
// number is written by the lane that reads it last, so the result may be the input.
__global__ void __launch_bounds__(32 * kWarps) rotate_numbers(const __grid_constant__ ScalarRotation job) {
  const uint32_t lane = threadIdx.x % 32;
  const int64_t rows = int64_t(job.tokens) * job.heads;
  const DType type = job.dst.dtype;
  grid_dependency_wait();
  launch_dependents();
  for (int64_t row = blockIdx.x * kWarps + threadIdx.x / 32; row < rows; row += gridDim.x * kWarps) {
    const uint32_t token = uint32_t(row / job.heads), head = uint32_t(row % job.heads);
    auto input = [&](uint32_t column) {
      int piece = 0;
      while (column >= job.piece_dims[piece]) column -= job.piece_dims[piece++];
      return load_float(job.pieces[piece].at(token, head, column), type);
    };

    // Measure the head for its norm.
    float factor = 1;
    if (job.weights.data) {
      double sum = 0;
      for (uint32_t column = lane; column < job.dim; column += 32) {
        const float x = input(column);
        sum += __fmul_rn(x, x);
      }
      factor = norm_factor(sum_over_lanes(sum, 32), job.dim, job.eps);
      __syncwarp();
    }
    auto normed = [&](uint32_t column) {
      if (!job.weights.data) return input(column);
      const float x = input(column) * factor * load_float(job.weights.at(column), job.weights.dtype);
      return with_number(type, [x](auto number) { return number.decode(number.encode(x)); });
    };

    // Rotate the pairs, and pass the other numbers on.
    const int32_t position = job.faults.checked(kBadPosition, job.positions.load(token), job.num_positions);
    const uint32_t pairs = position < 0 ? 0 : job.pairs;
    for (uint32_t pair = lane; pair < pairs; pair += 32) {
      const uint32_t first = job.first_rotated + (job.interleaved ? 2 * pair : pair);
      const uint32_t second = first + (job.interleaved ? 1 : pairs);
      float x = normed(first), y = normed(second);
      rotate_pair(x, y, load_float(job.cos_sin.at(position, pair), job.cos_sin.dtype),
                  load_float(job.cos_sin.at(position, pairs + pair), job.cos_sin.dtype));
      store_float(job.dst.at(token, head, first), type, x);
      store_float(job.dst.at(token, head, second), type, y);
    }
    for (uint32_t other = lane; other < job.dim - 2 * pairs; other += 32) {
      const uint32_t column = other < job.first_rotated ? other : other + 2 * pairs;
      store_float(job.dst.at(token, head, column), type, normed(column));
    }
  }
}

}  // namespace

void rotate_scalars(const RotateJob& job, const Heads& heads, const View& dst, Launch& launch) {
  ScalarRotation rotation{};
  for (int piece = 0; piece < heads.num_pieces; ++piece) {
    rotation.pieces[piece] = Strided::of(heads.pieces[piece]);
    rotation.piece_dims[piece] = uint32_t(heads.pieces[piece].shape[2]);
  }
  rotation.dst = Strided::of(dst);
  rotation.cos_sin = Strided::of(job.cos_sin);
  if (heads.has_norm) rotation.weights = Strided::of(heads.norm);
  rotation.positions = IndexArray<1>(job.positions);
  rotation.tokens = uint32_t(job.num_tokens());
  rotation.heads = uint32_t(heads.count());
  rotation.dim = uint32_t(heads.dim);
  rotation.first_rotated = uint32_t(heads.first_rotated);
  rotation.pairs = uint32_t(job.num_pairs());
  rotation.num_positions = uint32_t(job.cos_sin.shape[0]);
  rotation.interleaved = job.interleaved;
  rotation.eps = job.eps;
  rotation.faults = fault_sink(launch);
  const int64_t ctas = std::min(ceil_div<int64_t>(job.num_tokens() * heads.count(), kWarps), kMaxCtas);
  launch_kernel(launch, kernel<rotate_numbers>(), {unsigned(ctas), 32 * kWarps, 0, true}, rotation);
}

}  // namespace kv::cuda
