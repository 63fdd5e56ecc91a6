#include "copy/cuda/copy.h"
#include "copy/cuda/elements.cuh"

namespace kv::cuda {
namespace {

// The CTAs along y are the keys and the values. A thread asks for its slot and its items together: the source
// does not wait for the lookup. With equal types, bytes move unchanged.
template <DType kFrom, DType kTo>
__global__ void __launch_bounds__(kTokenWriteThreads)
    write_token_items(const __grid_constant__ TokenWrite write, const FaultSink faults) {
  constexpr bool kConverts = kFrom != kTo;
  const TokenWrite::Part& part = write.parts[blockIdx.y];
  uint32_t token = blockIdx.x * kTokenWriteThreads + threadIdx.x;
  if (token >= part.num_threads) return;

  // Ask for the slot and the items.
  uint32_t place = part.places.take_digit(token) * kTokenItemBytes, head = part.heads.take_digit(token);
  int64_t slot = write.slots.load(token);
  const char* from = part.src + token * part.src_token_bytes + head * part.src_head_bytes + place;
  Item<2> items[kTokenTurns];
#pragma unroll
  for (int turn = 0; turn < kTokenTurns; ++turn) items[turn].load(from + turn * part.src_turn_bytes, kFrom);
  __syncwarp();  // or the compiler moves loads behind the slot's check

  // Convert the items if need be, and store them in the slot.
  if (faults.checked(kBadSlot, slot, write.num_slots) < 0) return;
  uint32_t block = uint32_t(slot), in_block = write.block_size.take_digit(block);
  char* to = part.dst + block * part.dst_block_bytes + in_block * part.dst_token_bytes +
             head * part.dst_head_bytes + (place >> kConverts);
  Divider divider;
  if constexpr (kConverts) divider.set_scale(part.scale);
#pragma unroll
  for (int turn = 0; turn < kTokenTurns; ++turn, to += part.dst_turn_bytes) {
    if constexpr (kConverts) {
      float values[kVectorElements];
      items[turn].decode(kFrom, values);
      divider.divide(values);
      Item<1>::store(to, kTo, values);
    } else {
      const uint32_t* words = items[turn].words;
      *global<uint4>(to) = uint4{words[0], words[1], words[2], words[3]};
    }
  }
}

template <DType kFrom>
auto kernel_to(DType type) {
  return type == kE4M3   ? kernel<write_token_items<kFrom, kE4M3>>()
         : type == kE5M2 ? kernel<write_token_items<kFrom, kE5M2>>()
                         : kernel<write_token_items<kFrom, kInt8>>();
}

}  // namespace

void run_token_write(Launch& launch, const TokenWrite& write) {
  auto chosen = write.src_type == write.dst_type ? kernel<write_token_items<kInt8, kInt8>>()
                : write.src_type == kBFloat16    ? kernel_to<kBFloat16>(write.dst_type)
                                                 : kernel_to<kFloat16>(write.dst_type);
  uint32_t threads = std::max(write.parts[0].num_threads, write.parts[write.num_parts - 1].num_threads);
  Grid grid{dim3(ceil_div(threads, kTokenWriteThreads), write.num_parts), kTokenWriteThreads};
  launch_kernel(launch, chosen, grid, write, fault_sink(launch));
}

}  // namespace kv::cuda
