// What a panel keeps in shared memory: where its lines lie, and the images of their sheets.
//
// An image has a side's sheets as memory has them, block by block and head by head. If a panel's lines are
// all there and fill their sheets in order, it is whole, and each sheet moves as one run. Otherwise the
// sheets move token by token, with neighbouring tokens in neighbouring lanes.
#pragma once

#include "copy/cuda/panels.h"
#include "device/launch.cuh"
#include "device/packed_vector.cuh"
#include "device/ptx_sm80.cuh"

namespace kv::cuda {

template <class T>
__device__ __forceinline__ T* panel_shared(uint32_t start) {
  return reinterpret_cast<T*>(dynamic_shared<char>() + start);
}

// Those of a panel's first head. Without one, a source is zeros and a destination is skipped.
__device__ __forceinline__ char** line_addresses(const PanelShape& shape, int part, int array) {
  return panel_shared<char*>(0) + (part * kPanelArrays + array) * shape.lines.value;
}

// A thread's vectors: one place of one head, in eight lines. A thread that is not busy has the first one's.
struct PanelThread {
  uint32_t number, place, head, first_line;
  bool is_busy;

  __device__ __forceinline__ explicit PanelThread(const PanelShape& shape)
      : is_busy(threadIdx.x < shape.busy_threads) {
    uint32_t rest = number = is_busy ? threadIdx.x : 0;
    place = shape.places.take_digit(rest);
    head = shape.heads.take_digit(rest);
    first_line = rest * kVectorElements;
  }
};

template <int kBytes>
class PanelImage {
 public:
  using Vectors = Vector<kBytes>[kVectorElements];

  __device__ __forceinline__ PanelImage(const Panels& panels, const PanelThread& thread, int part, Role role)
      : shape_(panels.shape),
        side_(panels.sides[part][role]),
        thread_(thread),
        head_bytes_(panels.arrays[part][role].bytes[kHead]),
        lines_(line_addresses(panels.shape, part, role)) {}

  // Whether a line lies where a whole panel has it.
  __device__ __forceinline__ bool is_in_place(uint32_t line) const {
    if (side_.order == PanelSide::kRows) return true;
    uint32_t block = line;
    const uint32_t token = side_.sheet_lines.take_digit(block);
    char* const first = lines_[line - token];
    return lines_[line] == first + token * side_.token_bytes &&
           (reinterpret_cast<uintptr_t>(first) | head_bytes_) % kChunkBytes == 0;
  }

  // Starts to fill the image from memory.
  __device__ __forceinline__ void load(bool is_whole) const {
    auto load_chunk = [&](uint32_t offset, const char* at, bool present = true) {
      cp_async_16(shared_address(at_offset(offset)), at, present);
    };
    if (__builtin_expect(is_whole, 1)) return for_each_chunk(load_chunk);
    for_each_piece([&](uint32_t offset, const char* at) {
      side_.order == PanelSide::kColumns ? gather_elements(offset, at) : load_chunk(offset, at, at);
    });
  }

  __device__ __forceinline__ void store(bool is_whole) const {
    auto store_chunk = [&](uint32_t offset, char* at) {
      *global<uint4>(at) = *reinterpret_cast<uint4*>(at_offset(offset));
    };
    if (__builtin_expect(is_whole, 1)) return for_each_chunk(store_chunk);
    for_each_piece([&](uint32_t offset, char* at) {
      if (at) side_.order == PanelSide::kColumns ? scatter_elements(offset, at) : store_chunk(offset, at);
    });
  }

  // These two reach the thread's own vectors.
  __device__ __forceinline__ void get(Vectors& vectors) const {
    for_each_turn([&](int turn, Word* at) {
      const Word word = *at;
      memcpy(vectors[turn].words, &word, sizeof word);
    });
    if (side_.order == PanelSide::kColumns) transpose(vectors);
  }

  __device__ __forceinline__ void put(Vectors& vectors) const {
    if (!thread_.is_busy) return;
    auto put_turn = [&](int turn, Word* at) {
      Word word;
      memcpy(&word, vectors[turn].words, sizeof word);
      *at = word;
    };
    if (side_.order != PanelSide::kColumns) return for_each_turn(put_turn);
    transpose(vectors);
    for_each_turn(put_turn);
  }

 private:
  using Word = std::conditional_t<kBytes == 1, uint2, uint4>;
  using Element = std::conditional_t<kBytes == 1, uint8_t, uint16_t>;
  static constexpr int kChunkElements = kChunkBytes / kBytes;
  static constexpr int kThreadChunks = sizeof(Vectors) / kChunkBytes;

  __device__ __forceinline__ uint32_t column_bytes() const { return side_.sheet_lines.value * kBytes; }

  // The chunks of each 128 bytes are permuted, so that a row's places lie in different banks.
  __device__ __forceinline__ char* at_offset(uint32_t offset) const {
    return panel_shared<char>(side_.image_start) + (offset ^ (offset >> side_.swizzle_shift & 0x70));
  }

  // In columns, a turn has one dim of the thread's eight lines.
  template <class Visit>
  __device__ __forceinline__ void for_each_turn(Visit visit) const {
    const bool has_columns = side_.order == PanelSide::kColumns;
    uint32_t block = thread_.first_line;
    const uint32_t token = side_.sheet_lines.take_digit(block), in_row = thread_.place * sizeof(Word);
    const uint32_t in_chunk = has_columns ? 0 : in_row % kChunkBytes;
    const uint32_t first = (block * shape_.heads.value + thread_.head) * side_.sheet_bytes +
                           (in_row - in_chunk) * side_.sheet_lines.value + token * side_.token_bytes +
                           in_chunk;
    const uint32_t step = has_columns ? column_bytes() : kChunkBytes;
#pragma unroll
    for (int turn = 0; turn < kVectorElements; ++turn)
      visit(turn, reinterpret_cast<Word*>(at_offset(first + turn * step)));
  }

  // Some neighbouring threads share each sheet.
  struct Share {
    uint32_t first_chunk, sheet_offset;
    char* const* lines;
    int64_t head_offset;
  };

  __device__ __forceinline__ Share own_share() const {
    uint32_t sheet = thread_.number;
    const uint32_t first_chunk = side_.sheet_threads.take_digit(sheet);
    uint32_t block = sheet;
    const uint32_t head = shape_.heads.take_digit(block);
    return {first_chunk, sheet * side_.sheet_bytes, lines_ + block * side_.sheet_lines.value,
            head * head_bytes_};
  }

  // Calls visit(offset, at) for this thread's chunks of a whole panel.
  template <class Visit>
  __device__ __forceinline__ void for_each_chunk(Visit visit) const {
    if (!thread_.is_busy) return;
    const Share share = own_share();
    const uint32_t first = share.first_chunk * kChunkBytes, step = side_.sheet_threads.value * kChunkBytes;
    char* at = share.lines[0] + share.head_offset + first;
#pragma unroll
    for (int turn = 0; turn < kThreadChunks; ++turn, at += step)
      visit(share.sheet_offset + first + turn * step, settled(at));
  }

  // The same in any panel, for pieces: as many bytes of one token's row. `at` may be null.
  template <class Visit>
  __device__ __forceinline__ void for_each_piece(Visit visit) const {
    if (!thread_.is_busy) return;
    const Share share = own_share();
#pragma unroll 1
    for (int turn = 0; turn < kThreadChunks; ++turn) {
      uint32_t piece = share.first_chunk + turn * side_.sheet_threads.value;
      const uint32_t token = side_.sheet_lines.take_digit(piece);
      const uint32_t in_sheet = piece * side_.sheet_lines.value * kChunkBytes;
      char* const line = share.lines[token];
      visit(share.sheet_offset + in_sheet + token * side_.token_bytes,
            line ? line + share.head_offset + in_sheet : nullptr);
    }
  }

  __device__ __forceinline__ void gather_elements(uint32_t offset, const char* at) const {
    Element elements[kChunkElements] = {};
#pragma unroll
    for (int dim = 0; dim < kChunkElements; ++dim) {
      if (at) elements[dim] = *global<const Element>(at + dim * column_bytes());
    }
#pragma unroll
    for (int dim = 0; dim < kChunkElements; ++dim)
      *reinterpret_cast<Element*>(at_offset(offset + dim * column_bytes())) = elements[dim];
  }

  __device__ __forceinline__ void scatter_elements(uint32_t offset, char* at) const {
#pragma unroll
    for (int dim = 0; dim < kChunkElements; ++dim) {
      const uint32_t step = dim * column_bytes();
      *global<Element>(at + step) = *reinterpret_cast<Element*>(at_offset(offset + step));
    }
  }

  const PanelShape& shape_;
  const PanelSide& side_;
  const PanelThread& thread_;
  const int64_t head_bytes_;
  char* const* const lines_;
};

}  // namespace kv::cuda
