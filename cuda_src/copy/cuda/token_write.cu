#include "copy/cuda/convert.cuh"
#include "copy/cuda/copy.h"
#include "device/launch.cuh"
#include "runtime/residence.h"

namespace kv::cuda {
namespace {

// The first part has the first `first_ctas` CTAs. A thread asks for its slot and its items together: the
// source does not wait for the lookup. With equal types, bytes move unchanged.
template <DType kFrom, DType kTo>
__global__ void __launch_bounds__(kTokenWriteThreads)
    write_token_items(const __grid_constant__ TokenWrite write, uint32_t first_ctas, const FaultSink faults) {
  constexpr bool kConverts = kFrom != kTo;
  const bool is_second = blockIdx.x >= first_ctas;
  const TokenWrite::Part& part = write.parts[is_second];
  uint32_t token = (blockIdx.x - (is_second ? first_ctas : 0)) * kTokenWriteThreads + threadIdx.x;
  if (token >= part.num_threads) return;

  // Ask for the slot and the items.
  uint32_t place = part.places.take_digit(token) * kTokenItemBytes, head = part.heads.take_digit(token);
  int64_t slot = write.slots.load(token);
  const char* from = part.src + token * part.src_token_bytes + head * part.src_head_bytes + place;
  Vector<2> items[kTokenTurns];
#pragma unroll
  for (int turn = 0; turn < kTokenTurns; ++turn) items[turn].load(from + turn * part.src_turn_bytes);
  __syncwarp();  // or the compiler moves loads behind the slot's check

  // Convert the items if need be, and store them in the slot.
  if (faults.checked(kBadSlot, slot, write.num_slots) < 0) return;
  uint32_t block = uint32_t(slot), in_block = write.block_size.take_digit(block);
  char* to = part.dst + block * part.dst_block_bytes + in_block * part.dst_token_bytes +
             head * part.dst_head_bytes + (place >> kConverts);
  ShortDivider divider;
  if constexpr (kConverts) divider.set_scale(part.scale);
#pragma unroll
  for (int turn = 0; turn < kTokenTurns; ++turn, to += part.dst_turn_bytes) {
    if constexpr (kConverts) {
      float values[kVectorElements];
      items[turn].decode(kFrom, values);
      divider.divide(values);
      Vector<1> result;
      result.encode(kTo, values);
      result.store(to);
    } else {
      items[turn].store(to);
    }
  }
}

template <DType kFrom>
auto kernel_to(DType type) {
  return type == kE4M3   ? kernel<write_token_items<kFrom, kE4M3>>()
         : type == kE5M2 ? kernel<write_token_items<kFrom, kE5M2>>()
                         : kernel<write_token_items<kFrom, kInt8>>();
}

// This many of a part's constant scales travel in the kernel's parameters, which then need no memory held.
constexpr int kMaxInlineScales = 32;

// The scale of a head of a slot lies these steps from `at`. Without an address it is in `inlined`.
struct HeadScales {
  char* at;
  int64_t block_bytes, token_bytes, head_bytes;
  float inlined[kMaxInlineScales];
};

struct WriteScales {
  HeadScales parts[2];
};

// The CTAs along y are the parts, and a line is one head of one token.
template <bool kConverts>
__global__ void __launch_bounds__(kMaxCtaThreads)
    write_token_lines(const __grid_constant__ TokenWrite write, const __grid_constant__ Batch batch,
                      const __grid_constant__ Conversion conversion,
                      const __grid_constant__ WriteScales all_scales, const FaultSink faults) {
  const TokenWrite::Part& part = write.parts[blockIdx.y];
  const HeadScales& scales = all_scales.parts[blockIdx.y];
  LocatedLine line;
  float scale = part.scale;
  uint32_t token = blockIdx.x * batch.lines + threadIdx.x;
  if (threadIdx.x < batch.lines && token < part.num_threads) {
    const uint32_t head = part.heads.take_digit(token);
    const int32_t slot = faults.checked(kBadSlot, write.slots.load(token), write.num_slots);
    uint32_t block = max(slot, 0), in_block = write.block_size.take_digit(block);
    line.at[kSrc] = const_cast<char*>(part.src) + token * part.src_token_bytes + head * part.src_head_bytes;
    line.at[kDst] = part.dst + block * part.dst_block_bytes + in_block * part.dst_token_bytes +
                    head * part.dst_head_bytes;
    line.at[kDstScale] =
        scales.at + block * scales.block_bytes + in_block * scales.token_bytes + head * scales.head_bytes;
    line.count = slot < 0 ? 0 : part.places.value;
    if (kConverts && !scales.at && scales.head_bytes) scale = scales.inlined[head];
  }
  if constexpr (kConverts)
    convert_batch<2, 1, false>(batch, conversion, line, batch.lines, scale);
  else
    copy_batch<uint4>(batch, line);
}

void describe_scales(Launch& launch, const TokenWrite::Part& part, HeadScales& scales) {
  const Part& table = *part.scales;
  const Axis* axes = table.axes;
  char* first = table.address(axes[kLayer].offset(part.layer));
  scales.at = first;
  scales.block_bytes = axes[kBlock].step.bytes;
  scales.token_bytes = axes[kToken].step.bytes;
  scales.head_bytes = axes[kHead].step.bytes;
  if (table.storage->constants.empty()) return;
  if (part.heads.value > kMaxInlineScales) {
    scales.at = device_constants(launch, *table.storage) + (first - table.storage->arrays[0]);
    return;
  }
  for (uint32_t head = 0; head < part.heads.value; ++head)
    scales.inlined[head] = load_number(first + head * scales.head_bytes, kFloat32);
  scales.at = nullptr;
  scales.head_bytes = sizeof(float);
}

static_assert(kMostHeadItems <= kMaxCtaThreads);

void write_lines(Launch& launch, const TokenWrite& write) {
  const bool converts = write.src_type != write.dst_type;
  const TokenWrite::Part &keys = write.parts[0], &last = write.parts[write.num_parts - 1];
  Batch batch = make_batch({std::max(keys.places.value, last.places.value), kTokenItemBytes});
  batch.long_bytes[kSrc] = kTokenItemBytes;
  batch.long_bytes[kDst] = kTokenItemBytes >> converts;
  WriteScales scales{};
  for (int part = 0; keys.scales && part < write.num_parts; ++part)
    describe_scales(launch, write.parts[part], scales.parts[part]);
  Conversion conversion{write.computes_scales ? Work::kQuantise : Work::kConvert,
                        {{write.src_type}, {write.dst_type}},
                        {false, scales.parts[0].at != nullptr}};
  conversion.vectors.in_words[kDst] = write.in_words;
  const Grid grid{dim3(ceil_div(keys.num_threads, batch.lines), write.num_parts), batch.threads,
                  converts ? batch.convert_shared_bytes(write.computes_scales) : batch.copy_shared_bytes()};
  auto chosen = converts ? kernel<write_token_lines<true>>() : kernel<write_token_lines<false>>();
  launch_kernel(launch, chosen, grid, write, batch, conversion, scales, fault_sink(launch));
}

}  // namespace

void run_token_write(Launch& launch, const TokenWrite& write) {
  if (write.in_lines) return write_lines(launch, write);
  auto chosen = write.src_type == write.dst_type ? kernel<write_token_items<kInt8, kInt8>>()
                : write.src_type == kBFloat16    ? kernel_to<kBFloat16>(write.dst_type)
                                                 : kernel_to<kFloat16>(write.dst_type);
  auto ctas_of = [&](int part) {
    return part < write.num_parts ? ceil_div(write.parts[part].num_threads, kTokenWriteThreads) : 0;
  };
  launch_kernel(launch, chosen, {ctas_of(0) + ctas_of(1), kTokenWriteThreads}, write, ctas_of(0),
                fault_sink(launch));
}

}  // namespace kv::cuda
