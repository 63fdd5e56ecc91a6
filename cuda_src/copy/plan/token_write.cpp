#include "copy/plan/token_write.h"

namespace kv {
namespace {

bool has_plain_numbers(const Cache& cache, DType type) {
  if (cache.scale_kind == kTokenScales) return false;
  if (type == cache.dtype) return true;
  return (type == kFloat16 || type == kBFloat16) && is_8bit(cache.dtype) &&
         (cache.dtype != kInt8 || cache.scale_kind != kNoScales);
}

// The scale that all heads share, if there is one.
bool find_scale(const Cache& cache, int part, int64_t layer, float& scale) {
  scale = cache.static_scale(part, layer, 0);
  for (int64_t head = 1; cache.scale_kind == kStaticScales && head < cache.size(kHead); ++head) {
    if (cache.static_scale(part, layer, head) != scale) return false;
  }
  return true;
}

bool describe_part(const Cache& cache, int index, int64_t layer, const View& tokens, TokenWrite::Part& part) {
  const Part& place = cache.parts[index];
  const Axis* axes = place.axes;
  for (AxisName name : {kBlock, kToken, kHead, kDim}) {
    if (!axes[name].is_strided()) return false;
  }
  const int64_t* strides = tokens.strides + tokens.ndim - 3;  // token, head, dim
  int64_t heads = axes[kHead].size, head_bytes = axes[kDim].size * tokens.itemsize;
  int64_t num_threads = tokens.size() * tokens.itemsize / (kTokenItemBytes * kTokenTurns);
  bool turns_by_head = heads % kTokenTurns == 0;
  if (strides[2] != tokens.itemsize || axes[kDim].step.bytes != cache.itemsize ||
      head_bytes % (kTokenItemBytes * (turns_by_head ? 1 : kTokenTurns)) || num_threads == 0 ||
      num_threads > kMaxIndex) {
    return false;
  }
  Step origin = place.origin + axes[kLayer].offset(layer);
  int64_t dst = origin.bytes;
  if (place.storage) dst += reinterpret_cast<int64_t>(place.storage->arrays[origin.entries]);
  bool converts = tokens.dtype != cache.dtype;
  (turns_by_head ? heads : head_bytes) /= kTokenTurns;
  part.src = tokens.data, part.dst = reinterpret_cast<char*>(dst);
  part.src_token_bytes = strides[0], part.src_head_bytes = strides[1];
  part.dst_block_bytes = axes[kBlock].step.bytes, part.dst_token_bytes = axes[kToken].step.bytes;
  part.dst_head_bytes = axes[kHead].step.bytes;
  part.src_turn_bytes = turns_by_head ? heads * part.src_head_bytes : head_bytes;
  part.dst_turn_bytes = turns_by_head ? heads * part.dst_head_bytes : head_bytes >> converts;
  part.places = FastDivmod::of(uint32_t(head_bytes / kTokenItemBytes));
  part.heads = FastDivmod::of(uint32_t(heads));
  part.num_threads = uint32_t(num_threads), part.scale = 1;
  int64_t src_bits = reinterpret_cast<int64_t>(part.src) | strides[0] | strides[1];
  int64_t dst_bits = dst | part.dst_block_bytes | part.dst_token_bytes | part.dst_head_bytes;
  if (src_bits % kTokenItemBytes || dst_bits & ((kTokenItemBytes >> converts) - 1)) return false;
  return !converts || find_scale(cache, index, layer, part.scale);
}

}  // namespace

bool plan_token_write(const Cache& cache, int64_t layer, const View& key, const View& value,
                      const View& slots, TokenWrite& write) {
  int64_t num_slots = cache.size(kBlock) * cache.size(kToken);
  if (cache.device == kHost || key.device != cache.device || slots.device != cache.device ||
      (layer < 0 && cache.size(kLayer) != 1) || num_slots == 0 || num_slots > kMaxIndex ||
      !has_plain_numbers(cache, key.dtype)) {
    return false;
  }
  for (int part = 0; part < cache.num_parts; ++part) {
    if (!describe_part(cache, part, layer < 0 ? 0 : layer, part ? value : key, write.parts[part]))
      return false;
  }
  write.slots = slots.data, write.slot_bytes = slots.strides[0], write.wide_slots = slots.dtype == kInt64;
  write.num_parts = cache.num_parts, write.num_slots = int(num_slots);
  write.block_size = FastDivmod::of(uint32_t(cache.size(kToken)));
  write.src_type = key.dtype, write.dst_type = cache.dtype;
  return true;
}

}  // namespace kv
