// The kernel of panels.h. Equal widths move as bytes, and unequal ones convert through float32.
#include "copy/cuda/convert.cuh"
#include "copy/cuda/cursor.cuh"
#include "copy/cuda/panel_image.cuh"
#include "copy/cuda/row_lines.cuh"

namespace kv::cuda {
namespace {

__device__ __noinline__ Vector<1> quantise_by_any_scale(Vector<2> vector, DType from, ShortDivider divider,
                                                        DType to) {
  float values[kVectorElements];
  vector.decode(from, values);
  divider.divide(values);
  Vector<1> result;
  result.encode(to, values);
  return result;
}

// All threads of a CTA make each public call.
template <int kSrcBytes, int kDstBytes>
class Panel {
 public:
  __device__ __forceinline__ explicit Panel(const Panels& panels)
      : panels_(panels), shape_(panels.shape), conversion_(panels.conversion), thread_(panels.shape) {}

  // Leaves the addresses of the panel's lines, and finds out whether it is whole.
  __device__ __forceinline__ void locate(uint32_t number) {
    const uint32_t head = shape_.head_panels.take_digit(number) * shape_.heads.value;
    const uint32_t middle = shape_.middle_panels.take_digit(number);
    const uint32_t layer = shape_.layers_are_near ? middle : number;
    const uint32_t first_pair = (shape_.layers_are_near ? number : middle) * shape_.panel_pairs;
    bool is_whole = true;
#pragma unroll 1
    for (uint32_t line = threadIdx.x; line < shape_.lines.value; line += blockDim.x) {
      uint32_t pair = line;
      const uint32_t token = shape_.pair_lines.take_digit(pair);
      is_whole &= locate_line(line, {layer, first_pair + pair, token, head});
    }
    __syncthreads();
#pragma unroll 1
    for (uint32_t line = threadIdx.x; line < shape_.lines.value; line += blockDim.x) {
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        if (part < shape_.num_parts)
          is_whole &= source_image(part).is_in_place(line) & target_image(part).is_in_place(line);
      }
    }
    is_whole_ = __syncthreads_and(is_whole);
  }

  // Moves the parts from `first` to before `end`.
  __device__ __forceinline__ void move(int first, int end) const {
    // Ask for all that comes through shared memory, and for the first part's rows.
    Vector<kSrcBytes> vectors[kTurns];
    load_rows(first, end, vectors);
#pragma unroll 1
    for (int part = first; part < end; ++part) {
      if (!has_rows(part, kSrc)) source_image(part).load(is_whole_);
      if (kConverts && !conversion_.computes_scales()) load_scales(part);
      cp_async_commit();
    }

#pragma unroll 1
    for (int part = first; part < end; ++part) {
      const bool has_next = part + 1 < end;
      has_next ? cp_async_wait<1>() : cp_async_wait<0>();
      __syncthreads();
      if (!has_rows(part, kSrc)) source_image(part).get(vectors);

      // Convert the vectors.
      Vector<kDstBytes> results[kTurns];
      if constexpr (!kConverts)
        memcpy(results, vectors, sizeof results);
      else if constexpr (kSrcBytes == 1)
        dequantise_rows(part, vectors, results);
      else
        quantise_rows(part, vectors, results);

      // Store them. The next part's rows are asked for as soon as there are registers.
      if (has_rows(part, kDst))
        store_rows(part, results);
      else
        target_image(part).put(results);
      load_rows(part + 1, end, vectors);
      if (has_rows(part, kDst)) continue;
      __syncthreads();
      target_image(part).store(is_whole_);
    }
  }

 private:
  static constexpr int kTurns = kVectorElements;
  static constexpr bool kConverts = kSrcBytes != kDstBytes;
  static constexpr Role kScaledSide = kSrcBytes == 1 ? kSrc : kDst;

  struct alignas(kChunkBytes) RowDivider {
    ShortDivider divider;
  };

  __device__ __forceinline__ bool has_rows(int part, Role side) const {
    return panels_.sides[part][side].order == PanelSide::kRows;
  }
  __device__ __forceinline__ auto source_image(int part) const {
    return PanelImage<kSrcBytes>(panels_, thread_, part, kSrc);
  }
  __device__ __forceinline__ auto target_image(int part) const {
    return PanelImage<kDstBytes>(panels_, thread_, part, kDst);
  }

  // Rows are numbered by head, and then by line.
  __device__ __forceinline__ uint32_t first_row() const {
    return thread_.head * shape_.lines.value + thread_.first_line;
  }
  __device__ __forceinline__ float* given_scales(int part) const {
    return panel_shared<float>(shape_.scales_start) + part * shape_.rows;
  }
  __device__ __forceinline__ RowDivider* dividers() const {
    return panel_shared<RowDivider>(shape_.dividers_start);
  }
  __device__ __forceinline__ Largest<2>* largest(uint32_t row) const {
    return panel_shared<Largest<2>>(shape_.largest_start) + row * shape_.odd_places();
  }

  // `row` has the number of a pair in place of a block. False if the line lacks a side.
  __device__ __forceinline__ bool locate_line(uint32_t line, HeadIndex row) const {
    constexpr int kArrays = kConverts ? kPanelArrays : 2;
    RowPair pair{};
    const bool has_dst = row.block < shape_.num_pairs && panels_.ids.find(row, pair);
    const bool has_src = has_dst && !pair.zeros, exists[] = {has_src, has_dst, has_src};
    const HeadIndex indices[] = {pair.sides[kSrc], pair.sides[kDst], pair.sides[kScaledSide]};

    // The arrays' addresses are all asked for before any is used.
    int64_t starts[2][kArrays];
#pragma unroll
    for (int index = 0; index < 2 * kArrays; ++index) {
      const int part = index / kArrays, array = index % kArrays;
      starts[part][array] =
          array_of(panels_.arrays[part][array], indices[array], exists[array] && part < shape_.num_parts);
    }
#pragma unroll
    for (int index = 0; index < 2 * kArrays; ++index) {
      const int part = index / kArrays, array = index % kArrays;
      char* const at = address_of(panels_.arrays[part][array], indices[array], starts[part][array]);
      if (part < shape_.num_parts) line_addresses(shape_, part, array)[line] = exists[array] ? at : nullptr;
    }
    return has_src;
  }

  // Calls visit(turn, at) for this thread's vectors on a side of rows. Unless the panel is whole, `at` may be
  // null.
  template <int kBytes, bool kIsWhole, class Visit>
  __device__ __forceinline__ void for_each_vector(int part, Role side, Visit visit) const {
    struct alignas(kChunkBytes) TwoLines {
      char* at[2];
    };
    const auto* lines =
        reinterpret_cast<const TwoLines*>(line_addresses(shape_, part, side) + thread_.first_line);
    const int64_t offset =
        thread_.head * panels_.arrays[part][side].bytes[kHead] + thread_.place * sizeof(Vector<kBytes>);
#pragma unroll
    for (int turn = 0; turn < kTurns; turn += 2) {
      const TwoLines two = lines[turn / 2];
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        if (kIsWhole || two.at[odd]) visit(turn + odd, settled(two.at[odd] + offset));
      }
    }
  }

  // Gives zeros where a part has no rows, which frees the registers meanwhile.
  __device__ __forceinline__ void load_rows(int part, int end, Vector<kSrcBytes> (&vectors)[kTurns]) const {
    auto load = [&](int turn, const char* at) { vectors[turn].load(at); };
    const bool loads = part < end && has_rows(part, kSrc);
    if (loads && is_whole_) return for_each_vector<kSrcBytes, true>(part, kSrc, load);
#pragma unroll
    for (auto& vector : vectors) vector = {};
    if (__builtin_expect(loads, 0)) for_each_vector<kSrcBytes, false>(part, kSrc, load);
  }

  __device__ __forceinline__ void store_rows(int part, const Vector<kDstBytes> (&vectors)[kTurns]) const {
    auto store = [&](int turn, char* at) { vectors[turn].store(at); };
    if (!thread_.is_busy) return;
    if (__builtin_expect(is_whole_, 1)) return for_each_vector<kDstBytes, true>(part, kDst, store);
    for_each_vector<kDstBytes, false>(part, kDst, store);
  }

  // Shares the rows among the threads, and calls visit(row, at) with the address of each one's scale. That is
  // null for a row that has no source, or no array of scales.
  template <class Visit>
  __device__ __forceinline__ void for_each_row(int part, Visit visit) const {
#pragma unroll 1
    for (uint32_t row = threadIdx.x; row < shape_.rows; row += blockDim.x) {
      uint32_t head = row;
      char* const line = line_addresses(shape_, part, kPanelScales)[shape_.lines.take_digit(head)];
      visit(row, line ? line + head * panels_.arrays[part][kPanelScales].bytes[kHead] : nullptr);
    }
  }

  __device__ __forceinline__ void load_scales(int part) const {
    for_each_row(part, [&](uint32_t row, const char* at) {
      float* const scale = given_scales(part) + row;
      if (at)
        cp_async_word<sizeof(float)>(shared_address(scale), at);
      else
        *scale = conversion_.formats[kScaledSide].scale;
    });
  }

  // Calls visit(turn, from, to) with the types as constants, so that all turns share one branch.
  template <class Visit>
  __device__ __forceinline__ void for_each_turn(Visit visit) const {
    with_type<8 * kSrcBytes>(conversion_.formats[kSrc].dtype, [&](auto from) {
      with_type<8 * kDstBytes>(conversion_.formats[kDst].dtype, [&](auto to) {
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn) visit(turn, from.value, to.value);
      });
    });
  }

  __device__ __forceinline__ void dequantise_rows(int part, const Vector<1> (&vectors)[kTurns],
                                                  Vector<2> (&results)[kTurns]) const {
    struct alignas(kChunkBytes) Scales {
      float of_turns[kTurns];
    };
    const Scales scales = *reinterpret_cast<const Scales*>(given_scales(part) + first_row());
    for_each_turn([&](int turn, DType from, DType to) {
      float values[kVectorElements];
      dequantise(vectors[turn], from, scales.of_turns[turn], values);
      results[turn].encode(to, values);
    });
  }

  __device__ __forceinline__ void quantise_rows(int part, const Vector<2> (&vectors)[kTurns],
                                                Vector<1> (&results)[kTurns]) const {
    // Leave each vector's largest magnitude for its row's thread.
    const DType src_type = conversion_.formats[kSrc].dtype, dst_type = conversion_.formats[kDst].dtype;
    const bool computes = conversion_.computes_scales();
    if (computes) {
      if (thread_.is_busy) {
        Largest<2>* at = largest(first_row()) + thread_.place;
#pragma unroll
        for (int turn = 0; turn < kTurns; ++turn, at += shape_.odd_places())
          *at = {vectors[turn], src_type, 1};
      }
      __syncthreads();
    }

    // That thread works out the row's divider for all the others.
    bool has_extreme = false;
    for_each_row(part, [&](uint32_t row, char* at) {
      ShortDivider divider;
      if (!computes)
        divider.set_scale(given_scales(part)[row]);
      else if (at)
        divider = compute_scale(largest(row), shape_.places.value, conversion_, at);
      dividers()[row] = {divider};
      has_extreme |= divider.is_extreme();
    });
    const RowDivider* const own = dividers() + first_row();
    if (__builtin_expect(__syncthreads_or(has_extreme), 0)) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn)
        results[turn] = quantise_by_any_scale(vectors[turn], src_type, own[turn].divider, dst_type);
      return;
    }
    for_each_turn([&](int turn, DType from, DType to) {
      float values[kVectorElements];
      vectors[turn].decode(from, values);
      own[turn].divider.divide_moderate(values);
      results[turn].encode(to, values);
    });
  }

  const Panels& panels_;
  const PanelShape& shape_;
  const Conversion& conversion_;
  const PanelThread thread_;
  bool is_whole_;
};

// The last panels may not be whole. Those are slower, so they come first.
template <int kSrcBytes, int kDstBytes>
__global__ void __launch_bounds__(kMaxTransposingThreads) copy_panels(const __grid_constant__ Panels panels) {
  if (!start_cta(panels.overlap)) return;
  Panel<kSrcBytes, kDstBytes> panel(panels);
  const PanelShape& shape = panels.shape;
  const int first_part = blockIdx.x & shape.parts_apart;
  panel.locate(shape.num_panels - 1 - (blockIdx.x >> shape.parts_apart));
  panel.move(first_part, shape.parts_apart ? first_part + 1 : shape.num_parts);
}

}  // namespace

void launch_panels(const Launch& launch, const Panels& panels) {
  const Conversion& conversion = panels.conversion;
  const bool is_narrow = conversion.formats[kSrc].itemsize == 1;
  auto moving = is_narrow ? kernel<copy_panels<1, 1>>() : kernel<copy_panels<2, 2>>();
  auto converting = is_narrow ? kernel<copy_panels<1, 2>>() : kernel<copy_panels<2, 1>>();
  const PanelShape& shape = panels.shape;
  const Grid grid{shape.num_panels << shape.parts_apart, shape.threads, shape.shared_bytes};
  launch_copy(launch, conversion.work == Work::kBytes ? moving : converting, grid, panels);
}

}  // namespace kv::cuda
