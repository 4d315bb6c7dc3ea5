// Reductions of the items that share an id.
#pragma once

#include <string_view>

#include "machine.h"

namespace jax_scan {

// These are [outer, n, inner], [outer, n, 1] and [outer, segments, inner]. Ids come in any order,
// and those out of range belong to no segment.
struct SegmentCall {
  Array items, ids, result;
};

void reduce_segments(std::string_view op, const SegmentCall& call, const Threads& threads);

}  // namespace jax_scan
