#include "copy/plan/token_write.h"

namespace kv {
namespace {

// A step along an axis of one index is never taken, and its value may be anything.
int64_t stride_from_end(const View& view, int back) {
  const int axis = view.ndim - 1 - back;
  return view.shape[axis] == 1 ? 0 : view.strides[axis];
}

bool has_one_scale(const Cache& cache, int part, int64_t layer) {
  if (!cache.format.has_scale_arrays()) return true;
  if (cache.scales[part].storage->constants.empty()) return false;
  for (int64_t head = 1; head < cache.size(kHead); ++head) {
    if (cache.static_scale(part, layer, head) != cache.static_scale(part, layer, 0)) return false;
  }
  return true;
}

// A thread's turns go across the heads where those divide, else along each head.
bool divides_into_turns(const TokenWrite::Part& part) {
  return part.heads.value % kTokenTurns == 0 || part.places.value % kTokenTurns == 0;
}

void divide_into_turns(TokenWrite::Part& part, bool converts) {
  if (part.heads.value % kTokenTurns == 0) {
    part.heads = FastDivmod::of(part.heads.value / kTokenTurns);
    part.src_turn_bytes = part.heads.value * part.src_head_bytes;
    part.dst_turn_bytes = part.heads.value * part.dst_head_bytes;
    part.num_threads = part.num_threads / kTokenTurns * part.places.value;
  } else {
    part.places = FastDivmod::of(part.places.value / kTokenTurns);
    part.src_turn_bytes = int64_t(part.places.value) * kTokenItemBytes;
    part.dst_turn_bytes = part.src_turn_bytes >> converts;
    part.num_threads *= part.places.value;
  }
}

// Each of these functions returns the condition that fails, or null.

const char* check_formats(const Format& cache, DType tokens) {
  if (!cache.is_basic() || !cache.rule.is_default())
    return "at most one float32 scale a head, by the default rule";
  if (is_16bit_float(tokens) && is_8bit(cache.dtype) && cache.has_values()) return nullptr;
  return tokens == cache.dtype && !cache.has_token_scales()
             ? nullptr
             : "equal dtypes, or a conversion from 16 to 8 bits";
}

const char* check_strides(const Part& part) {
  for (AxisName name : {kBlock, kToken, kHead, kDim}) {
    if (!part.axes[name].is_strided()) return "a layer in one array, with no split axis";
  }
  return nullptr;
}

int64_t head_address_bits(const Part& part, const char* first) {
  return reinterpret_cast<int64_t>(first) | part.axes[kBlock].step.bytes | part.axes[kToken].step.bytes |
         part.axes[kHead].step.bytes;
}

// Describes a part in lines.
const char* describe_part(const Cache& cache, const Part& numbers, int index, int64_t layer,
                          const View& tokens, TokenWrite& write) {
  const Axis* axes = numbers.axes;
  if (const char* failed = check_strides(numbers)) return failed;
  if (stride_from_end(tokens, 0) != tokens.itemsize || axes[kDim].step.bytes != cache.format.itemsize)
    return "contiguous heads";
  const int64_t head_bytes = axes[kDim].size * tokens.itemsize, bytes = tokens.size() * tokens.itemsize;
  if (head_bytes % kTokenItemBytes) return "heads of a multiple of 16 bytes";
  if (bytes == 0 || bytes / kTokenItemBytes > kMaxIndex) return "from 16 bytes to 32 GiB of tokens";

  TokenWrite::Part& part = write.parts[index];
  part.src = tokens.data;
  part.src_token_bytes = stride_from_end(tokens, 2);
  part.src_head_bytes = stride_from_end(tokens, 1);
  part.dst = numbers.address(axes[kLayer].offset(layer));
  part.dst_block_bytes = axes[kBlock].step.bytes;
  part.dst_token_bytes = axes[kToken].step.bytes;
  part.dst_head_bytes = axes[kHead].step.bytes;
  part.places = FastDivmod::of(uint32_t(head_bytes / kTokenItemBytes));
  part.heads = FastDivmod::of(uint32_t(axes[kHead].size));
  part.num_threads = uint32_t(tokens.shape[tokens.ndim - 3] * axes[kHead].size);
  part.scale = 1;
  part.scales = nullptr;
  part.layer = layer;

  const bool converts = write.src_type != write.dst_type;
  const int64_t src_bits = reinterpret_cast<int64_t>(part.src) | part.src_token_bytes | part.src_head_bytes;
  const int64_t dst_bits = head_address_bits(numbers, part.dst);
  if (src_bits % kTokenItemBytes || dst_bits & (converts ? 3 : kTokenItemBytes - 1)) return "aligned heads";
  write.in_words |= dst_bits % 8 != 0;
  return nullptr;
}

const char* describe_scales(const Cache& cache, int64_t layer, TokenWrite& write) {
  const bool are_uniform = has_one_scale(cache, 0, layer) && has_one_scale(cache, cache.num_parts - 1, layer);
  for (int index = 0; index < write.num_parts; ++index) {
    const int part = std::min(index, cache.num_parts - 1);
    if (are_uniform) {
      write.parts[index].scale = cache.static_scale(part, layer, 0);
      continue;
    }
    const Part& scales = cache.scales[part];
    if (const char* failed = check_strides(scales)) return failed;
    if (head_address_bits(scales, scales.address(scales.axes[kLayer].offset(layer))) % sizeof(float))
      return "aligned scales";
    write.parts[index].scales = &scales;
  }
  return nullptr;
}

// `numbers` are the places of the tokens' arrays.
const char* plan_parts(const Cache& cache, const Part* numbers, const View* const* tokens, int num_parts,
                       int64_t layer, const View& slots, TokenWrite& write) {
  if (cache.device == kHost || tokens[0]->device != cache.device || slots.device != cache.device)
    return "the cache, the tokens and the slots on one GPU";
  if (layer < 0 && cache.size(kLayer) != 1) return "one layer";
  if (cache.num_slots() == 0 || cache.num_slots() > kMaxIndex) return "a cache of 1 to 2**31 - 1 slots";
  if (const char* failed = check_formats(cache.format, tokens[0]->dtype)) return failed;
  write.slots = IndexArray<1>(slots);
  write.num_parts = num_parts;
  write.num_slots = int(cache.num_slots());
  write.block_size = FastDivmod::of(uint32_t(cache.size(kToken)));
  write.src_type = tokens[0]->dtype;
  write.dst_type = cache.format.dtype;
  write.computes_scales = cache.format.has_token_scales();
  write.in_words = false;

  layer = std::max<int64_t>(layer, 0);
  const bool converts = write.src_type != write.dst_type;
  for (int part = 0; part < num_parts; ++part) {
    if (const char* failed = describe_part(cache, numbers[part], part, layer, *tokens[part], write))
      return failed;
  }
  if (const char* failed = converts ? describe_scales(cache, layer, write) : nullptr) return failed;

  const TokenWrite::Part &keys = write.parts[0], &last = write.parts[num_parts - 1];
  write.in_lines = keys.scales || write.in_words || !divides_into_turns(keys) || !divides_into_turns(last);
  if (write.in_lines)
    return std::max(keys.places.value, last.places.value) > kMostHeadItems ? "heads of up to 16 KiB"
                                                                           : nullptr;
  for (int part = 0; part < num_parts; ++part) divide_into_turns(write.parts[part], converts);
  return nullptr;
}

}  // namespace

const char* plan_token_write(const Cache& cache, int64_t layer, const View& key, const View& value,
                             const View& slots, TokenWrite& write) {
  const View* tokens[] = {&key, &value};
  return plan_parts(cache, cache.parts, tokens, cache.num_parts, layer, slots, write);
}

const char* plan_joined_write(const Cache& cache, int64_t layer, const View* keys, int num_keys,
                              const View& slots, TokenWrite& write) {
  if (num_keys != 2 || cache.num_parts != 1 || !cache.joined.empty() || cache.format.has_token_scales() ||
      keys[0].dtype != keys[1].dtype || !cache.parts[0].axes[kDim].is_strided()) {
    return "a key of two arrays of one dtype, for a cache of keys alone without token scales";
  }
  const View* tokens[] = {&keys[0], &keys[1]};
  Part pieces[] = {cache.parts[0], cache.parts[0]};
  const int64_t first_width = keys[0].shape[keys[0].ndim - 1];
  pieces[0].select(kDim, 0, 1, first_width);
  pieces[1].select(kDim, first_width, 1, keys[1].shape[keys[1].ndim - 1]);
  return plan_parts(cache, pieces, tokens, 2, layer, slots, write);
}

}  // namespace kv
