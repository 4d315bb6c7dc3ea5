// Order statistics of rows of a few items. Each thread sorts a row in registers. If the one rank is
// a constant, the compiler drops the comparisons that it does not need.
//
// Config has what kth_rows.cuh names, kRank, and the fields of NetworkKthTuning.
#pragma once

#include "select/kth_rows.cuh"
#include "sort/block_sort.cuh"

namespace jax_scan {

template <class Config>
using NetworkKthArguments = KthRows<Config>;

template <class Config>
class DeviceNetworkKth {
  using Rows = KthRows<Config>;
  using Bits = typename Rows::Bits;
  using Key = typename Rows::Key;
  using Weight = typename Rows::Weight;
  static constexpr int kThreads = Config::kThreads, kItems = Config::kItems;

 public:
  explicit DeviceNetworkKth(const Rows& rows) : rows_(rows) {}

  void run() const {
    const i64 first = i64(block_index()) * kThreads;
    const int held = lesser<i64>(rows_.rows - first, kThreads);
    // Spare threads repeat the last row, and write nothing.
    const i64 row = first + lesser(thread_index(), held - 1);
    Key keys[kItems];
    Config::kStrided ? read_column(row, keys) : read_row(first, held, keys);
    if (thread_index() >= held) return;
    thread_sort(keys);
    const Key greatest = keys[kItems - 1];
    if constexpr (!Config::kHasTargets) {
      const Key next = keys[lesser(Config::kRank + 1, kItems - 1)];
      return rows_.write(row, keys[Config::kRank], next, greatest);
    }

    Weight befores[kItems], total = 0;
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      befores[k] = total;
      total += Rows::is_spoilt(greatest) && Config::kByMass ? 1 : Rows::weight(keys[k], greatest);
    }
    i64 place = rows_.start(row, rows_.count);
#pragma unroll 1
    for (int i = 0; i < rows_.count; ++i, place += rows_.stride()) {
      const Weight target = rows_.target(place, total);
      Key found = 0, next = 0;
#pragma unroll
      for (int k = 0; k < kItems; ++k) {
        if (befores[k] <= target) found = keys[k], next = keys[lesser(k + 1, kItems - 1)];
      }
      rows_.write(place, found, next, greatest);
    }
  }

 private:
  void read_column(i64 row, Key (&keys)[kItems]) const {
    const Bits* x = rows_.x + rows_.start(row, kItems);
#pragma unroll
    for (int k = 0; k < kItems; ++k) keys[k] = Rows::key_of(x[k * rows_.inner]);
  }

  // Adjacent threads read adjacent items, and exchange them in shared memory. The odd pitch there
  // spreads the rows over the banks.
  void read_row(i64 first, int held, Key (&keys)[kItems]) const {
    auto& staged = shared_storage<Key[kThreads][kItems | 1]>();
    static_assert(sizeof(staged) <= Config::kSharedBytes || Config::kStrided);
    const Bits* x = rows_.x + first * kItems;
    Bits items[kItems];
#pragma unroll
    for (int k = 0; k < kItems; ++k)
      items[k] = x[lesser(k * kThreads + thread_index(), held * kItems - 1)];
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      const u32 at = k * kThreads + thread_index();
      staged[at / kItems][at % kItems] = Rows::key_of(items[k]);
    }
    sync_block();
#pragma unroll
    for (int k = 0; k < kItems; ++k) keys[k] = staged[thread_index()][k];
  }

  const Rows& rows_;
};

}  // namespace jax_scan
