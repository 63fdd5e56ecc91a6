// Picks an engine for each move of a call, and runs it there.
#pragma once

#include "copy/cuda/copy.h"

namespace kv {

enum class Method : int { kAuto, kKernel, kDma };

struct CopyOptions {
  Method method = Method::kAuto;
  int max_sms = 0;  // 0: no bound given
};

class Router {
 public:
  Router(Launch& launch, const CopyOptions& options, cuda::HostIds& ids, cuda::PackBuffer& pack_buffer)
      : launch_(launch), options_(options), ids_(ids), pack_buffer_(pack_buffer) {}

  // Marks pageable operands, and throws for whatever can't be done. Nothing is written. Returns whether the
  // host takes part, and so needs every id.
  bool prepare(Move* moves, size_t count);

  void run(const Move* moves, size_t count);

  // How many layers should travel together, given a prepared move of one layer and the same move of all.
  int64_t layers_per_step(const Move& layer, const Move& whole) const;

 private:
  enum class Way { kCpu, kStaged, kKernel, kDma, kPacked, kRows };

  Way way_of(const Move& move) const;
  const char* dma_obstacle(const Move& move) const;
  int sm_bound(const Move& move) const;
  void check_dma(const Move& move) const;
  void check_peer(const Operand& operand, bool written) const;
  void reach_operands(Move& move) const;
  void reach_caches(Move& move) const;
  const char* buffer_obstacle(const Move& move) const;
  void run_rows(const Move& move);

  Launch& launch_;
  const CopyOptions options_;
  cuda::HostIds& ids_;
  cuda::PackBuffer& pack_buffer_;
};

}  // namespace kv
