// Stands in for libcuda. A module is a shared library, and its image is that library's path.
#include <dlfcn.h>

#include <atomic>
#include <cfenv>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "scheduler.h"

namespace {

constexpr int kFailed = 999, kCapabilityMajor = 75, kSharedBytesOptIn = 97;

std::mutex one_grid_at_a_time;  // XLA runs host devices on threads of their own
thread_local const char* reason = "";

// Each remembers the image that it came from, so that launches can be counted by image.
struct Module {
  void* library;
  std::string image;
};
struct Function : emulator::Kernel {
  std::string image;
};

std::map<std::string, long> launches;  // by image, and under "" for all
std::atomic<long> loads = 0;
char contexts[2];
int gpu = 0, architecture = 90, version = 13000, refusal = 0, most_shared_bytes = 227 * 1024;

int outcome(const char* failure) {
  if (failure) reason = failure;
  return failure ? kFailed : 0;
}

}  // namespace

extern "C" {

// For tests that prove which path ran.
long launch_count(const char* image) {
  const std::lock_guard lock(one_grid_at_a_time);
  return launches[image];
}
long load_count() { return loads; }
// Which of two GPUs the streams belong to.
void choose_gpu(int ordinal) { gpu = ordinal; }
// What the GPU and the driver say they are, and any error with which they refuse every module.
void pretend(int gpu_is, int driver_is, int error) {
  architecture = gpu_is, version = driver_is, refusal = error;
}
void limit_shared_memory(int bytes) { most_shared_bytes = bytes; }

int cuInit(unsigned) { return 0; }
int cuGetErrorString(int, const char** text) { return *text = reason, 0; }
int cuDriverGetVersion(int* value) { return *value = version, 0; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = contexts, 0; }
int cuOccupancyMaxPotentialClusterSize(int* size, void*, const void*) { return *size = 8, 0; }
int cuDeviceGet(int* device, int) { return *device = 0, 0; }
int cuDeviceGetAttribute(int* value, int which, int) {
  if (which == kSharedBytesOptIn) return *value = most_shared_bytes, 0;
  return *value = which == kCapabilityMajor ? architecture / 10 : 0, 0;
}
int cuStreamGetCtx(void*, void** context) { return *context = contexts + gpu, 0; }
int cuCtxGetDevice(int* device) { return *device = 0, 0; }
int cuCtxPushCurrent_v2(void*) { return 0; }
int cuCtxPopCurrent_v2(void**) { return 0; }
int cuFuncSetAttribute(void*, int, int) { return 0; }

int cuModuleLoadData(Module** module, const char* path) {
  if (refusal) return reason = "refused", refusal;
  ++loads;
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) return outcome(dlerror());
  *module = new Module{library, path};
  return 0;
}

int cuModuleGetFunction(Function** kernel, const Module* module, const char* name) {
  const auto function =
      reinterpret_cast<decltype(Function::function)>(dlsym(module->library, name));
  if (!function) return outcome("named symbol not found");
  const void* cluster = dlsym(module->library, (std::string(name) + "_cluster").c_str());
  const unsigned blocks = cluster ? *static_cast<const unsigned*>(cluster) : 1;
  *kernel = new Function{{function, blocks}, module->image};
  return 0;
}

int cuMemsetD8Async(uint64_t address, unsigned char value, size_t bytes, void*) {
  std::memset(reinterpret_cast<void*>(address), value, bytes);
  return 0;
}

int cuMemcpyDtoDAsync_v2(uint64_t to, uint64_t from, size_t bytes, void*) {
  std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<const void*>(from), bytes);
  return 0;
}

int cuLaunchKernel(const Function* kernel, unsigned blocks, unsigned, unsigned, unsigned threads,
                   unsigned, unsigned, unsigned shared_bytes, void*,
                   const emulator::Arguments** parameters, void**) {
  if (threads == 0 || threads > 1024 || threads % 32 || blocks % kernel->cluster ||
      shared_bytes > unsigned(most_shared_bytes))
    return outcome("invalid argument");
  const std::lock_guard lock(one_grid_at_a_time);
  ++launches[kernel->image], ++launches[""];
  // XLA's threads take subnormal numbers for zero, which a GPU does not.
  std::fenv_t environment;
  std::fegetenv(&environment);
  std::fesetenv(FE_DFL_ENV);
  const char* failure = emulator::run_grid(*kernel, *parameters[0], blocks, threads, shared_bytes);
  std::fesetenv(&environment);
  return outcome(failure);
}
}
