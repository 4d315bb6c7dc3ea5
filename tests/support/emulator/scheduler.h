// What a kernel compiled for the CPU asks of the emulator. scheduler.cc implements it.
#pragma once

#include <cstddef>

namespace emulator {

struct Arguments;  // whichever struct the kernel takes

struct Kernel {
  void (*function)(const Arguments&);
  unsigned cluster;  // blocks that run together
};

int thread_index();
int block_size();
unsigned block_index();
void* shared_memory();
void sync_block();
bool sync_block_any(bool vote);
void sync_warps(int barrier, int threads);

void arrive_in_cluster();
void wait_for_cluster();
void* in_block(unsigned rank, void* shared);

// Waits for all 32 threads, and returns the word that each gave. `site` tells the warp-wide
// operations apart, so that threads which meet in different ones are caught.
const unsigned* exchange(int site, unsigned word);

// Lets other threads run. `polling` counts towards the limit that turns a hang into an error.
void yield(bool polling);

// The copy happens at the thread's next wait_for_copies(), so a missing wait reads garbage.
void copy_async(void* shared, const void* global, size_t bytes);
void wait_for_copies();
void end_batch();
void wait_for_batches(int later);

// Runs `kernel` in every thread of the grid. Returns null, or what went wrong.
const char* run_grid(const Kernel& kernel, const Arguments& arguments, unsigned blocks,
                     unsigned threads, unsigned shared_bytes);

}  // namespace emulator
