// Norm, rotation, quantising and the write in one kernel; sections.h has the mapping of its threads.
#include "device/launch.cuh"
#include "device/quantise.cuh"
#include "device/warp.cuh"
#include "rotary/cuda/sections.h"

namespace kv::cuda {
namespace {

// A batch of up to this many lanes waits for one thread's chain of instructions, so a thread takes one head.
// In a larger one it takes several, which share its addresses, weights, cosines and sines.
constexpr int64_t kFewLanes = 32 * 1024;
constexpr int kManyTurns = 2;
constexpr int kManyCtasPerSm = 7;  // less one for the registers that float32 cosines take
constexpr int kSectorBytes = 32;

// Eight cosines or sines, four from each of two addresses.
template <int kBytes>
__device__ __forceinline__ Vector<kBytes> load_fours(const char* first, const char* second) {
  if constexpr (kBytes == 2) {
    const uint2 a = *global<const uint2>(first), b = *global<const uint2>(second);
    return {{a.x, a.y, b.x, b.y}};
  } else {
    const uint4 a = *global<const uint4>(first), b = *global<const uint4>(second);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
}

// A lane's share of a head.
using VectorPair = Vector<2>[2];

// Moves the even numbers of the sixteen to the first vector and the odd ones to the second.
__device__ __forceinline__ void unzip(VectorPair& pair) {
  const VectorPair given = {pair[0], pair[1]};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t* two = given[i / 2].words + i % 2 * 2;
    pair[0].words[i] = __byte_perm(two[0], two[1], 0x5410);
    pair[1].words[i] = __byte_perm(two[0], two[1], 0x7632);
  }
}

__device__ __forceinline__ void zip(VectorPair& pair) {
  const VectorPair given = {pair[0], pair[1]};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint32_t* two = pair[i / 2].words + i % 2 * 2;
    two[0] = __byte_perm(given[0].words[i], given[1].words[i], 0x5410);
    two[1] = __byte_perm(given[0].words[i], given[1].words[i], 0x7632);
  }
}

template <DType kType>
__device__ __forceinline__ void normalise(VectorPair& pair, const float (&weights)[2][8], bool has_numbers,
                                          const Section& section, float eps) {
  float values[2][8], sums[2] = {};
#pragma unroll
  for (int v = 0; v < 2; ++v) {
    pair[v].decode(kType, values[v]);
#pragma unroll
    for (float value : values[v]) sums[v] = fmaf(value, value, sums[v]);
  }
  const float sum = sum_over_lanes(has_numbers ? sums[0] + sums[1] : 0, section.lanes.value);
  const float factor = rsqrtf(fmaf(sum, section.inverse_dim, eps));
#pragma unroll
  for (int v = 0; v < 2; ++v) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[v][i] = values[v][i] * factor * weights[v][i];
    pair[v].encode(kType, values[v]);
  }
}

template <DType kType>
__device__ __forceinline__ void rotate(VectorPair& pair, const float (&cos)[8], const float (&sin)[8]) {
  float x[8], y[8];
  pair[0].decode(kType, x);
  pair[1].decode(kType, y);
#pragma unroll
  for (int i = 0; i < 8; ++i) rotate_pair(x[i], y[i], cos[i], sin[i]);
  pair[0].encode(kType, x);
  pair[1].encode(kType, y);
}

// A thread takes the same two vectors of kTurns neighbouring heads. A lane that only pads its head to a power
// of two, or a turn past the last head, reads another's numbers and stores nothing. All the lanes of a head
// leave together. kTableBytes is the size of a cosine. kLooksAhead is for a batch that the GPU can't hold at
// once.
template <DType kType, int kTableBytes, int kTurns, bool kLooksAhead>
__global__ void __launch_bounds__(kRotateThreads, kTurns == 1 ? 1 : kManyCtasPerSm - kTableBytes / 4)
    rotate_vectors(const __grid_constant__ Sections job) {
  // Work out the addresses, while the kernel before this one ends.
  int index = 0;
#pragma unroll
  for (int later = 1; later < kMaxSections; ++later) index += blockIdx.x >= job.first_ctas[later];
  const Section& section = job.each[index];
  uint32_t token = (blockIdx.x - job.first_ctas[index]) * kRotateThreads + threadIdx.x;
  const uint32_t place = 8 * section.lanes.take_digit(token),
                 head = kTurns * section.head_groups.take_digit(token);
  const uint32_t half = section.half_rotated;
  const bool has_pairs = place < half, has_numbers = place < half + section.half_rest;
  auto has_turn = [&](int turn) { return has_numbers && (turn == 0 || head + turn < section.heads); };
  uint32_t columns[2];
  const char* src[kTurns][2];
  const char* first_head =
      section.src + uint64_t(token) * section.src_token_bytes + uint64_t(head) * section.src_head_bytes;
#pragma unroll
  for (int v = 0; v < 2; ++v) {
    const uint32_t rest = has_numbers ? place - half + v * section.half_rest : 0;
    columns[v] = has_pairs                                      ? section.first_rotated + place + v * half
                 : rest < section.first_rotated || !has_numbers ? rest
                                                                : rest + 2 * half;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn)
      src[turn][v] =
          settled(first_head + uint64_t(has_turn(turn) ? turn : 0) * section.src_head_bytes + 2 * columns[v]);
  }
  IndexArray<1> positions = job.positions, slots = job.slots;
  positions.data = settled(positions.at(token));
  slots.data = settled(slots.at(token));
  IndexArray<1> later_positions = positions;
  const uint32_t lead = job.resident_tokens[index];
  const bool looks_ahead = kLooksAhead && head == 0 && has_pairs && job.tokens - token > lead;
  if (kLooksAhead) later_positions.data = settled(positions.at(lead));
  const char* first_cos = settled(job.cos_sin + kTableBytes * (job.interleaved ? place / 2 : place));
  const uint32_t four_bytes = kTableBytes * (job.interleaved ? half / 2 : 4);
  if (token >= job.tokens) return;
  grid_dependency_wait();
  launch_dependents();

  // Ask for everything whose address is known.
  FetchedIndex fetched_position, later_position, fetched_slot;
  positions.fetch(fetched_position, 0);
  if (looks_ahead) later_positions.fetch(later_position, 0);
  VectorPair heads[kTurns], weights;
#pragma unroll
  for (int v = 0; v < 2; ++v) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) heads[turn][v].load(src[turn][v]);
    if (section.weights) weights[v].load(section.weights + 2 * columns[v]);
  }
  slots.fetch(fetched_slot, 0);
  __syncwarp();  // or the compiler moves those loads behind the position's check

  // Ask for the cosines and sines.
  const int64_t position = positions.value_of(fetched_position);
  const bool has_position = uint64_t(position) < job.num_positions, rotates = has_position && has_pairs;
  Vector<kTableBytes> cos_sin[2];
  if (rotates) {
#pragma unroll
    for (int v = 0; v < 2; ++v) {
      const char* first =
          first_cos + uint64_t(uint32_t(position)) * job.position_bytes + v * kTableBytes * half;
      cos_sin[v] = load_fours<kTableBytes>(first, first + four_bytes);
    }
  }
  if (!has_position && position != -1) job.faults.report(kBadPosition, position);

  // Bring a later token's into L2, so that its threads wait for memory once and not twice.
  if (const uint64_t later = positions.value_of(later_position); kLooksAhead && later < job.num_positions) {
    const char* share = job.cos_sin + later * job.position_bytes + 2 * kTableBytes * place;
#pragma unroll
    for (int offset = 0; offset < kLaneNumbers * kTableBytes; offset += kSectorBytes)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(share + offset));
  }

  // While they come, find the heads' place, and take their norm.
  uint32_t block = 0, in_block = token;
  if (section.to_cache) {
    const int32_t slot = job.faults.checked(kBadSlot, slots.value_of(fetched_slot), job.num_slots);
    if (slot < 0) return;
    block = slot;
    in_block = job.block_size.take_digit(block);
  }
  char* dst = settled(section.dst.at(block, in_block, head));
  if (section.weights) {
    float own_weights[2][8];
#pragma unroll
    for (int v = 0; v < 2; ++v) {
      weights[v].decode(kType, own_weights[v]);
      if (section.wide_weights) {
        Vector<4> wide;
        wide.load(section.weights + 4 * columns[v]);
        wide.decode(kFloat32, own_weights[v]);
      }
    }
#pragma unroll
    for (VectorPair& pair : heads) normalise<kType>(pair, own_weights, has_numbers, section, job.eps);
  }

  // Rotate.
  if (rotates) {
    float cos[8], sin[8];
    cos_sin[0].decode(kType, cos);
    cos_sin[1].decode(kType, sin);
#pragma unroll
    for (VectorPair& pair : heads) {
      if (job.interleaved) unzip(pair);
      rotate<kType>(pair, cos, sin);
      if (job.interleaved) zip(pair);
    }
  }

  // Store the heads as they are.
  if (__builtin_expect(!section.quantises, 1)) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
#pragma unroll
      for (int v = 0; v < 2; ++v) {
        if (has_turn(turn)) heads[turn][v].store(dst + turn * section.dst.head_bytes + 2 * columns[v]);
      }
    }
    return;
  }

  // Or find each one's scale, and store it in 8 bits.
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const VectorPair& pair = heads[turn];
    char* scale_at = section.scales.at(block, in_block, head + turn);
    Divider divider;
    if (job.computes_scales) {
      Largest<2> own(pair[0], kType, 1);
      own.join({pair[1], kType, 1});
      const float largest = max_over_lanes(has_numbers ? own.value(kType) : 0, section.lanes.value);
      const float scale = job.rule.scale_for(largest, job.cache_type);
      if (place == 0 && has_turn(turn)) *global<float>(scale_at) = scale;
      divider.set_own_scale(scale, largest);
    } else {
      divider.set_scale(section.scales.data && has_turn(turn) ? *global<const float>(scale_at) : job.scale);
    }
#pragma unroll
    for (int v = 0; v < 2; ++v) {
      float values[8];
      pair[v].decode(kType, values);
      divider.divide(values);
      Vector<1> codes;
      codes.encode(job.cache_type, values);
      char* target = dst + turn * section.dst.head_bytes + columns[v];
      if (has_turn(turn)) section.in_words ? codes.store_words(target) : codes.store(target);
    }
  }
}

template <DType kType, int kTableBytes>
auto kernel_with_table(int turns, bool looks_ahead) {
  if (turns == 1) return kernel<rotate_vectors<kType, kTableBytes, 1, false>>();
  return looks_ahead ? kernel<rotate_vectors<kType, kTableBytes, kManyTurns, true>>()
                     : kernel<rotate_vectors<kType, kTableBytes, kManyTurns, false>>();
}

template <DType kType>
auto kernel_for(bool wide_cos_sin, int turns, bool looks_ahead) {
  return wide_cos_sin ? kernel_with_table<kType, 4>(turns, looks_ahead)
                      : kernel_with_table<kType, 2>(turns, looks_ahead);
}

}  // namespace

void launch_sections(Launch& launch, Sections& sections, int count, DType type) {
  int64_t lanes = 0;
  for (int index = 0; index < count; ++index)
    lanes += int64_t(sections.tokens) * sections.each[index].heads * sections.each[index].lanes.value;
  const uint32_t turns = lanes <= kFewLanes ? 1 : kManyTurns;
  const uint32_t resident_threads = device_info(launch.device).num_sms * kManyCtasPerSm * kRotateThreads;
  uint32_t ctas = 0;
  bool looks_ahead = false;
  for (int index = 0; index < kMaxSections; ++index) {
    sections.first_ctas[index] = ctas;
    if (index >= count) continue;
    Section& section = sections.each[index];
    section.head_groups = FastDivmod::of(ceil_div(section.heads, turns));
    const uint32_t token_threads = section.head_groups.value * section.lanes.value;
    sections.resident_tokens[index] = ceil_div(resident_threads, token_threads);
    looks_ahead |= sections.tokens > sections.resident_tokens[index];
    ctas += ceil_div<uint32_t>(sections.tokens * token_threads, kRotateThreads);
  }
  launch_kernel(launch,
                type == kBFloat16 ? kernel_for<kBFloat16>(sections.wide_cos_sin, turns, looks_ahead)
                                  : kernel_for<kFloat16>(sections.wide_cos_sin, turns, looks_ahead),
                {ctas, kRotateThreads, 0, true}, sections);
}

}  // namespace kv::cuda
