// Attention over latents for tiles of 16 rows, where reading the cache is all the work.
//
// A CTA has up to two teams, which take a piece's key tiles in turn. In a team, two warps keep a ring of
// tiles full (ring.cuh), and four multiply one slice of the dims each (slice.cuh), so that the queries and
// the sums fit in registers. Those add up their terms of the scores through shared memory, at one barrier for
// each tile.
#pragma once

#include "attention/cuda/latent/slice.cuh"
#include "attention/cuda/latent/softmax.cuh"
#include "device/ptx_sm90.cuh"

namespace kv::cuda::latent {

constexpr int kMultiplierRegisters = 208, kLoaderRegisters = 88;  // on Hopper

template <LatentFormat kFormat>
union TeamShared {
  static constexpr int kKeys = LatentTile<kFormat>::kKeys;

  struct {
    LatentTile<kFormat> tiles[kRingStages];
    float4 terms[2][kTeamWarps][kKeys / 8][32];
  } ring;
  PartialRows<kFewRows, kLatentValueDim> acc;
};

// Leaves the team's sums in `shared`.
template <LatentFormat kFormat>
__device__ __forceinline__ void multiply_tiles(const Params& params, const Piece& piece, Turns turns,
                                               TeamShared<kFormat>& shared, int team, int warp) {
  constexpr int kKeys = TeamShared<kFormat>::kKeys;
  const int lane = threadIdx.x % 32;
  Slice<kFormat> slice(params, piece.rows, warp);
  Softmax<kKeys, true> softmax(params.problem, piece.rows, 0);

  // The turn before the first only scores, and what the last one scores is never used.
#pragma unroll 1
  for (int turn = -1, stage = kRingStages - 1; turn < turns.count; ++turn) {
    const LatentTile<kFormat>& tile = shared.ring.tiles[stage];
    stage = stage == kRingStages - 1 ? 0 : stage + 1;
    named_barrier_sync(kFirstTeam + team, kTeamThreads);

    // Add up this tile's scores. All warps add in the same order, and so keep the same state.
    float scores[kKeys / 8][4];
#pragma unroll
    for (int octet = 0; octet < kKeys / 8; ++octet) {
      float4 sum = shared.ring.terms[turn & 1][0][octet][lane];
#pragma unroll
      for (int other = 1; other < kTeamWarps; ++other)
        add_scaled(sum, shared.ring.terms[turn & 1][other][octet][lane], 1);
      memcpy(scores[octet], &sum, sizeof sum);
    }
    const int first_key = turns.begin + turn * turns.stride;
    const uint32_t present[] = {turn < 0 ? 0 : kKeys == 32 ? tile.present : tile.present | ~0u << kKeys % 32};
    const bool is_usual = softmax.is_usual(scores, first_key, present);

    // Meanwhile, work out this warp's terms of the next tile's.
    float terms[kKeys / 8][4];
    slice.score(shared.ring.tiles[stage], terms);
#pragma unroll
    for (int octet = 0; octet < kKeys / 8; ++octet)
      shared.ring.terms[~turn & 1][warp][octet][lane] = {terms[octet][0], terms[octet][1], terms[octet][2],
                                                         terms[octet][3]};

    // Weigh the keys, and add their values.
    if (rarely(!is_usual)) {
      if (turn < 0) continue;
      float rescale[2];
      softmax.prepare(scores, first_key, present, rescale);
      slice.rescale(rescale);
    }
    softmax.weigh(scores);
    slice.add_values(tile, scores);
  }

  // The sums take the ring's place.
  softmax.finish();
  named_barrier_sync(kFirstTeam + team, kTeamThreads);
  slice.stash(shared.acc);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    auto& row = shared.acc.rows[half * 8 + lane / 4];
    if (warp == 0 && lane % 4 == 0) {
      row.row_max = softmax.states[half].row_max;
      row.row_sum = softmax.states[half].row_sum;
    }
  }
}

struct FewRowsWork {
  Share share;
  Piece pieces[2];
};
static_assert(sizeof(FewRowsWork) <= kWorkBytes);

// The loaders are the last four warps. With one team, two of them only keep in step.
template <LatentFormat kFormat>
__global__ void __launch_bounds__((kMaxTeams + 1) * 128, 1)
    latent_few_rows(const __grid_constant__ Params params) {
  using Shared = TeamShared<kFormat>;
  static_assert(sizeof(Shared) == team_ring(kFormat).bytes);
  auto& work = *dynamic_shared<FewRowsWork>();
  auto* teams = reinterpret_cast<Shared*>(dynamic_shared<char>() + kWorkBytes);
  const int warp = warp_uniform(threadIdx.x / 32), num_teams = blockDim.x / 128 - 1,
            multipliers = num_teams * kTeamWarps;
  grid_dependency_wait();
  launch_dependents();
  prefetch_table(params);
  work.share.find(params, multipliers * 32);

  if (warp >= multipliers) {
    if constexpr (kHasWgmma) setmaxnreg_dec<kLoaderRegisters>();
    const int team = (warp - multipliers) / kLoaderWarps;
#pragma unroll 1
    for (int index = 0;; index ^= 1) {
      const Piece& piece = work.pieces[index];
      if (threadIdx.x == multipliers * 32) work.share.next<true>(params, work.pieces[index]);
      __syncwarp();
      named_barrier_sync(kWholeCta, blockDim.x);
      if (warp_uniform(piece.rows.num_rows) == 0) return report_bad_sequences(params, threadIdx.x % 128, 128);
      if (team >= num_teams) continue;
      RingLoader<kFormat>(params, piece, {piece, team, num_teams, Shared::kKeys}, warp % kLoaderWarps)
          .run(teams[team].ring.tiles, team);
      named_barrier_arrive(kFirstTeam + team, kTeamThreads);
    }
  } else {
    if constexpr (kHasWgmma) setmaxnreg_inc<kMultiplierRegisters>();
    const int team = warp / kTeamWarps;
#pragma unroll 1
    for (int index = 0;; index ^= 1) {
      const Piece& piece = work.pieces[index];
      named_barrier_sync(kWholeCta, blockDim.x);
      if (warp_uniform(piece.rows.num_rows) == 0) return;
      multiply_tiles(params, piece, {piece, team, num_teams, Shared::kKeys}, teams[team], team,
                     warp % kTeamWarps);

      // Join the teams, into the result or a partial.
      named_barrier_sync(kMultipliers, multipliers * 32);
      store_rows_by<kLatentValueDim, 16, kMaxTeams>(params, piece.rows,
                                                    Splits::of_warps<Shared>(teams->acc, num_teams),
                                                    {piece.partial}, threadIdx.x, multipliers * 32);
    }
  }
}

template <LatentFormat kFormat>
void launch_few_rows(const Launch& launch, const Params& params, int teams) {
  Grid grid{unsigned(params.work.ctas()), (teams + 1) * 128u,
            size_t(kWorkBytes + teams * team_ring(kFormat).bytes)};
  grid.overlaps = true;
  launch_kernel(launch, kernel<latent_few_rows<kFormat>>(), grid, params);
}

}  // namespace kv::cuda::latent
