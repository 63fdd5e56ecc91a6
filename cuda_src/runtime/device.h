// The CUDA runtime as the rest of the library uses it. Host-only, and free of CUDA's own headers.
#pragma once

#include "core/fault.h"
#include "core/launch.h"

namespace kv::cuda {

constexpr int kMaxDevices = 64;

// The shared memory that every supported GPU gives one CTA: that of sm_86, sm_89 and sm_120.
constexpr int kLeastSharedBytes = 99 << 10;

// 0 without a GPU or a driver.
int device_count();

// Whether anything in this process has initialised the driver. It never does so itself.
bool is_started();

int current_device();

// Throws for a failed cudaError_t: MemoryError if memory ran out, else CudaError.
void check(int status, const char* op, const char* action);

struct DeviceInfo {
  int num_sms;
  int capability;        // 90 for 9.0
  int max_shared_bytes;  // for one CTA, once raised
  int64_t l2_bytes;
  bool runs_sm90_code;  // false also where a newer GPU runs a build for sm_80
};

const DeviceInfo& device_info(int device);

// Makes a device current, and restores the caller's. Every entry point that launches opens one.
class DeviceScope {
 public:
  DeviceScope(int device, const char* op);
  explicit DeviceScope(const Launch& launch) : DeviceScope(launch.device, launch.op) {}
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;

 private:
  int previous_ = -1;
};

// Lets this thread allocate, free and query events without breaking anyone's graph capture.
class RelaxedCapture {
 public:
  RelaxedCapture();
  ~RelaxedCapture();
  RelaxedCapture(const RelaxedCapture&) = delete;

 private:
  int mode_;
};

bool is_capturing(const Launch& launch);

// Throws ValueError if the stream is being captured; `what` is the thing that a graph can't hold.
void refuse_capture(const Launch& launch, const char* what);

// A non-blocking stream of the library's own. kHousekeeping is kept for short work that the host waits for.
enum class StreamUse { kHousekeeping, kSide };
void* private_stream(int device, StreamUse use);

// Makes `waiter` wait for the work now queued on `stream`.
void order_streams(int device, void* stream, int waiter_device, void* waiter, const char* op);

// The GPU that a stream belongs to; `fallback` for the default streams, which every GPU has. It is safe
// during a capture.
int device_of_stream(void* stream, int fallback, const char* op);

// An event on the current device, taken from and given back to a shared stock.
class Event {
 public:
  Event(int device, const char* op, bool timed = false);
  Event(Event&& other) noexcept;
  ~Event();
  void record(void* stream);
  void wait() const;
  bool wait_for(int milliseconds) const;  // whether it is done
  void hold_back(void* stream) const;
  bool is_done() const;                            // also after a failure, since no work runs then
  double seconds_since(const Event& start) const;  // both timed, and done

 private:
  int device_;
  const char* op_;
  bool timed_;
  void* handle_ = nullptr;
};

void wait_for_default_stream(int device, const char* op);

// Waits for every GPU that this process uses.
void wait_for_devices(const char* op);

FaultSink fault_sink(const Launch& launch);

// Records a fault in GPU indices that the host found.
void record_fault(const Launch& launch, FaultKind kind, int64_t value);

// Throws IndexError for a recorded fault, and clears it. It does not wait.
void raise_recorded_fault();

}  // namespace kv::cuda
