// Loads each compiled module once per CUDA context.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "driver.h"

namespace jax_scan {

// The device code that a custom call carries. It views the call's attributes.
struct Code {
  std::string_view digest;  // identifies everything below
  std::string_view images;  // the same kernels for several architectures, back to back
  const int64_t* image_sizes;
  size_t image_count;
  std::string_view kernel_names;  // one per line
};

// The code's kernels, in the order of their names, from the first image that the device accepts.
// `context` must be current. Thread-safe; the result lives as long as the process.
const std::vector<Function>& load_kernels(const Driver& driver, Context context, const Code& code);

}  // namespace jax_scan
