// A team's ring of key tiles in the kernel for few rows, and the warps that fill it.
#pragma once

#include "attention/cuda/latent/keys.cuh"
#include "device/ptx_sm90.cuh"

namespace kv::cuda::latent {

constexpr int kTeamThreads = (kTeamWarps + kLoaderWarps) * 32;

// racecheck loses the order of the ring's loads once a team's warps have waited at different named barriers.
// So until the last merge, what only the multipliers wait for is an mbarrier.
enum FewRowsBarrier : int { kWholeCta, kMerge, kFirstTeam };

template <LatentFormat kFormat>
struct alignas(128) LatentTile {
  static constexpr int kKeys = team_ring(kFormat).tile_keys, kPitch = team_ring(kFormat).pitch;
  static constexpr int kLead = team_ring(kFormat).lead, kStages = team_ring(kFormat).stages;

  char rows[kKeys][kPitch];  // the body, then the tail
  uint4 scales[layout_of(kFormat).scale_bytes ? kKeys : 1];
  int64_t entries[kKeys];  // of the table, for the tile that this stage takes next
  uint32_t present;        // a bit for each key; the higher bits are undefined

  // Chunks are swizzled, not padded: a request that lands in two lines of shared memory becomes two.
  static __device__ __forceinline__ int offset(int row, int chunk) {
    return row * kPitch + (chunk ^ (row & 7)) * 16;
  }

  // The address of a later chunk of the same row. `chunks` has no bit in common with the first's number.
  static __device__ __forceinline__ uint32_t advance(uint32_t address, int chunks) {
    return (address ^ chunks % 8 * 16) + chunks / 8 * 128;
  }
};

// The tiles of a piece that one team takes. All teams take as many turns, and meet their loaders before each.
struct Turns {
  int begin, end, stride, count;

  __device__ __forceinline__ Turns(const Piece& piece, int team, int num_teams, int tile_keys)
      : begin(warp_uniform(piece.keys.begin) + team * tile_keys),
        end(warp_uniform(piece.keys.end)),
        stride(num_teams * tile_keys),
        count(warp_uniform(piece.num_tiles(tile_keys) + num_teams - 1) >> num_teams / 2) {
    static_assert(kMaxTeams == 2);
  }
};

// One of a team's kLoaderWarps. Each lane finds one key, and then eight lanes copy each.
template <LatentFormat kFormat>
class RingLoader {
 public:
  using Tile = LatentTile<kFormat>;

  __device__ __forceinline__ RingLoader(const Params& params, const Piece& piece, Turns turns, int warp,
                                        bool evicts_first)
      : params_(params),
        rows_(piece.rows),
        turns_(turns),
        first_row_(warp * kRows),
        policy_(l2_policy(evicts_first)),
        table_row_(params.problem.table.at(piece.rows.kv_head, piece.rows.sequence, 0)) {}

  __device__ __forceinline__ void run(Tile* tiles, int team) const {
    constexpr int kAhead = Tile::kStages - 1;
#pragma unroll
    for (int stage = 0; stage < Tile::kStages; ++stage) look_up(tiles[stage], stage);
    cp_async_commit();
    KeyRange seen = {0, INT32_MAX};
    if (rarely(params_.problem.has_masks)) seen = seen_by_all(params_.problem, rows_);
    cp_async_wait<0>();

#pragma unroll 1
    for (int turn = -kAhead, stage = 0; turn < turns_.count;
         ++turn, stage = stage == kAhead ? 0 : stage + 1) {
      // Once the team is here, the tile that it scores has arrived, and the one before this turn's is spent.
      cp_async_wait<kTilesInFlight - 1>();
      if (turn >= -Tile::kLead) named_barrier_sync(kFirstTeam + team, kTeamThreads);
      __syncwarp();
      if (turn + kAhead < turns_.count) {
        load(tiles[stage], turns_.begin + (turn + kAhead) * turns_.stride, seen);
        look_up(tiles[stage], turn + kAhead + Tile::kStages);
      }
      cp_async_commit();
    }
    cp_async_wait<0>();
  }

 private:
  using Copy = KeyCopy<kFormat>;
  static constexpr int kRows = Tile::kKeys / kLoaderWarps, kRowsAtOnce = 32 / kKeyLanes;

  __device__ __forceinline__ int own_row() const { return first_row_ + threadIdx.x % kRows; }
  static __device__ __forceinline__ bool owns_row() { return threadIdx.x % 32 < kRows; }

  // Entries come in the same groups of copies as keys. An ordinary load would return only after the copies
  // before it.
  __device__ __forceinline__ void look_up(Tile& tile, int turn) const {
    const int key = turns_.begin + turn * turns_.stride + own_row();
    const uint32_t to = shared_address(&tile.entries[own_row()]);
    const char* from = entry_of(params_, table_row_, key);
    const bool reads = owns_row() && key < turns_.end;
    if (reads && params_.problem.table.wide) cp_async_word<8>(to, from);
    if (reads && !params_.problem.table.wide) cp_async_word<4>(to, from);
  }

  // Out of line, to keep the usual path short.
  static __device__ __noinline__ KeyRange seen_by_all(const AttentionProblem& problem, const RowTile& rows) {
    return surely_seen(problem, rows);
  }

  static __device__ __noinline__ uint32_t seen_by_some(const AttentionProblem& problem, const RowTile& rows,
                                                       int first_key) {
    return seen_by_any(problem, rows, first_key);
  }

  __device__ __forceinline__ void load(Tile& tile, int first_key, KeyRange surely_seen) const {
    // Find the lane's key.
    const int key = first_key + own_row();
    int64_t entry = kAbsent;
    if (owns_row() && key < turns_.end)
      entry = params_.problem.table.wide ? tile.entries[own_row()] : int32_t(tile.entries[own_row()]);
    if (rarely(!surely_seen.covers(first_key, Tile::kKeys)) &&
        !(seen_by_some(params_.problem, rows_, first_key) >> own_row() & 1))
      entry = kAbsent;
    const int id = checked_id(params_, entry);
    const uint32_t present = __ballot_sync(kAllLanes, id != kAbsent);
    if (threadIdx.x % 32 < kRows / 8)
      reinterpret_cast<uint8_t*>(&tile.present)[first_row_ / 8 + threadIdx.x % 32] =
          present >> threadIdx.x % 32 * 8;
    const KeyPlace place(params_.problem, key, id);
    auto address = [&](KeyPart part) {
      return params_.rows[part].at(place.block, place.token, rows_.kv_head);
    };
    const char *body = address(kBody), *tail = address(kTail);
    if (Copy::kIsRecord && owns_row())
      Copy{params_, id != kAbsent}.scales(shared_address(&tile.scales[own_row()]), address(kScales));

    // Copy the warp's keys.
#pragma unroll
    for (int rows = 0; rows < kRows; rows += kRowsAtOnce) {
      const int row = rows + threadIdx.x % 32 / kKeyLanes;
      auto of_row = [&](const char* own) {
        return reinterpret_cast<const char*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own), row));
      };
      const KeyCopy<kFormat, true> copy{params_, bool(present >> row & 1), policy_};
      const uint32_t to = shared_address(tile.rows) + first_row_ * Tile::kPitch;
      copy.body(to + Tile::offset(row, Copy::lane()), 128, of_row(body));
      copy.tail(to + Tile::offset(row, Copy::kBodyBytes / 16 + Copy::lane()), of_row(tail));
    }
  }

  const Params& params_;
  const RowTile& rows_;
  const Turns turns_;
  const int first_row_;
  const uint64_t policy_;
  const char* const table_row_;
};

}  // namespace kv::cuda::latent
