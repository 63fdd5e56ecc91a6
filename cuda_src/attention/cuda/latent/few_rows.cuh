// Attention over latents for tiles of 16 rows, where reading the cache is all the work.
//
// A team of four warps streams its turn of a piece's key tiles through a ring of its own. Each warp multiplies
// one slice of the dims (slice.cuh), so that the queries and the sums fit in registers. The warps add up their
// terms of the scores through shared memory, at one barrier for each tile.
#pragma once

#include "attention/cuda/latent/slice.cuh"
#include "device/ptx_sm90.cuh"

namespace kv::cuda::latent {

template <LatentFormat kFormat, int kVariant>
class Team {
 public:
  using Tile = KeyTile<kFormat, kVariant>;
  static constexpr int kThreads = kTeamWarps * 32, kKeys = Tile::kKeys, kStages = team_ring(kFormat, kVariant).stages;

  union Shared {
    struct {
      Tile tiles[kStages];
      float4 terms[2][kTeamWarps][kKeys / 8][32];
    } ring;
    PartialRows<kFewRows, kLatentValueDim> acc;
  };
  static_assert(sizeof(Shared) == team_ring(kFormat, kVariant).bytes);

  __device__ __forceinline__ Team(const Params& params, const Piece& piece, Shared& shared, int team, Mbarrier* landed)
      : landed_(landed), params_(params),
        piece_(piece),
        shared_(shared),
        team_(team),
        end_(warp_uniform(piece.keys.end)),
        table_row_(params.problem.table.at(piece.rows.kv_head, piece.rows.sequence, 0)),
        policy_(l2_policy(params.evicts_first)),
        own_rows_(params.rows[min(threadIdx.x % 4, kScales)]) {
    own_rows_.data = settled(own_rows_.at(0, 0, piece.rows.kv_head));
  }

  // Leaves the sums in `shared`.
  __device__ __forceinline__ void run(int warp, int num_teams, uint32_t& parities) {
    constexpr int kAhead = kStages - 1;
    const AttentionProblem& problem = params_.problem;
    const int lane = threadIdx.x % 32, stride = num_teams * kKeys, lead = kAhead * stride;
    const int begin = warp_uniform(piece_.keys.begin) + team_ * kKeys;
    Tile* tiles = shared_.ring.tiles;
#pragma unroll
    for (int stage = 0; stage < kAhead; ++stage) look_up(tiles[stage], begin + stage * stride);
    cp_async_commit();
    Slice<kFormat, kVariant> slice(params_, piece_.rows, warp);
    Softmax<kKeys, true> softmax(problem, piece_.rows, 0);
    params_.mark(3);
    cp_async_wait<0>();
    params_.mark(4);

    // The first turns only fill the ring. One loop for both keeps the code, and so a cold start, short.
    int spent = 0, buffer = 0;
#pragma unroll 1
    for (int key = begin - lead; key - team_ * kKeys < end_; key += stride, buffer ^= 1) {
      // Once all warps are here, the next tile has arrived, and the one before this is spent.
      auto after = [](int stage) { return stage == kStages - 1 ? 0 : stage + 1; };
      const int stage = after(spent);
      cp_async_wait<kAhead - 2>();
      sync();
      if (key + lead < end_) {
        const bool may_be_hidden = rarely(problem.has_masks) && !softmax.some_row_sees(key + lead);
        load(tiles[spent], landed_[spent], key + lead, may_be_hidden ? seen_by_any(key + lead) : ~0u);
        look_up(tiles[spent ? spent - 1 : kStages - 1], key + 2 * lead);
      }
      cp_async_commit();
      spent = stage;

      // Add up this tile's scores, and add its values.
      float scores[kKeys / 8][4];
      if (key >= begin && key < end_ && !(params_.skip & 2)) {
        add_terms(buffer, scores);
        const uint32_t present[] = {__ballot_sync(kAllLanes, tiles[stage].present[lane % kKeys])};
        float rescale[2];
        if (softmax.weigh(scores, key, present, rescale)) slice.rescale(rescale);
        slice.add_values(tiles[stage], scores);
      }

      if (params_.mode && key + stride >= begin && key + stride < end_) {
        landed_[after(stage)].wait(parities >> after(stage) & 1);
        parities ^= 1 << after(stage);
      }
      // Hand the other warps this one's terms of the next tile's scores.
      if (key + stride >= begin && key + stride < end_ && !(params_.skip & 2)) {
        if (key < begin) params_.mark(5), slice.prepare_queries(problem);
        slice.score(tiles[after(stage)], scores);
#pragma unroll
        for (int octet = 0; octet < kKeys / 8; ++octet) {
          const float* own = scores[octet];
          shared_.ring.terms[buffer ^ 1][warp][octet][lane] = {own[0], own[1], own[2], own[3]};
        }
      }
    }

    params_.mark(6);
    // The sums take the ring's place.
    cp_async_wait<0>();
    sync();
    slice.stash(shared_.acc);
    softmax.finish();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto& row = shared_.acc.rows[half * 8 + lane / 4];
      if (warp == 0 && lane % 4 == 0) {
        row.row_max = softmax.states[half].row_max;
        row.row_sum = softmax.states[half].row_sum;
      }
    }
  }

 private:
  __device__ __forceinline__ void sync() const { named_barrier_sync(1 + team_, kThreads); }

  // Entries come in the same groups of copies as keys. An ordinary load would return only after the copies
  // before it.
  __device__ __forceinline__ void look_up(Tile& tile, int first_key) const {
    const unsigned row = threadIdx.x % kThreads - 32 * (team_ + 1);
    const int key = first_key + row;
    if (row >= kKeys || key >= end_) return;
    const uint32_t to = shared_address(&tile.entries[row]);
    const char* from = entry_of(params_, table_row_, key);
    params_.problem.table.wide ? cp_async_word<8>(to, from) : cp_async_word<4>(to, from);
  }

  __device__ __forceinline__ uint32_t seen_by_any(int first_key) const {
    uint32_t seen = 0;
    share_queries(params_.problem, piece_.rows, [&](int query) { seen |= find_seen(params_.problem, piece_.rows, query, first_key); });
    return __reduce_or_sync(kAllLanes, seen);
  }

  // Eight lanes copy a key, and in a second pass another. First each works out the address of one part of one.
  __device__ __forceinline__ void load(Tile& tile, Mbarrier& landed, int first_key, uint32_t seen) const {
    using Copy = KeyCopy<kFormat>;
    constexpr int kPassKeys = kThreads / kKeyLanes, kPasses = kKeys / kPassKeys;
    const int first_row = threadIdx.x % kThreads / kKeyLanes, own_pass = Copy::lane() / 4;
    const int own_row = first_row + own_pass % kPasses * kPassKeys, key = first_key + own_row;
    const int64_t entry = params_.problem.table.wide ? tile.entries[own_row] : int32_t(tile.entries[own_row]);
    const int id = checked_id(params_, key < end_ && seen >> own_row & 1 ? entry : kAbsent);
    const KeyPlace place(params_.problem, key, id);
    const char* own = own_rows_.at(place.block, place.token, 0);
    if (own_pass < kPasses && Copy::lane() % 4 == kScales) {
      tile.present[own_row] = id != kAbsent;
      Copy{params_, id != kAbsent, policy_, 1}.scales(shared_address(&tile.scales[own_row]), own);
    }
    bool is_bulk = false;
    if (params_.mode) {
      constexpr int kBytes = Copy::kBodyBytes + (Copy::kIsRecord ? 0 : Copy::kTailBytes);
      is_bulk = __all_sync(kAllLanes, id != kAbsent);
      const char* froms[4 * kPasses];
#pragma unroll
      for (int i = 0; i < 4 * kPasses; ++i) froms[i] = (const char*)__shfl_sync(kAllLanes, (uint64_t)own, i % 4 * 8 + i / 4 * 4);
      const uint32_t to = warp_uniform(shared_address(tile.rows[first_row]));
      if (elect_one()) {
        landed.arrive_expect_tx(is_bulk ? 4 * kPasses * kBytes : 0);
        if (is_bulk) {
#pragma unroll
          for (int i = 0; i < 4 * kPasses; ++i)
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to + (i % 4 + i / 4 * 16) * Tile::kPitch), "l"(froms[i]), "r"(kBytes), "r"(shared_address(&landed)), "l"(policy_) : "memory");
        }
      }
      __syncwarp();
      if (is_bulk && !Copy::kIsRecord) return;
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      auto of_lane = [&](auto value, int part) { return __shfl_sync(kAllLanes, value, 4 * pass + part, kKeyLanes); };
      auto address = [&](KeyPart part) { return reinterpret_cast<const char*>(of_lane(reinterpret_cast<uint64_t>(own), part)); };
      const bool is_present = (kPasses > 1 ? of_lane(id, 0) : id) != kAbsent;
      const uint32_t to = (shared_address(tile.rows[first_row + pass * kPassKeys]) & (params_.skip & 4 ? ~127 : ~0)) + Copy::lane() * 16;
      const char *body = address(kBody), *tail = address(kTail);
      auto go = [&](int mode) {
        const Copy copy{params_, is_present, policy_, mode};
        if (!is_bulk) copy.body(to, kKeyLanes * 16, body);
        copy.tail(to + Copy::kBodyBytes, tail);
      };
      if (!(params_.skip & 1)) go(0);
    }
  }

  // All warps add in the same order, and so keep the same state.
  __device__ __forceinline__ void add_terms(int buffer, float (&scores)[kKeys / 8][4]) const {
#pragma unroll
    for (int octet = 0; octet < kKeys / 8; ++octet) {
      float4 sum = shared_.ring.terms[buffer][0][octet][threadIdx.x % 32];
#pragma unroll
      for (int warp = 1; warp < kTeamWarps; ++warp)
        add_scaled(sum, shared_.ring.terms[buffer][warp][octet][threadIdx.x % 32], 1);
      memcpy(scores[octet], &sum, sizeof sum);
    }
  }

  Mbarrier* landed_;
  const Params& params_;
  const Piece& piece_;
  Shared& shared_;
  const int team_, end_;
  const char* const table_row_;
  const uint64_t policy_;
  KeyRows own_rows_;  // of the part whose addresses this lane works out
};

struct FewRowsWork {
  Share share;
  Piece pieces[2];
  Mbarrier landed[3][6];
};
static_assert(sizeof(FewRowsWork) <= kWorkBytes);

template <LatentFormat kFormat, int kVariant>
__global__ void __launch_bounds__((2 + kVariant) * kTeamWarps * 32, 1)
    latent_few_rows(const __grid_constant__ Params params) {
  using Shared = typename Team<kFormat, kVariant>::Shared;
  auto& work = *dynamic_shared<FewRowsWork>();
  auto* teams = reinterpret_cast<Shared*>(dynamic_shared<char>() + kWorkBytes);
  const int warp = warp_uniform(threadIdx.x / 32), team = warp / kTeamWarps, num_teams = blockDim.x / (kTeamWarps * 32);
  params.mark(0);
  uint32_t parities = 0;
  if (threadIdx.x < 18) work.landed[threadIdx.x / 6][threadIdx.x % 6].init(kTeamWarps);
  grid_dependency_wait();
  launch_dependents();
  prefetch_table(params);
  work.share.find(params);
  params.mark(1);
#pragma unroll 1
  for (int turn = 0;; turn ^= 1) {
    // Attend to the next piece.
    const Piece& piece = work.pieces[turn];
    fence_proxy_async();
    if (threadIdx.x == 0) work.share.next<true>(params, work.pieces[turn]);
    __syncthreads();
    if (warp_uniform(piece.rows.num_rows) == 0) return report_bad_sequences(params);
    params.mark(2);
    Team<kFormat, kVariant>(params, piece, teams[team], team, work.landed[team]).run(warp % kTeamWarps, num_teams, parities);

    // Join the teams, into the result or a partial.
    __syncthreads();
    params.mark(7);
    store_rows_by<kLatentValueDim, 16, 2>(params, piece.rows, Splits::of_warps<Shared>(teams->acc, num_teams),
                                          {piece.partial}, threadIdx.x, blockDim.x);
    params.mark(8);
  }
}

template <LatentFormat kFormat>
void launch_few_rows(const Launch& launch, const Params& params, int teams) {
  Grid grid{unsigned(params.work.ctas()), teams * kTeamWarps * 32u, size_t(kWorkBytes + teams * team_ring(kFormat, params.variant).bytes)};
  grid.overlaps = true;
  if constexpr (kFormat == kBFloat16Latents || kFormat == kE4M3Latents || kFormat == kV32Records) {
    if (params.variant) return launch_kernel(launch, kernel<latent_few_rows<kFormat, 1>>(), grid, params);
  }
  launch_kernel(launch, kernel<latent_few_rows<kFormat, 0>>(), grid, params);
}

}  // namespace kv::cuda::latent
