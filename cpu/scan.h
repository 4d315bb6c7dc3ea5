// Scans with a named operator, and linear recurrences.
#pragma once

#include <string_view>

#include "machine.h"

namespace jax_scan {

// The gate, starts and init may be absent. Each of their outer, n and inner is x's or 1.
struct ScanCall {
  Array x, gate, starts, init, result;
  bool exclusive, reverse;
};

void scan(std::string_view op, const ScanCall& call, const Threads& threads);

}  // namespace jax_scan
