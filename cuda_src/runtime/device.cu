// Compiled by nvcc only for the empty kernel that tells which of the build's architectures a GPU runs.
#include <cuda_runtime.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>
#include <utility>

#include "core/error.h"
#include "runtime/device.h"
#include "runtime/driver.h"
#include "runtime/feeder.h"

namespace kv::cuda {
namespace {

__global__ void empty_kernel() {}

struct Device {
  std::atomic<bool> used{false}, described{false};
  DeviceInfo info;
  std::mutex mutex;
  cudaStream_t streams[2] = {};
  std::vector<cudaEvent_t> spare_events[2];  // without timing, and with it
};

// Never destroyed: other threads may still be launching while the process exits.
Device* const devices = new Device[kMaxDevices];

}  // namespace

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return std::min(count, kMaxDevices);
  cudaGetLastError();
  return 0;
}

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "cuda", "finding a GPU");
  return device;
}

void check(int status, const char* op, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  cudaError_t error = cudaError_t(status);
  bool no_gpu = error == cudaErrorInsufficientDriver || error == cudaErrorNoDevice;
  bool wrong_build = error == cudaErrorNoKernelImageForDevice;
  fail(error == cudaErrorMemoryAllocation ? ErrorKind::kMemory : ErrorKind::kCuda, op, action,
       " failed: ", cudaGetErrorString(error), " (", cudaGetErrorName(error), ")",
       no_gpu        ? "; this needs an NVIDIA GPU and a driver for CUDA 13"
       : wrong_build ? "; reinstall pykvcore with this GPU in PYKVCORE_CUDA_ARCHS"
                     : "");
}

const DeviceInfo& device_info(int index) {
  Device& device = devices[index];
  if (device.described.load(std::memory_order_acquire)) return device.info;
  DeviceScope scope(index, "cuda");
  RelaxedCapture relaxed;
  auto attribute = [&](cudaDeviceAttr name) {
    int value;
    check(cudaDeviceGetAttribute(&value, name, index), "cuda", "describing the GPU");
    return value;
  };
  cudaFuncAttributes kernel;
  check(cudaFuncGetAttributes(&kernel, empty_kernel), "cuda", "loading a kernel");
  std::lock_guard lock(device.mutex);
  if (!device.described) {
    device.info = {
        attribute(cudaDevAttrMultiProcessorCount),
        attribute(cudaDevAttrComputeCapabilityMajor) * 10 + attribute(cudaDevAttrComputeCapabilityMinor),
        attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin), attribute(cudaDevAttrL2CacheSize),
        kernel.ptxVersion >= 90};
    device.described.store(true, std::memory_order_release);
  }
  return device.info;
}

DeviceScope::DeviceScope(int device, const char* op) {
  // A new thread has no context until it sets a device, and driver calls need one.
  thread_local bool has_context = false;
  if (device < 0 || device >= kMaxDevices) fail(ErrorKind::kValue, op, "there is no GPU ", device);
  int current;
  check(cudaGetDevice(&current), op, "finding a GPU");
  if (current != device || !has_context) {
    // Going back would create a context, and its memory, on a GPU that this thread never used.
    bool restores = current != device && has_current_context();
    check(cudaSetDevice(device), op, "selecting the GPU");
    if (restores) previous_ = current;
    has_context = true;
  }
  if (!devices[device].used.load(std::memory_order_relaxed)) devices[device].used = true;
}

DeviceScope::~DeviceScope() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

RelaxedCapture::RelaxedCapture() {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  mode_ = mode;
}

RelaxedCapture::~RelaxedCapture() {
  cudaStreamCaptureMode mode = cudaStreamCaptureMode(mode_);
  cudaThreadExchangeStreamCaptureMode(&mode);
}

bool is_capturing(const Launch& launch) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(cudaStream_t(launch.stream), &status), launch.op, "querying the stream");
  return status != cudaStreamCaptureStatusNone;
}

void refuse_capture(const Launch& launch, const char* what) {
  if (is_capturing(launch)) {
    fail(ErrorKind::kValue, launch.op,
         "a CUDA graph capture needs GPU indices, GPU or pinned data and a kernel; got ", what);
  }
}

void* private_stream(int index, StreamUse use) {
  DeviceScope scope(index, "cuda");
  std::lock_guard lock(devices[index].mutex);
  cudaStream_t& stream = devices[index].streams[int(use)];
  if (!stream) {
    RelaxedCapture relaxed;
    int lowest, highest;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cuda", "creating a stream");
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "cuda", "creating a stream");
  }
  return stream;
}

void order_streams(int device, void* stream, int waiter_device, void* waiter, const char* op) {
  DeviceScope scope(device, op);
  Event event(device, op);
  event.record(stream);
  DeviceScope waiter_scope(waiter_device, op);
  event.hold_back(waiter);
}

int device_of_stream(void* stream, int fallback, const char* op) {
  if (!stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread) return fallback;
  // cudaStreamGetDevice would invalidate a capture.
  int device = device_of_context_of(stream);
  if (device < 0) check(cudaErrorInvalidResourceHandle, op, "querying the stream");
  return device;
}

Event::Event(int device, const char* op, bool timed) : device_(device), op_(op), timed_(timed) {
  std::lock_guard lock(devices[device].mutex);
  auto& spares = devices[device].spare_events[timed];
  if (spares.empty()) {
    unsigned flags = timed ? cudaEventDefault : cudaEventDisableTiming;
    check(cudaEventCreateWithFlags(reinterpret_cast<cudaEvent_t*>(&handle_), flags), op, "creating an event");
  } else {
    handle_ = spares.back();
    spares.pop_back();
  }
}

Event::Event(Event&& other) noexcept
    : device_(other.device_),
      op_(other.op_),
      timed_(other.timed_),
      handle_(std::exchange(other.handle_, nullptr)) {}

Event::~Event() {
  if (!handle_) return;
  std::lock_guard lock(devices[device_].mutex);
  devices[device_].spare_events[timed_].push_back(cudaEvent_t(handle_));
}

void Event::record(void* stream) {
  check(cudaEventRecord(cudaEvent_t(handle_), cudaStream_t(stream)), op_, "recording an event");
}

void Event::wait() const {
  RelaxedCapture relaxed;
  check(cudaEventSynchronize(cudaEvent_t(handle_)), op_, "waiting for the GPU");
}

bool Event::wait_for(int milliseconds) const {
  using namespace std::chrono;
  RelaxedCapture relaxed;
  for (auto start = steady_clock::now();;) {
    cudaError_t status = cudaEventQuery(cudaEvent_t(handle_));
    if (status != cudaErrorNotReady) {
      check(status, op_, "waiting for the GPU");
      return true;
    }
    auto waited = steady_clock::now() - start;
    if (waited >= milliseconds * 1ms) return false;
    // Spinning ends a short wait promptly; a long one need not take a core.
    if (waited > 2ms) std::this_thread::sleep_for(20us);
  }
}

void Event::hold_back(void* stream) const {
  check(cudaStreamWaitEvent(cudaStream_t(stream), cudaEvent_t(handle_)), op_, "ordering streams");
}

bool Event::is_done() const { return cudaEventQuery(cudaEvent_t(handle_)) != cudaErrorNotReady; }

double Event::seconds_since(const Event& start) const {
  RelaxedCapture relaxed;
  float milliseconds;
  check(cudaEventElapsedTime(&milliseconds, cudaEvent_t(start.handle_), cudaEvent_t(handle_)), op_,
        "timing a copy");
  return milliseconds * 1e-3;
}

void wait_for_default_stream(int device, const char* op) {
  DeviceScope scope(device, op);
  RelaxedCapture relaxed;
  check(cudaStreamSynchronize(cudaStreamLegacy), op, "waiting for the GPU");
}

void wait_for_devices(const char* op) {
  if (!is_started()) return;
  wait_for_feeders();
  for (int device = 0, count = device_count(); device < count; ++device) {
    if (!devices[device].used && !has_primary_context(device)) continue;
    DeviceScope scope(device, op);
    check(cudaDeviceSynchronize(), op, "waiting for the GPU");
  }
}

}  // namespace kv::cuda
