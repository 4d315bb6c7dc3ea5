// Runs a grid on one CPU thread, with a fiber for each GPU thread.
//
// A few blocks are resident at once. Blocks start in order and overtake each other at random,
// and shared memory starts dirty, so code that relies on luck fails. Memory is sequentially
// consistent here: faults of memory ordering show only on a GPU.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks

#include "scheduler.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <random>
#include <utility>
#include <vector>

namespace emulator {
namespace {

constexpr int kWarp = 32;
constexpr unsigned kResidentBlocks = 6;
constexpr size_t kStackBytes = 64 << 10;
constexpr size_t kGuardBytes = 4096;
constexpr unsigned char kDirt = 0xcd;
constexpr long kMostPolls = 20'000'000;

struct Block;

struct Copy {
  void* target;
  const void* source;
  size_t bytes;
  long batch;
};

struct Fiber {
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  jmp_buf state;
  Block* block;
  int index;
  size_t cluster_phase;
  std::vector<Copy> copies;
  long batch = 0;
};

struct Warp {
  std::vector<Fiber*> waiting;
  int site = 0;
  unsigned exchanges = 0;
  unsigned words[2][kWarp];  // alternate: a thread may enter the next exchange before others read
};

struct Cluster {
  std::vector<Block*> blocks;  // null once a block has ended
  std::vector<Fiber*> waiting;
  size_t arrivals = 0;
};

struct Block {
  std::shared_ptr<Cluster> cluster;
  unsigned index;
  size_t running;
  bool vote = false, outcome = false;
  std::vector<Fiber*> ready, at_barrier, at_numbered[16];
  std::vector<Warp> warps;
  std::vector<unsigned char> memory;  // shared memory between two guards
};

std::minstd_rand random_numbers;
std::vector<Fiber*> idle_fibers;
void (*current_kernel)(const Arguments&);
const Arguments* current_arguments;
const char* failure;
long polls;
Fiber* self;
jmp_buf scheduler_state;

void suspend() {
  if (!_setjmp(self->state)) _longjmp(scheduler_state, 1);
}

void fail(const char* reason) {
  failure = reason;
  suspend();  // for good: the fiber is abandoned
}

[[noreturn]] void fiber_main() {
  while (true) {
    suspend();
    current_kernel(*current_arguments);
    if (!self->copies.empty()) fail("a thread ended with copies in flight");
    --self->block->running;
    idle_fibers.push_back(self);
  }
}

// ucontext only sets up the stack. Its switches make a system call, which longjmp does not.
Fiber* take_fiber() {
  if (!idle_fibers.empty()) {
    Fiber* fiber = idle_fibers.back();
    idle_fibers.pop_back();
    return fiber;
  }
  self = new Fiber;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = self->stack.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler_state)) setcontext(&context);
  return self;
}

void resume(Fiber* fiber) {
  self = fiber;
  if (!_setjmp(scheduler_state)) _longjmp(fiber->state, 1);
}

// Suspends until `count` fibers wait in `group`.
void meet(std::vector<Fiber*>& group, size_t count) {
  group.push_back(self);
  if (group.size() == count) {
    self->block->ready.insert(self->block->ready.end(), group.begin(), group.end());
    group.clear();
  }
  suspend();
}

std::unique_ptr<Block> start_block(unsigned index, unsigned threads, unsigned shared_bytes) {
  auto block = std::make_unique<Block>();
  block->index = index;
  block->running = threads;
  block->warps.resize(threads / kWarp);
  block->memory.assign(shared_bytes + 2 * kGuardBytes, kDirt);
  for (unsigned thread = 0; thread < threads; ++thread) {
    Fiber* fiber = take_fiber();
    fiber->block = block.get();
    fiber->index = thread;
    fiber->cluster_phase = 0;
    block->ready.push_back(fiber);
  }
  return block;
}

bool guards_intact(const Block& block) {
  const auto dirt = [](unsigned char byte) { return byte == kDirt; };
  return std::all_of(block.memory.begin(), block.memory.begin() + kGuardBytes, dirt) &&
         std::all_of(block.memory.end() - kGuardBytes, block.memory.end(), dirt);
}

template <class T>
T take_random(std::vector<T>& items) {
  std::swap(items[random_numbers() % items.size()], items.back());
  T item = std::move(items.back());
  items.pop_back();
  return item;
}

}  // namespace

int thread_index() { return self->index; }
int block_size() { return self->block->warps.size() * kWarp; }
unsigned block_index() { return self->block->index; }
void* shared_memory() { return self->block->memory.data() + kGuardBytes; }
void sync_block() { meet(self->block->at_barrier, self->block->warps.size() * kWarp); }

void sync_warps(int barrier, int threads) { meet(self->block->at_numbered[barrier], threads); }

bool sync_block_any(bool vote) {
  Block& block = *self->block;
  block.vote |= vote;
  if (block.at_barrier.size() + 1 == block.warps.size() * kWarp) {
    block.outcome = std::exchange(block.vote, false);
  }
  sync_block();
  return block.outcome;
}

void arrive_in_cluster() {
  Cluster& cluster = *self->block->cluster;
  const size_t threads = cluster.blocks.size() * self->block->warps.size() * kWarp;
  self->cluster_phase += threads;
  if (++cluster.arrivals % threads != 0) return;
  for (Fiber* fiber : cluster.waiting) fiber->block->ready.push_back(fiber);
  cluster.waiting.clear();
}

void wait_for_cluster() {
  Cluster& cluster = *self->block->cluster;
  if (cluster.arrivals >= self->cluster_phase) return;
  cluster.waiting.push_back(self);
  suspend();
}

void* in_block(unsigned rank, void* shared) {
  Block* other = self->block->cluster->blocks.at(rank);
  if (!other) fail("a thread reached into a block that has ended");
  return other->memory.data() + (static_cast<unsigned char*>(shared) - self->block->memory.data());
}

const unsigned* exchange(int site, unsigned word) {
  Warp& warp = self->block->warps[self->index / kWarp];
  if (!warp.waiting.empty() && warp.site != site) fail("the threads of a warp diverged");
  warp.site = site;
  unsigned* words = warp.words[warp.exchanges % 2];
  words[self->index % kWarp] = word;
  if (warp.waiting.size() + 1 == kWarp) ++warp.exchanges;
  meet(warp.waiting, kWarp);
  return words;
}

void yield(bool polling) {
  if (polling && ++polls > kMostPolls) fail("a thread polls for something that never comes");
  self->block->ready.push_back(self);
  suspend();
}

void copy_async(void* shared, const void* global, size_t bytes) {
  if ((uintptr_t(shared) | uintptr_t(global)) % bytes) fail("a copy is misaligned");
  self->copies.push_back({shared, global, bytes, self->batch});
}

void end_batch() { ++self->batch; }

void wait_for_batches(int later) {
  auto copy = self->copies.begin();
  for (; copy != self->copies.end() && copy->batch < self->batch - later; ++copy) {
    std::memcpy(copy->target, copy->source, copy->bytes);
  }
  self->copies.erase(self->copies.begin(), copy);
}

void wait_for_copies() { end_batch(), wait_for_batches(0); }

const char* run_grid(const Kernel& kernel, const Arguments& arguments, unsigned blocks,
                     unsigned threads, unsigned shared_bytes) {
  current_kernel = kernel.function;
  current_arguments = &arguments;
  failure = nullptr;
  unsigned started = 0;
  std::vector<std::unique_ptr<Block>> resident;
  while (started < blocks || !resident.empty()) {
    while (started < blocks && resident.size() < kResidentBlocks) {
      const auto cluster = std::make_shared<Cluster>();
      for (unsigned rank = 0; rank < kernel.cluster; ++rank) {
        resident.push_back(start_block(started++, threads, shared_bytes));
        resident.back()->cluster = cluster;
        cluster->blocks.push_back(resident.back().get());
      }
      polls = 0;
    }
    // Bursts of very different lengths let one block overtake another.
    auto block = take_random(resident);
    for (size_t burst = 1 + random_numbers() % (threads << random_numbers() % 6);
         burst > 0 && !block->ready.empty(); --burst) {
      resume(take_random(block->ready));
      if (failure) return failure;
    }
    auto& siblings = block->cluster->blocks;
    if (block->running > 0) {
      const auto stuck = [](const Block* sibling) { return !sibling || sibling->ready.empty(); };
      if (std::all_of(siblings.begin(), siblings.end(), stuck)) {
        return "some threads wait at a barrier that others never reach";
      }
      resident.push_back(std::move(block));
    } else {
      if (!guards_intact(*block)) return "a thread wrote outside shared memory";
      siblings[block->index % kernel.cluster] = nullptr;
    }
  }
  return nullptr;
}

}  // namespace emulator
