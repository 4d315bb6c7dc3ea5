// Searches sorted tables, in the order of the sorts.
#pragma once

#include "machine.h"

namespace jax_scan {

// Each table is a row, and has an equal share of the queries, which have its type.
struct SearchCall {
  Array tables, queries, result;
  bool right;  // keys that equal a query count as preceding it
};

void search(const SearchCall& call, const Threads& threads);

}  // namespace jax_scan
