// Attention over latents for tiles of 16 rows, where reading the cache is all the work.
//
// A CTA has up to two teams, which take a piece's key tiles in turn. In a team, two warps keep a ring of
// tiles full (ring.cuh), and four multiply one slice of the dims each (slice.cuh), so that the queries and
// the sums fit in registers. Those add up their terms of the scores through shared memory.
//
// On Hopper a launch fetches a kernel's first 64 KiB of code ahead. The rest waits behind the keys, which
// costs a small call a quarter of its time. So the usual path must end there, and the rest is out of line.
#pragma once

#include "attention/cuda/latent/first_keys.cuh"
#include "attention/cuda/latent/shared_entries.cuh"
#include "attention/cuda/latent/slice.cuh"
#include "attention/cuda/latent/softmax.cuh"
#include "device/ptx_sm90.cuh"

namespace kv::cuda::latent {

constexpr int kMultiplierRegisters = 208, kLoaderRegisters = 88;  // on Hopper

template <LatentFormat kFormat>
union TeamShared {
  using Tile = LatentTile<kFormat>;

  struct {
    Tile tiles[Tile::kStages];
    float4 terms[1 + Tile::kLead][kTeamWarps][Tile::kKeys / 8][32];
  } ring;
  PartialRows<kFewRows, kLatentValueDim> acc;
};

// An mbarrier, for a thread that arrives and waits in each of its phases.
struct PhasedBarrier {
  Mbarrier& barrier;
  uint32_t parity = 1;

  __device__ __forceinline__ void arrive() { barrier.arrive(), parity ^= 1; }
  __device__ __forceinline__ void wait() const { barrier.wait(parity); }
  __device__ __forceinline__ void meet() { arrive(), wait(); }
};

// Leaves the team's sums in `shared`.
template <LatentFormat kFormat>
__device__ __forceinline__ void multiply_tiles(const Params& params, const Piece& piece, Turns turns,
                                               TeamShared<kFormat>& shared, PhasedBarrier& posted,
                                               PhasedBarrier spent, int team, int warp) {
  using Tile = LatentTile<kFormat>;
  constexpr int kKeys = Tile::kKeys, kLead = Tile::kLead;
  const int lane = threadIdx.x % 32;
  Slice<kFormat> slice(params, piece.rows, warp);
  Softmax<kKeys, true> softmax(params.problem, piece.rows, 0);

  // With a lead, the turn before the first only scores, and what the last one scores is never used.
  float terms[kKeys / 8][4] = {};
#pragma unroll 1
  for (int turn = -kLead, stage = kLead * (Tile::kStages - 1); turn < turns.count; ++turn) {
    const Tile& tile = shared.ring.tiles[stage];
    stage = stage == Tile::kStages - 1 ? 0 : stage + 1;
    named_barrier_sync(kFirstTeam + team, kTeamThreads);

    // Work out this warp's terms of a tile's scores: here, or with a lead below.
    auto post_terms = [&] {
      slice.score(kLead ? shared.ring.tiles[stage] : tile, terms);
#pragma unroll
      for (int octet = 0; octet < kKeys / 8; ++octet) {
        shared.ring.terms[~turn & kLead][warp][octet][lane] = {terms[octet][0], terms[octet][1],
                                                               terms[octet][2], terms[octet][3]};
      }
    };
    if constexpr (!kLead) post_terms(), posted.arrive();
    const uint32_t present[] = {turn < 0 ? 0 : kKeys == 32 ? tile.present : tile.present | ~0u << kKeys % 32};
    if constexpr (!kLead) posted.wait();

    // Add up the terms in pairs. All warps get the same bits, and so keep the same state.
    float scores[kKeys / 8][4];
#pragma unroll
    for (int octet = 0; octet < kKeys / 8; ++octet) {
      auto of_other = [&](int bits) { return shared.ring.terms[turn & kLead][warp ^ bits][octet][lane]; };
      float4 sum, other_pair = of_other(2);
      memcpy(&sum, terms[octet], sizeof sum);
      add_scaled(sum, of_other(1), 1);
      add_scaled(other_pair, of_other(3), 1);
      add_scaled(sum, other_pair, 1);
      memcpy(scores[octet], &sum, sizeof sum);
    }
    const int first_key = turns.begin + turn * turns.stride;
    const bool is_usual = softmax.is_usual(scores, first_key, present, slice.fits());
    if constexpr (kLead) post_terms();

    // Weigh the keys, and add their values.
    if (rarely(!is_usual)) {
      if (turn < 0) continue;
      float rescale[2];
      softmax.prepare(scores, first_key, present, rescale);
      slice.rescale(scores, softmax.states, rescale);
    }
    softmax.weigh(scores);
    slice.add_values(tile, scores);
  }

  // The sums take the ring's place.
  softmax.finish();
  spent.meet();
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
  SharedEntries shared_entries;
  Mbarrier terms_posted[kMaxTeams];  // by a team's multipliers, in each turn
  Mbarrier ring_spent[kMaxTeams];    // by a whole team, in each piece
  Mbarrier sums_stashed;             // by all multipliers, in each piece
};
static_assert(sizeof(FewRowsWork) <= kWorkBytes);

static __device__ __noinline__ void report_faults(const Params& params) {
  report_bad_sequences(params, threadIdx.x % 128, 128);
}

// `warp` counts the four loaders. The first also finds the pieces. With one team, two only keep in step.
template <LatentFormat kFormat>
__device__ __forceinline__ void run_loader(const Params& params, FewRowsWork& work,
                                           TeamShared<kFormat>* teams, int num_teams, int warp) {
  const int team = warp / kLoaderWarps;
  SplitCounter counter(params, work.shared_entries);
#pragma unroll 1
  for (int index = 0;; index ^= 1) {
    // Find the next piece, while the multipliers end the last.
    const Piece& piece = work.pieces[index];
    if (warp == 0) {
      if (threadIdx.x % 32 == 0) work.share.next<true>(params, work.pieces[index]);
      __syncwarp();
      if (warp_uniform(piece.rows.num_rows) == 0) counter.prepare();
      __syncwarp();
    }
    named_barrier_sync(kWholeCta, blockDim.x);
    if (warp_uniform(piece.rows.num_rows) == 0) break;
    if (team >= num_teams) continue;

    // Load its keys.
    const Turns turns(piece, team, num_teams, LatentTile<kFormat>::kKeys);
    const bool evicts_first = warp_uniform(work.share.granules() <= params.most_granules_evicted_first);
    RingLoader<kFormat>(params, piece, turns, warp % kLoaderWarps, evicts_first)
        .run(teams[team].ring.tiles, team);
    work.ring_spent[team].arrive();
    if (warp == 0) counter.note(piece);
    __syncwarp();
  }
  counter.await_others(num_teams * kTeamWarps * 32);
  if (!params.problem.has_slots && blockIdx.x + params.work.columns.value >= gridDim.x) report_faults(params);
}

// Each round ends in a join: of the teams after a piece, or after the last piece of a shared entry's splits.
template <LatentFormat kFormat>
__device__ __forceinline__ void run_multiplier(const Params& params, FewRowsWork& work,
                                               TeamShared<kFormat>* teams, int num_teams, int warp) {
  constexpr int kNotYet = -1;
  const int team = warp / kTeamWarps, num_warps = num_teams * kTeamWarps;
  PhasedBarrier posted{work.terms_posted[team]};
  uint32_t index = 0;
#pragma unroll 1
  for (int merged = kNotYet; merged < 0 || merged < warp_uniform(work.shared_entries.count);) {
    Join join;
    if (merged < 0) {
      const Piece& piece = work.pieces[index];
      index ^= 1;
      named_barrier_sync(kWholeCta, blockDim.x);
      if (warp_uniform(piece.rows.num_rows) == 0) {
        merged = 0;
        continue;
      }
      const Turns turns(piece, team, num_teams, LatentTile<kFormat>::kKeys);
      multiply_tiles(params, piece, turns, teams[team], posted, {work.ring_spent[team], index}, team,
                     warp % kTeamWarps);
      const Splits of_teams = Splits::of_warps<TeamShared<kFormat>>(teams->acc, num_teams);
      join = {&piece.rows, of_teams, 0, 0, piece.rows.num_rows * Join::kRowColumns, piece.partial};
      PhasedBarrier{work.sums_stashed, index}.meet();
    } else {
      if (merged == 0) named_barrier_sync(kMerge, (num_warps + 1) * 32);
      join = work.shared_entries.joins[merged++];
    }
    run_join(params, join, warp, num_warps);
  }
}

// The loaders are the last four warps.
template <LatentFormat kFormat>
__global__ void __launch_bounds__((kMaxTeams + 1) * 128, 1)
    latent_few_rows(const __grid_constant__ Params params) {
  static_assert(sizeof(TeamShared<kFormat>) == team_ring(kFormat).bytes);
  auto& work = *dynamic_shared<FewRowsWork>();
  auto* teams = reinterpret_cast<TeamShared<kFormat>*>(dynamic_shared<char>() + kWorkBytes);
  const int warp = warp_uniform(threadIdx.x / 32), num_teams = blockDim.x / 128 - 1,
            multipliers = num_teams * kTeamWarps;
  if (threadIdx.x == 0) {
    for (Mbarrier& posted : work.terms_posted) posted.init(kTeamWarps * 32);
    for (Mbarrier& spent : work.ring_spent) spent.init(kTeamThreads);
    work.sums_stashed.init(multipliers * 32);
  }
  grid_dependency_wait();
  launch_dependents();
  if (warp < multipliers) prefetch_first_keys<kFormat>(params);
  __syncwarp();
  work.share.find(params, multipliers * 32);

  if (warp >= multipliers) {
    if constexpr (kHasWgmma) setmaxnreg_dec<kLoaderRegisters>();
    run_loader(params, work, teams, num_teams, warp - multipliers);
  } else {
    if constexpr (kHasWgmma) setmaxnreg_inc<kMultiplierRegisters>();
    run_multiplier(params, work, teams, num_teams, warp);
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
