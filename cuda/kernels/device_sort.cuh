// A stable mergesort of an [outer, n, inner] array along n.
//
// Row r is the n keys at (r / inner, :, r % inner). `sort_tiles` turns them into records and sorts
// runs of kTeam * kItems. Each `merge_runs` then doubles the runs' length, between two [rows, n]
// scratch arrays. Whichever kernel comes last writes the results: each record's position, and the
// payloads found there. Sorted keys are such a payload, so they keep their own bits.
//
// Both kernels number their blocks with the row fastest. Blocks that run together then touch
// neighbouring columns, which share cache lines when inner > 1.
//
// Config names the types (Key, Position, Index, Payloads), the variant (kDescending, kFlipped,
// kStrided, kWritesIndices) and the fields of SortTuning in sort_tuning.py.
#pragma once

#include "block_sort.cuh"
#include "sort_record.cuh"

namespace jax_scan {

// The element sizes of the arrays that move with the keys.
template <int... kBytes>
struct PayloadSizes {
  static constexpr int kCount = sizeof...(kBytes);
};

template <class Config>
struct SortArguments {
  using Item = Record<typename Config::Key, typename Config::Position>;
  i64 rows, n, inner;
  i64 run;  // the length of the runs in `source`
  const Item* source;
  Item* target;  // null in the last kernel
  const typename Config::Key* keys;
  typename Config::Index* indices;
  struct {
    const void* in;
    void* out;
  } payloads[greater(Config::Payloads::kCount, 1)];
};

template <class Config>
class DeviceSort {
  using Item = typename SortArguments<Config>::Item;
  static constexpr int kItems = Config::kItems;

 public:
  explicit DeviceSort(const SortArguments<Config>& arguments) : args_(arguments) {}

  // A block holds one run from each of kRows adjacent rows, with kTeam threads to a run.
  void sort_tiles() const {
    constexpr int kThreads = Config::kThreads, kTeam = Config::kTeam;
    constexpr int kRows = kThreads / kTeam, kRun = kTeam * kItems;
    Item* tile = shared_storage<Item[kThreads * kItems]>();
    const u32 row_tiles = (args_.rows + kRows - 1) / kRows;
    const i64 first_row = i64(block_index() % row_tiles) * kRows;
    const i64 first = i64(block_index() / row_tiles) * kRun;
    const int rows = lesser<i64>(kRows, args_.rows - first_row);
    const int count = lesser<i64>(kRun, args_.n - first);

    // Member m of a team reads keys m, m + kTeam, and so on, of its run.
    const int thread = thread_index(), team = thread / kTeam;
    const auto* keys = args_.keys + row_start(first_row + team);
    Item items[kItems];
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      const int at = k * kTeam + thread % kTeam;
      items[k] = team < rows && at < count
                     ? Item::of(keys[(first + at) * inner()], first + at, Config::kDescending)
                     : Item::padding();
    }
    block_sort<kTeam>(items, tile);

    // Adjacent threads write adjacent addresses: along a row, or else across the rows.
    const bool across_rows = Config::kStrided && !args_.target;
    write([&](int k) {
      const int slot = k * kThreads + thread;
      const int row = across_rows ? thread % kRows : slot / kRun;
      const int at = across_rows ? slot / kRows : slot % kRun;
      return Placed{tile[row * kRun + at], first_row + row, first + at, row < rows && at < count};
    });
  }

  // A block produces kTile consecutive records of one row. Runs are a multiple of that length, so
  // they all come from one pair of runs.
  void merge_runs() const {
    constexpr int kThreads = Config::kMergeThreads, kTile = kThreads * kItems;
    static_assert(kThreads >= 2 * kWarp && Config::kTeam % kThreads == 0);
    struct Storage {
      i64 splits[2];
      Item tile[kTile];
    };
    auto& [splits, tile_items] = shared_storage<Storage>();
    Item* tile = tile_items;
    const u32 row = block_index() % u32(args_.rows), index = block_index() / u32(args_.rows);
    const i64 first = i64(index) * kTile;
    const int count = lesser<i64>(kTile, args_.n - first);

    // The last pair of a row may be short, or lack its second run.
    const i64 diagonal = i64(index & u32(2 * args_.run / kTile - 1)) * kTile;
    const i64 pair_start = first - diagonal, left = args_.n - pair_start;
    const i64 a_count = lesser(args_.run, left);
    const RunPair<Item, i64> pair{args_.source + row * args_.n + pair_start, a_count,
                                  lesser(args_.run, left - a_count)};

    // Two warps find where the block's results begin and end in the first run.
    const int thread = thread_index(), warp = warp_index();
    if (warp < 2) {
      const i64 split = pair.split_by_warp(diagonal + warp * count);
      if (thread % kWarp == 0) splits[warp] = split;
    }
    sync_block();

    // The two stretches go side by side into shared memory, where thread t merges results
    // t * kItems onwards.
    const int from_a = splits[1] - splits[0];
    const Item* a = pair.a + splits[0];
    const Item* b = pair.a + a_count + diagonal - splits[0];
    Item items[kItems];
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      const int at = k * kThreads + thread;
      items[k] = at < count ? *(at < from_a ? a + at : b + (at - from_a)) : Item::padding();
    }
#pragma unroll
    for (int k = 0; k < kItems; ++k) tile[k * kThreads + thread] = items[k];
    sync_block();
    RunPair<Item, int>{tile, from_a, count - from_a}.merge(lesser(thread * kItems, count), items);
    sync_block();
    write_blocked(items, tile);
    sync_block();

    write([&](int k) {
      const int at = k * kThreads + thread;
      return Placed{tile[at], row, first + at, at < count};
    });
  }

 private:
  // A record, and where it belongs.
  struct Placed {
    Item item;
    i64 row, rank;
    bool valid;
  };

  i64 inner() const { return Config::kStrided ? args_.inner : 1; }

  i64 row_start(i64 row) const { return row / inner() * args_.n * inner() + row % inner(); }

  // Writes this thread's records `placed(0)` to `placed(kItems - 1)`, to scratch or as results.
  template <class Source>
  void write(Source placed) const {
    if (args_.target) {
#pragma unroll
      for (int k = 0; k < kItems; ++k) {
        const Placed p = placed(k);
        if (p.valid) args_.target[p.row * args_.n + p.rank] = p.item;
      }
      return;
    }
    // A thread's strided results are all in one row, which saves a division for each.
    const i64 strided_start = Config::kStrided ? row_start(placed(0).row) : 0;
    const auto offset = [&](const Placed& p, i64 position) {
      return (Config::kStrided ? strided_start : p.row * args_.n) + position * inner();
    };
    const auto scatter = [&](auto* out, auto value_of) {
      // All reads come first, so that they overlap.
      decltype(value_of(placed(0))) values[kItems] = {};
#pragma unroll
      for (int k = 0; k < kItems; ++k) {
        if (const Placed p = placed(k); p.valid) values[k] = value_of(p);
      }
#pragma unroll
      for (int k = 0; k < kItems; ++k) {
        const Placed p = placed(k);
        if (p.valid) out[offset(p, Config::kFlipped ? args_.n - 1 - p.rank : p.rank)] = values[k];
      }
    };
    if constexpr (Config::kWritesIndices) {
      using Index = typename Config::Index;
      scatter(args_.indices, [](const Placed& p) { return Index(p.item.position()); });
    }
    for_each_payload(typename Config::Payloads{}, [&](const auto* in, auto* out) {
      scatter(out, [&](const Placed& p) { return in[offset(p, p.item.position())]; });
    });
  }

  template <int... kBytes, class Action>
  void for_each_payload(PayloadSizes<kBytes...>, Action action) const {
    [[maybe_unused]] const auto* payload = args_.payloads;
    ((action(static_cast<const Chunk<kBytes>*>(payload->in),
             static_cast<Chunk<kBytes>*>(payload->out)),
      ++payload),
     ...);
  }

  const SortArguments<Config>& args_;
};

}  // namespace jax_scan
