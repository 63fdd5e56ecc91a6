#include "copy/plan/token_write.h"

namespace kv {
namespace {

// Each of these functions returns the condition that fails, or null.

const char* check_formats(const Format& cache, DType tokens) {
  if (cache.has_token_scales()) return "a cache without token scales";
  bool converts = is_16bit_float(tokens) && is_8bit(cache.dtype) && cache.has_values();
  return tokens == cache.dtype || converts ? nullptr : "equal dtypes, or a conversion from 16 to 8 bits";
}

const char* find_scale(const Cache& cache, int part, int64_t layer, float& scale) {
  scale = cache.static_scale(part, layer, 0);
  for (int64_t head = 1; cache.format.has_head_scales() && head < cache.size(kHead); ++head) {
    if (cache.static_scale(part, layer, head) != scale) return "one scale for all heads";
  }
  return nullptr;
}

const char* describe_part(const Cache& cache, int index, int64_t layer, const View& tokens,
                          TokenWrite::Part& part) {
  const Axis* axes = cache.parts[index].axes;
  for (AxisName name : {kBlock, kToken, kHead, kDim}) {
    if (!axes[name].is_strided()) return "a layer in one array, with no split axis";
  }
  const int64_t* strides = tokens.strides + tokens.ndim - 3;  // token, head, dim
  if (strides[2] != tokens.itemsize || axes[kDim].step.bytes != cache.format.itemsize)
    return "contiguous heads";

  // A thread's turns go across the heads where those divide, else along each head.
  int64_t heads = axes[kHead].size, head_bytes = axes[kDim].size * tokens.itemsize;
  bool turns_by_head = heads % kTokenTurns == 0;
  if (head_bytes % (kTokenItemBytes * (turns_by_head ? 1 : kTokenTurns)))
    return "heads of a multiple of 64 bytes, or a multiple of 4 heads of a multiple of 16";
  int64_t num_threads = tokens.size() * tokens.itemsize / (kTokenItemBytes * kTokenTurns);
  if (num_threads == 0 || num_threads > kMaxIndex) return "from 64 bytes to 128 GiB of tokens";
  (turns_by_head ? heads : head_bytes) /= kTokenTurns;

  bool converts = tokens.dtype != cache.format.dtype;
  part.src = tokens.data;
  part.src_token_bytes = strides[0];
  part.src_head_bytes = strides[1];
  part.src_turn_bytes = turns_by_head ? heads * part.src_head_bytes : head_bytes;
  part.dst = cache.parts[index].address(axes[kLayer].offset(layer));
  part.dst_block_bytes = axes[kBlock].step.bytes;
  part.dst_token_bytes = axes[kToken].step.bytes;
  part.dst_head_bytes = axes[kHead].step.bytes;
  part.dst_turn_bytes = turns_by_head ? heads * part.dst_head_bytes : head_bytes >> converts;
  part.places = FastDivmod::of(uint32_t(head_bytes / kTokenItemBytes));
  part.heads = FastDivmod::of(uint32_t(heads));
  part.num_threads = uint32_t(num_threads);
  part.scale = 1;

  int64_t src_bits = reinterpret_cast<int64_t>(part.src) | strides[0] | strides[1];
  int64_t dst_bits =
      reinterpret_cast<int64_t>(part.dst) | part.dst_block_bytes | part.dst_token_bytes | part.dst_head_bytes;
  if (src_bits % kTokenItemBytes || dst_bits & ((kTokenItemBytes >> converts) - 1)) return "aligned heads";
  return converts ? find_scale(cache, index, layer, part.scale) : nullptr;
}

}  // namespace

const char* plan_token_write(const Cache& cache, int64_t layer, const View& key, const View& value,
                             const View& slots, TokenWrite& write) {
  if (cache.device == kHost || key.device != cache.device || slots.device != cache.device)
    return "the cache, the tokens and the slots on one GPU";
  if (layer < 0 && cache.size(kLayer) != 1) return "one layer";
  if (cache.num_slots() == 0 || cache.num_slots() > kMaxIndex) return "a cache of 1 to 2**31 - 1 slots";
  if (const char* failed = check_formats(cache.format, key.dtype)) return failed;
  for (int part = 0; part < cache.num_parts; ++part) {
    const View& tokens = part ? value : key;
    if (const char* failed = describe_part(cache, part, layer < 0 ? 0 : layer, tokens, write.parts[part]))
      return failed;
  }
  write.slots = IndexArray<1>(slots);
  write.num_parts = cache.num_parts;
  write.num_slots = int(cache.num_slots());
  write.block_size = FastDivmod::of(uint32_t(cache.size(kToken)));
  write.src_type = key.dtype;
  write.dst_type = cache.format.dtype;
  return nullptr;
}

}  // namespace kv
