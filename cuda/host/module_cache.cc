#include "module_cache.h"

#include <map>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <string>

namespace jax_scan {
namespace {

constexpr int kOldestArchitecture = 75;

// For code that did not load. The driver's errors do not tell these causes apart.
std::string remedy(const Driver& driver) {
  const int architecture = driver.current_device().architecture, version = driver.version();
  const std::string gpu = "sm_" + std::to_string(architecture);
  if (architecture < kOldestArchitecture) {
    return "this GPU is " + gpu + ", and the kernels need sm_" +
           std::to_string(kOldestArchitecture) + "; set JAX_SCAN_BACKEND=xla to run without them";
  }
  const std::string major = std::to_string(version / 1000);
  return "this driver runs CUDA up to " + major + "." + std::to_string(version % 1000 / 10) +
         ", so if NVRTC is newer, update the NVIDIA driver or install jax_scan's cuda" + major +
         " extra; if this program was exported or cached for another GPU than " + gpu +
         ", compile it again on this one";
}

Module load_first_accepted(const Driver& driver, const Code& code) {
  std::string reasons;
  size_t offset = 0;
  for (size_t i = 0; i < code.image_count; offset += code.image_sizes[i++]) {
    try {
      // The copy aligns a cubin and terminates PTX.
      return driver.load_module(std::string(code.images.substr(offset, code.image_sizes[i])));
    } catch (const OutOfMemory&) {
      throw;
    } catch (const std::runtime_error& error) {
      reasons += std::string(error.what()) + "; ";
    }
  }
  throw std::runtime_error(reasons + remedy(driver));
}

// Each context has a lock of its own. Loading may wait for its GPU to finish a collective, which
// ends only if the other GPUs' threads can go on launching.
struct Loaded {
  std::mutex mutex;
  std::map<std::string, std::vector<Function>, std::less<>> by_digest;
};

Loaded& loaded_in(Context context) {
  // Leaked, because XLA's threads may still launch while the process exits.
  static auto& mutex = *new std::mutex;
  static auto& by_context = *new std::map<Context, Loaded>;
  const std::lock_guard lock(mutex);
  return by_context[context];
}

}  // namespace

const std::vector<Function>& load_kernels(const Driver& driver, Context context, const Code& code) {
  Loaded& loaded = loaded_in(context);
  const std::lock_guard lock(loaded.mutex);
  auto& modules = loaded.by_digest;
  if (auto found = modules.find(code.digest); found != modules.end()) return found->second;

  const Module module = load_first_accepted(driver, code);
  std::vector<Function> kernels;
  std::istringstream names{std::string(code.kernel_names)};
  for (std::string name; std::getline(names, name);) {
    kernels.push_back(driver.load_function(module, name));
  }
  return modules.emplace(code.digest, std::move(kernels)).first->second;
}

}  // namespace jax_scan
