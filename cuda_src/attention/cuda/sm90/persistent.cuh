// Attention on Hopper for any mix of sequences, from one row to thousands.
//
// One CTA on each SM takes an equal share of the batch (work.cuh). Its first warpgroup keeps a ring of key
// and value tiles full (producer.cuh), and the other two multiply them with 64 packed rows each
// (consumer.cuh). The ring runs on from one item to the next.
#pragma once

#include "attention/cuda/sm90/consumer.cuh"
#include "attention/cuda/sm90/producer.cuh"
#include "attention/cuda/sm90/work.cuh"

namespace kv::cuda::sm90 {

// The producer has what the consumers can spare of the registers that the CTA starts with.
template <int kShape>
constexpr int kConsumerRegisters = kTileShapes[kShape].value_dim > 128 ? 232 : 224;
template <int kShape>
constexpr int kProducerRegisters =
    65536 / kThreads / 8 * 8 * (1 + kConsumerGroups) - kConsumerGroups * kConsumerRegisters<kShape>;

template <int kShape>
struct alignas(1024) CtaShared : Shared<kShape> {
  ShareScratch share;
};

// Calls visit(items, count) for each list of the CTA's items, after prepare() has made it. Every warp calls
// this.
template <class Shared, class Prepare, class Visit>
__device__ __forceinline__ void for_each_list(Shared& shared, Prepare prepare, Visit visit) {
#pragma unroll 1
  while (true) {
    prepare();
    named_barrier_sync(kWholeCta, kThreads);
    visit(shared.items, warp_uniform(shared.num_listed));
    if (shared.is_last_list) return;
    named_barrier_sync(kWholeCta, kThreads);
  }
}

// kCache is float16, bfloat16, or int8 for all the 8-bit types.
template <DType kCache, int kShape>
__global__ void __launch_bounds__(kThreads, 1) attention_persistent(const __grid_constant__ Params params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Tiles = Shared<kShape>;
  auto& shared = *dynamic_shared<CtaShared<kShape>>();
  const int warp = warp_uniform(threadIdx.x / 32);
  constexpr bool kBytes = is_8bit(kCache);

  // Set up the ring, while the kernel before this one drains.
  if (threadIdx.x < 2 * Tiles::kStages) {
    StageBarriers& barriers = shared.barriers[threadIdx.x % 2][threadIdx.x / 2];
    barriers.landed.init(1);
    barriers.full.init(kBytes ? kWideningWarps : 1);
    barriers.empty.init(kConsumerWarps);
    fence_proxy_async();
  }
  if (threadIdx.x == 32) {
    for (const TensorMap* map : {&params.boxes[0], &params.boxes[1], &params.value_rows})
      prefetch_tensor_map(map);
  }
  grid_dependency_wait();
  launch_dependents();

  // Find this CTA's share.
  const uint64_t ticket = threadIdx.x == 0 ? take_ticket(params.workspace) : 0;
  report_bad_offsets(params, threadIdx.x, kThreads);  // which also brings all offsets and lengths into L1
  const WorkLine<Tiles::kKeys> line(params);
  static_assert(sizeof shared.keys + sizeof shared.values >= kMaxDistinctItems * sizeof(int));
  line.find_share(reinterpret_cast<int*>(shared.keys), shared.share);
  if (threadIdx.x == 0) shared.arrival_tag = launch_tag(params.workspace, ticket);

  if (warp < 4) {
    setmaxnreg_dec<kProducerRegisters<kShape>>();
    auto produce = [&](auto role, bool has_work) {
      for_each_list(
          shared, [] {},
          [&](const Item* items, int count) {
#pragma unroll 1
            for (int index = 0; has_work && index < count; ++index) role.run(items[index]);
          });
    };
    if (kBytes && warp > 0)
      produce(Widener<Tiles>(params, shared, warp - 1), true);
    else
      produce(Loader<Tiles, kBytes>(params, shared, warp == 0, kBytes || warp == 1), warp < 2);
  } else {
    setmaxnreg_inc<kConsumerRegisters<kShape>>();
    Consumer<kCache, Tiles> consumer(params, shared, warp / 4 - 1);
    int next_item = 0;
    auto list = [&] {
      if (warp == 4) line.list_items(shared.share.cuts[0], shared.share.cuts[1], next_item, shared);
    };
    for_each_list(shared, list, [&](const Item* items, int count) {
      if (count > 0) consumer.load_queries(items[0]);
#pragma unroll 1
      for (int index = 0; index < count; ++index)
        consumer.run(items[index], index + 1 < count ? &items[index + 1] : nullptr);
    });
  }
#endif
}

template <DType kCache, int kShape>
void launch_persistent(const Launch& launch, const Params& params) {
  constexpr size_t kSharedBytes = sizeof(CtaShared<kShape>);
  static_assert(kSharedBytes <= 227 << 10);
  Grid grid{unsigned(params.plan.ctas), kThreads, kSharedBytes};
  grid.overlaps = true;
  launch_kernel(launch, kernel<attention_persistent<kCache, kShape>>(), grid, params);
}

}  // namespace kv::cuda::sm90
