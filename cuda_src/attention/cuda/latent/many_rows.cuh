// Attention over latents for tiles of 64 rows, on Hopper, where the products are most of the work.
//
// The sums of 64 rows fill half of an SM's registers, and their queries a quarter. So the first warpgroup
// holds the queries and scores the keys, while the other two hold half of the sums each, add the values, and
// load the tiles (panels.cuh). They move in phases, with one barrier after each: in phase t, tile t is added,
// tile t + 1 scored and tile t + 2 loaded.
#pragma once

#include "attention/cuda/latent/panels.cuh"
#include "attention/cuda/latent/softmax.cuh"

namespace kv::cuda::latent {

constexpr int kScorerRegisters = 184, kAdderRegisters = 160;

template <LatentFormat kFormat>
constexpr DType kProductType = kFormat == kFloat16Latents ? kFloat16 : kBFloat16;

__device__ __forceinline__ int next_stage(int stage) { return stage == kPanelStages - 1 ? 0 : stage + 1; }

// As wgmma lays out a warpgroup's rows.
__device__ __forceinline__ int fragment_row(int half) {
  return threadIdx.x % kGroupThreads / 32 * 16 + half * 8 + threadIdx.x % 32 / 4;
}

template <LatentFormat kFormat>
class Scorer {
 public:
  // Those for the registers come through the stage that is loaded last.
  static __device__ __forceinline__ void load_queries(const AttentionProblem& problem, const RowTile& rows,
                                                      ManyRowsShared& shared) {
    const int lane = threadIdx.x % 8;
#pragma unroll 1
    for (int row = threadIdx.x / 8; row < kManyRows; row += kGroupThreads / 8) {
      const char* from = problem.q.at(problem.index_of(rows, min(row, rows.num_rows - 1))) + lane * 16;
      const int dims = row < rows.num_rows ? problem.head_dim - lane * 8 : 0;
#pragma unroll
      for (int index = 0; index < kValuePanels + kHasTail; ++index) {
        const Panel& panel =
            index < kHeldPanels ? shared.tiles[kPanelStages - 1][index] : shared.queries[index - kHeldPanels];
        cp_async_16(shared_address(&panel) + Panel::offset(row, lane), from + index * kSwizzleBytes,
                    index * 64 < dims);
      }
    }
    cp_async_commit();
  }

  static __device__ __forceinline__ void run(const Params& params, const Piece& piece,
                                             ManyRowsShared& shared) {
    const AttentionProblem& problem = params.problem;
    const int num_tiles = warp_uniform(piece.num_tiles(kPanelKeys));

    cp_async_wait<0>();
    fence_proxy_async();
    end_phase();
    uint4 queries[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      queries[step] = ldmatrix_x4<false>(matrix_address(shared.tiles[kPanelStages - 1][step / 4], step % 4));

    Softmax<kPanelKeys, false> softmax(problem, piece.rows, threadIdx.x / 32 * 16);
    const float head_scale = params.head_scale(piece.rows.kv_head),
                factor = problem.score_factor * head_scale;
#pragma unroll 1
    for (int tile = 0, stage = 0; tile < num_tiles; ++tile, stage = next_stage(stage)) {
      // Score.
      float scores[kPanelKeys / 8][4];
      multiply(queries, shared, stage, scores);
      named_barrier_arrive(kScored, kManyRowsThreads);
#pragma unroll
      for (int i = 0; i < kPanelKeys / 2; ++i) scores[i / 4][i % 4] *= factor;

      // Weigh.
      const uint32_t present[] = {shared.present[unsigned(tile) % kLookups][0],
                                  shared.present[unsigned(tile) % kLookups][1]};
      const int first_key = piece.keys.begin + tile * kPanelKeys;
      float rescale[2] = {1, 1};
      if (rarely(!softmax.is_usual(scores, first_key, present)))
        softmax.prepare(scores, first_key, present, rescale);
      softmax.weigh(scores);
      publish(shared.factors[tile % 2], rescale);

      // Hand over the weights, once the last ones are spent.
      end_phase();
#pragma unroll
      for (int step = 0; step < kPanelKeys / 16; ++step) {
        stmatrix_x4(matrix_address(shared.weights, step),
                    pack_weights<kType>(scores[2 * step], scores[2 * step + 1]));
      }
      fence_proxy_async();
    }
    named_barrier_arrive(kScored, kManyRowsThreads);

    // End the rows, while the last tile is added.
    softmax.finish();
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = fragment_row(half);
      const RowState state = softmax.states[half];
      const bool stores = threadIdx.x % 4 == 0;
      factors[half] = head_scale;
      if (row >= piece.rows.num_rows) continue;
      if (piece.partial == kNoPartial)
        factors[half] *=
            problem.finish_row(problem.index_of(piece.rows, row), {state.row_max, state.row_sum}, stores);
      else if (stores)
        *reinterpret_cast<float2*>(params.workspace.row(piece.partial, row)) = {state.row_max, state.row_sum};
    }
    publish(shared.factors[num_tiles % 2], factors);
  }

 private:
  static constexpr DType kType = kProductType<kFormat>;
  static constexpr int kHeldPanels = kValuePanels - 1,
                       kSteps = 4 * kHeldPanels;           // of the queries, in registers
  static constexpr bool kHasTail = kFormat != kV4Records;  // beyond the values

  // The lane's row for ldmatrix or stmatrix, in 16 columns of the warp's rows.
  static __device__ __forceinline__ uint32_t matrix_address(const Panel& panel, int step) {
    return shared_address(&panel) +
           Panel::offset(threadIdx.x / 32 * 16 + threadIdx.x % 16, 2 * step + threadIdx.x % 32 / 16);
  }

  static __device__ __forceinline__ void publish(float* to, const float (&factors)[2]) {
    if (threadIdx.x % 4 < 2) to[fragment_row(threadIdx.x % 2)] = threadIdx.x % 2 ? factors[1] : factors[0];
  }

  static __device__ __forceinline__ void multiply(const uint4 (&queries)[kSteps],
                                                  const ManyRowsShared& shared, int stage,
                                                  float (&scores)[kPanelKeys / 8][4]) {
    const uint64_t keys = smem_descriptor(shared_address(shared.tiles[stage]));
    auto step_of = [](uint64_t panels, int step) {
      return advance_descriptor(panels, step / 4 * kPanelBytes + step % 4 * 32);
    };
    const uint64_t others = smem_descriptor(shared_address(shared.queries));
    const uint64_t tails = smem_descriptor(shared_address(&shared.key_tails));
    wgmma_fence();
    wgmma_ss<kType, kPanelKeys, false>(scores, others, step_of(keys, kSteps));
#pragma unroll
    for (int step = 1; step < 4 + 4 * kHasTail; ++step) {
      wgmma_ss<kType, kPanelKeys, true>(scores, step_of(others, step),
                                        step < 4 ? step_of(keys, kSteps + step) : step_of(tails, step - 4));
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      wgmma_rs_by_rows<kType, kPanelKeys>(scores, queries[step], step_of(keys, step));
    wgmma_commit();
    wgmma_wait<0>();
    fence_registers(scores);
  }
};

template <LatentFormat kFormat>
class Adder {
 public:
  // Leaves the sums unscaled. `parity` is that of shared.landed.
  __device__ __forceinline__ void run(const ManyRowsParams& params, const Piece& piece,
                                      ManyRowsShared& shared, uint32_t& parity) {
    const PanelLoader<kFormat> loader(params, piece, shared);
    const int num_tiles = warp_uniform(piece.num_tiles(kPanelKeys)),
              own_lookup = warp_uniform(loader.own_lookup());
    const bool prefetches = Column(params.work).tile == 1;  // where CTAs share their keys, one does

    // Look up the first tiles, and load two.
    loader.publish(own_lookup, loader.look_up(own_lookup));
#pragma unroll 1
    for (int tile = 0; tile < 2; ++tile) {
      end_phase();
      const bool in_boxes = loader.comes_in_boxes(tile);
      if (tile < num_tiles) loader.load_bodies(tile, tile, in_boxes);
      if (tile > 0) named_barrier_sync(kScored, kManyRowsThreads);
      if (tile >= num_tiles) continue;
      loader.load_tails(tile, tile, in_boxes);
      loader.finish(tile, in_boxes, parity);
    }

#pragma unroll 1
    for (int tile = 0, stage = 0, spent = kPanelStages - 1; tile < num_tiles;
         ++tile, spent = stage, stage = next_stage(stage)) {
      end_phase();
      const bool looks_up = unsigned(tile) % kLookups == own_lookup, loads = tile + 2 < num_tiles;
      const bool in_boxes = loader.comes_in_boxes(tile + 2);
      FetchedIndex entry;
      if (looks_up) entry = loader.look_up(tile + kLookups);

      if (loads) loader.load_bodies(tile + 2, spent, in_boxes);
      if (prefetches && loader.comes_in_boxes(tile + 3)) loader.prefetch_boxes(tile + 3);
      const float factors[] = {shared.factors[tile % 2][fragment_row(0)],
                               shared.factors[tile % 2][fragment_row(1)]};
      if (__any_sync(kAllLanes, factors[0] != 1 || factors[1] != 1)) rescale(factors);

      // These products run while the scorers weigh.
      named_barrier_sync(kScored, kManyRowsThreads);
      start_products(shared, stage);
      if (loads) loader.load_tails(tile + 2, spent, in_boxes);

      if (looks_up) loader.publish(tile + kLookups, entry);
      if (loads) loader.finish(spent, in_boxes, parity);
      wgmma_wait<0>();
      fence_registers(acc_);
    }
  }

  __device__ __forceinline__ void store(const Params& params, const Piece& piece,
                                        const ManyRowsShared& shared) const {
    const AttentionProblem& problem = params.problem;
    const int first_dim = half_of_dims() * kDims, quad_lane = threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = fragment_row(half),
                dims = row < piece.rows.num_rows ? problem.value_dim - first_dim : 0;
      const float factor = shared.factors[piece.num_tiles(kPanelKeys) % 2][row];
      auto pair = [&](int octet) {
        return float2{acc_[octet][2 * half] * factor, acc_[octet][2 * half + 1] * factor};
      };
      if (warp_uniform(piece.partial) != kNoPartial) {
        float* to = params.workspace.row(piece.partial, row) + kRowHeaderFloats + first_dim + 2 * quad_lane;
#pragma unroll
        for (int octet = 0; octet < kDims / 8; ++octet) {
          if (dims > 0) *reinterpret_cast<float2*>(to + octet * 8) = pair(octet);
        }
        continue;
      }

      // Neighbouring lanes swap pairs, so that a quad stores 32 bytes in one.
      const int own_dim = quad_lane % 2 * 8 + quad_lane / 2 * 4;
      char* to = problem.out.at(problem.index_of(piece.rows, row)) + (first_dim + own_dim) * 2;
#pragma unroll
      for (int run = 0; run < kDims / 16; ++run) {
        const float2 first = pair(2 * run), second = pair(2 * run + 1);
        const uint32_t low = encode_pair<kType>(first.x, first.y),
                       high = encode_pair<kType>(second.x, second.y);
        const uint32_t other = __shfl_xor_sync(kAllLanes, quad_lane % 2 ? low : high, 1);
        if (run * 16 + own_dim < dims)
          *reinterpret_cast<uint2*>(to + run * 32) = quad_lane % 2 ? uint2{other, high} : uint2{low, other};
      }
    }
  }

 private:
  static constexpr DType kType = kProductType<kFormat>;
  static constexpr int kDims = kLatentValueDim / 2;

  static __device__ __forceinline__ int half_of_dims() {
    return warp_uniform(threadIdx.x / kGroupThreads - 1);
  }

  __device__ __forceinline__ void rescale(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kDims / 2; ++i) acc_[i / 4][i % 4] *= factors[i % 4 / 2];
  }

  __device__ __forceinline__ void start_products(const ManyRowsShared& shared, int stage) {
    const uint64_t weights = smem_descriptor(shared_address(&shared.weights));
    const uint64_t values =
        smem_descriptor(shared_address(&shared.tiles[stage][half_of_dims() * kDims / 64]), kPanelBytes);
    fence_registers(acc_);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kPanelKeys / 16; ++step) {
      wgmma_ss_by_columns<kType, kDims>(acc_, advance_descriptor(weights, step * 32),
                                        advance_descriptor(values, step * 16 * kSwizzleBytes));
    }
    wgmma_commit();
  }

  float acc_[kDims / 8][4] = {};
};

template <LatentFormat kFormat>
__global__ void __launch_bounds__(kManyRowsThreads, 1)
    latent_many_rows(const __grid_constant__ ManyRowsParams params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  auto& shared = *dynamic_shared<ManyRowsShared>();
  if (threadIdx.x == 0) {
    shared.landed.init(kLoaderThreads / 32);
    fence_proxy_async();
    if (params.box_keys) prefetch_tensor_map(&params.boxes);
  }
  grid_dependency_wait();
  launch_dependents();
  prefetch_table(params);
  shared.share.find(params, 0);
  report_bad_sequences(params, threadIdx.x, blockDim.x);

  if (warp_uniform(threadIdx.x / kGroupThreads) == 0) {
    setmaxnreg_inc<kScorerRegisters>();
#pragma unroll 1
    for (int turn = -1;; ++turn) {
      // Find the next piece while the first tile of this one is loaded.
      Piece &piece = shared.pieces[turn & 1], &next = shared.pieces[~turn & 1];
      if (turn >= 0) {
        Scorer<kFormat>::load_queries(params.problem, piece.rows, shared);
        end_phase();
      }
      if (threadIdx.x == 0) shared.share.next<false>(params, next);
      __syncwarp();
      if (turn >= 0) Scorer<kFormat>::run(params, piece, shared);
      end_phase();
      if (warp_uniform(next.rows.num_rows) == 0) return;
    }
  } else {
    setmaxnreg_dec<kAdderRegisters>();
    end_phase();
    uint32_t parity = 0;
#pragma unroll 1
    for (int turn = 0; warp_uniform(shared.pieces[turn].rows.num_rows) > 0; turn ^= 1) {
      Adder<kFormat> adder;
      adder.run(params, shared.pieces[turn], shared, parity);
      end_phase();
      adder.store(params, shared.pieces[turn], shared);
    }
  }
#endif
}

template <LatentFormat kFormat>
void launch_many_rows(const Launch& launch, const ManyRowsParams& params) {
  static_assert(sizeof(ManyRowsShared) <= 227 << 10);
  Grid grid{unsigned(params.work.ctas()), kManyRowsThreads, sizeof(ManyRowsShared)};
  grid.overlaps = true;
  launch_kernel(launch, kernel<latent_many_rows<kFormat>>(), grid, params);
}

}  // namespace kv::cuda::latent
