// The copy family's entry points. Each checks everything before it writes anything.
#pragma once

#include "copy/plan/cache_copy.h"
#include "copy/plan/pairs.h"
#include "copy/plan/regions.h"
#include "copy/router.h"
#include "runtime/steps.h"

namespace kv {

// Copies between caches: built and checked first, then run whole or a few layers at a time.
class CopyJob {
 public:
  void begin(const char* op, bool by_token, const CopyOptions& options);

  // The ids of one cache. Lists that are the same array, for caches of one size, are taken in once.
  int add_ids(const View& ids, const Cache& cache, const char* name);

  // The tokens to copy of each block: one count for all, or a list.
  void limit_tokens(int64_t count) { num_tokens_ = count; }
  void limit_tokens(const View& counts, const Cache& cache);

  // Copies `num_heads` heads from those that start at `src_head` to those that start at `dst_head`.
  void add_caches(const Cache& src, const Cache& dst, int src_ids, int dst_ids, int64_t src_head,
                  int64_t dst_head, int64_t num_heads);

  // The bytes that the destinations take, scales included. A pair counts in full unless a list on the host
  // says otherwise.
  int64_t written_bytes() const;

  bool has_gpu_lists() const { return !gpu_lists_.empty(); }

  // Copies the GPU lists on the launch's stream, and from then on reads those copies, which `runner` holds.
  void snapshot_gpu_lists(Launch& launch, Launch& runner);

  // A second stream on the same GPU, with which a restore in steps or slices keeps the link busy.
  void set_link_stream(void* stream) { pack_buffer_.link_stream = stream; }

  // Throws if run() would. Returns whether run() has work for the host, which it waits for.
  bool check(Launch& launch);

  // Every run of a job must use the same launch, before it is finished: the ids go up once.
  void run(Launch& launch, int64_t first_layer, int64_t num_layers);

  // A function that runs the job a step at a time. A step has `least_layers`, or with `fits_route` as many
  // more as its route is worth. That is only for a job that keeps the host idle.
  cuda::StepFunction in_steps(Launch& launch, int64_t least_layers, bool fits_route);

 private:
  struct IdList {
    const char* data;
    int64_t stride, count;
    DType dtype;
    Ids ids;
    const char* name;
  };

  Ids add_list(const View& list, IndexRule rule, const char* name);
  std::vector<Move> describe(int64_t first_layer, int64_t num_layers) const;
  int64_t layers_per_step(Launch& launch);

  const char* op_ = "";
  bool by_token_ = false;
  CopyOptions options_;
  PairLists lists_;
  std::vector<IdList> id_lists_;
  std::vector<View> gpu_lists_;
  int64_t num_tokens_ = -1, num_counts_ = 0;
  Ids counts_;
  std::vector<CacheCopy> copies_;
  cuda::HostIds host_ids_;
  cuda::PackBuffer pack_buffer_;
};

// Between a cache and arrays [n, head, dim] of one layer, or with layer == -1 [layer, n, head, dim]. `value`
// is not read for a cache without values.
void write_tokens(Launch& launch, const Cache& cache, int64_t layer, const View& key, const View& value,
                  const View& slots);
void read_tokens(Launch& launch, const Cache& cache, int64_t layer, const View& key, const View& value,
                 const View& slots);

// write_tokens() for up to kMaxMembers arrays that are joined along dim to make the keys.
void write_joined_tokens(Launch& launch, const Cache& cache, int64_t layer, const View* keys, int num_keys,
                         const View& value, const View& slots);

// Arrays of one shape and dtype.
void copy_array(Launch& launch, const View& src, const View& dst);

// out[i] = x[row_map[i]], and zeros for -1. `x` and `out` have one dtype and agree in all but the first axis,
// and `out` has a row for each entry of the map.
void gather_rows(Launch& launch, const View& x, const View& row_map, const View& out,
                 const char* map_name = "row_map");

}  // namespace kv
