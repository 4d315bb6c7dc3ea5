// Runs a launch program: the steps that Python planned, as code for a small stack machine.
//
// Sizes are read from the buffers, because XLA may change them after planning. Programs are stored
// in users' exports and cached executables, so an opcode never changes its number or its meaning.
// program.py writes them, and docs/stored-format.md has the format.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "driver.h"

namespace jax_scan {

struct Buffer {
  int64_t address;
  int64_t bytes;
  const int64_t* dimensions;
  size_t rank;
};

struct Program {
  const int64_t* words;
  size_t size;
  std::string_view messages;  // one per line, for failed requirements
};

// Enqueues the program's work on `stream`, whose context must be current. It never allocates
// device memory or waits, so it can be captured in a CUDA graph. `buffers` lists the operands,
// then the results.
void run_program(const Program& program, const std::vector<Buffer>& buffers,
                 const std::vector<Function>& kernels, const Driver& driver, Stream stream);

}  // namespace jax_scan
