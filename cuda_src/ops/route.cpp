#include "ops/route.h"

#include "core/error.h"
#include "core/knob.h"
#include "cpu/copy.h"
#include "cuda/residence.h"
#include "cuda/runtime.h"
#include "plan/plan.h"

namespace kv {
namespace {

// The SMs that fill the link when the caller gives no bound. Reads cross it twice, and so need more.
constexpr int kOffloadSms = 4, kOnloadSms = 8;
// From this run length on the copy engines fill the link too, and take no SM.
constexpr int64_t kDmaRunBytes = 1 << 20;

int host_sides(const Move& move) {
  // A move that only computes scales has no destination but them.
  int dst = move.operands[kDst].present ? kDst : kDstScale;
  return (move.operands[kSrc].device == kHost) + (move.operands[dst].device == kHost);
}

bool is_staged(const Move& move) {
  return std::any_of(move.operands, move.operands + kNumRoles,
                     [](const Operand& operand) { return operand.pageable; });
}

bool has_ids_at(const Move& move, Ids::Place place) {
  return std::any_of(move.lists, move.lists + kNumLists, [&](const Ids& ids) { return ids.place == place; });
}

}  // namespace

void Router::check_dma(const Move& move) const {
  const char* op = launch_.op;
  if (move.work != Work::kBytes)
    fail(ErrorKind::kValue, op,
         "method=\"dma\" needs one dtype and equal scales; got caches that need a conversion");
  if (has_ids_at(move, Ids::kOnGpu))
    fail(ErrorKind::kValue, op, "method=\"dma\" needs indices on the host; got some on the GPU");
  if (!has_one_order(move)) {
    fail(ErrorKind::kValue, op,
         "method=\"dma\" needs one memory order within a block's runs; got layouts that order them "
         "differently");
  }
  cuda::refuse_capture(launch_, "method=\"dma\"");
}

bool Router::prepare(Move* moves, size_t count) {
  bool involves_host = false;
  for (Move* move = moves; move != moves + count; ++move) {
    if (host_sides(*move) == 2) {
      if (launch_.device != kHost) cuda::refuse_capture(launch_, "a copy between two host caches");
      involves_host = true;
      continue;
    }
    for (int role = 0; role < move->num_roles(); ++role) {
      Operand& operand = move->operands[role];
      if (!operand.present || operand.is_constant() || operand.device == launch_.device) continue;
      if (operand.device == kHost)
        operand.pageable = !cuda::is_pinned(*move, role);
      else
        cuda::enable_peer_access(launch_.device, operand.device, launch_.op);
    }
    if (options_.method == Method::kDma) check_dma(*move);
    if (has_ids_at(*move, Ids::kOnHost)) cuda::refuse_capture(launch_, "indices on the host");
    if (is_staged(*move)) cuda::refuse_capture(launch_, "pageable host memory"), involves_host = true;
  }
  return involves_host;
}

bool Router::prefers_dma(const Move& move) const {
  if (options_.method != Method::kAuto) return options_.method == Method::kDma;
  return host_sides(move) == 1 && move.work == Work::kBytes && !move.zero_missing &&
         !has_ids_at(move, Ids::kOnGpu) && cuda::dma_run_bytes(move) >= kDmaRunBytes &&
         !cuda::is_capturing(launch_);
}

int Router::sm_bound(const Move& move) const {
  if (options_.max_sms || host_sides(move) == 0) return options_.max_sms;
  // Converting costs instructions, and halves the bytes that one of them sends.
  return (move.operands[kSrc].device == kHost ? kOnloadSms : kOffloadSms) *
         (move.work == Work::kBytes ? 1 : 4);
}

void Router::run(const Move* moves, size_t count) {
  auto by_kernel = [&](const Move& move) {
    return host_sides(move) < 2 && !is_staged(move) && !prefers_dma(move);
  };
  for (size_t index = 0, end; index < count; index = end) {
    const Move& move = moves[index];
    end = index + 1;
    if (KV_KNOB("KV_PACK", 0) && options_.method == Method::kAuto && by_kernel(move) &&
        host_sides(move) == 1 && move.work == Work::kBytes && !has_ids_at(move, Ids::kOnGpu) &&
        has_ids_at(move, Ids::kOnHost)) {
      cuda::run_packed(launch_, move, ids_, KV_KNOB("KV_PACK_SMS", 0));
    } else if (by_kernel(move)) {
      while (end < count && sm_bound(moves[end]) == sm_bound(move) && by_kernel(moves[end])) ++end;
      cuda::run_kernels(launch_, &move, end - index, ids_, sm_bound(move));
    } else if (host_sides(move) == 2) {
      cpu::run_move(move, ids_.data);
    } else if (is_staged(move)) {
      cuda::run_staged(launch_, move, ids_, [&](const Move& slice) { run(&slice, 1); });
    } else {
      cuda::run_dma(launch_, move, ids_);
    }
  }
}

}  // namespace kv
