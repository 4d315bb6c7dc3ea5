// Top-k of rows of any length, through a tree of maxima.
//
// Level 0 is a row itself. Each item of a higher level is the greatest of kGroup adjacent ones of
// the level below. The best k items of a level lie in the groups of the best k above, since k items
// precede any other group's. That holds for ties too, as earlier groups hold earlier items.
//
// `reduce` builds one level at a time, with the whole GPU. Then `select` gives each row a block,
// which goes down the tree, and at each level holds a bounded number of items, whatever the values.
// A row that fits in the block has no tree.
//
// Config has what top_k_arrays.cuh names, and the fields of TreeTopKTuning.
#pragma once

#include "core/tile_io.cuh"
#include "select/block_select.cuh"
#include "select/top_k_arrays.cuh"
#include "sort/block_sort.cuh"

namespace jax_scan {

template <class Config>
struct TreeTopKArguments {
  TopKArrays<Config> arrays;
  i64 level;                                // the highest that the kernel reads
  i64 pieces;                               // the blocks that reduce a row
  typename TopKArrays<Config>::Bits* tree;  // [rows, pitch]: the levels from 1, back to back
  i64 pitch;
};

template <class Config>
class DeviceTreeTopK {
  using Arrays = TopKArrays<Config>;
  using Bits = typename Arrays::Bits;
  using Item = typename Arrays::Item;
  using Rank = Either<sizeof(Bits) == 8, u64, u32>;
  static constexpr Rank kWorst = Bits(~Bits(0));
  static constexpr int kGroup = Config::kGroup, kGroupBits = floor_log2(kGroup);
  static constexpr bool kHasTree = kGroup > 1;

  static constexpr int kThreads = Config::kThreads, kItems = Config::kItems;
  static constexpr int kSorters = Config::kSorters, kSortItems = Config::kSortItems;
  static constexpr int kSorted = kSorters * kSortItems;
  static constexpr int kGroups = kHasTree ? kThreads * kItems / kGroup : 0;
  static_assert(kThreads % kGroup == 0);
  static_assert(Config::kK <= kSorted && (!kHasTree || Config::kK <= kGroups));
  using Select = BlockSelect<Rank, kThreads, kItems, Config::kK>;

  struct Storage {
    typename Select::Storage select;
    u32 counts[2];
    union {
      u32 chosen[2][greater(kGroups, kSorted)];  // positions in a level, by its parity
      alignas(16) Item records[kSorted];
    };
  };
  static_assert(sizeof(Storage) <= Config::kSharedBytes);

 public:
  explicit DeviceTreeTopK(const TreeTopKArguments<Config>& arguments)
      : args_(arguments), arrays_(arguments.arrays) {}

  // Builds the next level from a contiguous one.
  void reduce() const {
    constexpr int kReducers = Config::kReduceThreads, kTile = kReducers * Config::kReduceItems;
    constexpr int kStretch = lesser(kGroup, Config::kReduceItems);  // of a group, for one thread
    static_assert(kGroup <= kWarp * kStretch);
    using Stage = Slab<Bits, kReducers, 1, kTile, false>;

    const u32 row = block_index() / u32(args_.pieces);
    const u32 first = block_index() % u32(args_.pieces) * kTile;
    const int level = args_.level, size = lesser<u32>(kTile, length(level) - first);
    const i64 start = level ? level_start(row, level) : row * arrays_.n;
    const Stage stage(shared_storage<typename Stage::Storage>(), {1, 0, 1},
                      {0, start + first, 0, 1, size, 1});
    load_stage(stage, level ? args_.tree : arrays_.x);
    Bits* maxima = args_.tree + level_start(row, level + 1) + first / kGroup;
    wait_for_copies();
    sync_block();

    // Threads whose stretches start in one bank go through them in different orders.
    const int warp_lane = thread_index() % kWarp;
    const int twist =
        warp_lane * kStretch * sizeof(Bits) / kLineBytes * greater<int>(4 / sizeof(Bits), 1);
    const Bits* items = stage.placement().origin;
#pragma unroll 1
    for (int at = thread_index() * kStretch; at < kTile; at += kReducers * kStretch) {
      Rank best = kWorst;
#pragma unroll
      for (int i = 0; i < kStretch; ++i) {
        const Bits bits = items[lesser(at + (i ^ twist % kStretch), size - 1)];
        best = lesser<Rank>(best, Arrays::swap_rank(bits));
      }
#pragma unroll
      for (int gap = 1; gap < kGroup / kStretch; gap *= 2)
        best = lesser(best, shuffle(best, warp_lane ^ gap));
      if (at % kGroup == 0 && at < size) maxima[at / kGroup] = Arrays::swap_rank(best);
    }
  }

  // Builds level 1 from strided rows. Adjacent threads take one group each of adjacent rows.
  void reduce_columns() const {
    const i64 number = i64(block_index()) * Config::kReduceThreads + thread_index();
    const i64 line = number / arrays_.inner, slice = line / length(1);
    const i64 row = slice * arrays_.inner + (number - line * arrays_.inner);
    if (row >= arrays_.rows) return;
    const u32 group = line - slice * length(1), last = arrays_.n - 1;
    const Bits* x = arrays_.x + row + slice * last * arrays_.inner;
    Rank best = kWorst;
#pragma unroll 16
    for (u32 i = 0; i < kGroup; ++i) {
      const Bits bits = x[lesser(group * kGroup + i, last) * arrays_.inner];
      best = lesser<Rank>(best, Arrays::swap_rank(bits));
    }
    args_.tree[level_start(row, 1) + group] = Arrays::swap_rank(best);
  }

  void select() const {
    Storage& storage = shared_storage<Storage>();
    const int top = kHasTree ? args_.level : 0, thread = thread_index();
    if constexpr (kHasTree) {  // the top level is read whole
      for (int i = thread; i < kGroups; i += kThreads) storage.chosen[~top & 1][i] = i;
      if (thread == 0) storage.counts[~top & 1] = kGroups;
      sync_block();
    }
    const Bits* x = arrays_.x + arrays_.start(block_index(), arrays_.n);
#pragma unroll 1
    for (int level = top; level >= 0; --level) {
      const bool is_tree = kHasTree && level > 0;
      choose(level, is_tree ? args_.tree + level_start(block_index(), level) : x,
             is_tree ? 1 : arrays_.stride());
    }

    // Each sorter takes some of the chosen items.
    Item items[kSortItems];
    const u32 count = storage.counts[0];
#pragma unroll
    for (int k = 0; k < kSortItems; ++k) {
      const u32 slot = k * kSorters + thread;
      items[k] = Item::padding();
      if (thread < kSorters && slot < count) {
        const u32 position = storage.chosen[0][slot];
        items[k] = Arrays::item(x[position * arrays_.stride()], position);
      }
    }
    sync_block();  // the records overwrite the positions
    const i64 start = arrays_.start(block_index(), Config::kK);
    if constexpr (Config::kCountsPlaces) {
      write_by_counting(items, count, start);
    } else {
      team_sort<kSorters>(items, storage.records, thread, thread < kSorters);
      sync_block();
#pragma unroll 1
      for (int place = thread; place < Config::kK; place += kThreads) {
        arrays_.write(start, place, storage.records[place]);
      }
    }
  }

 private:
  u32 length(int level) const { return ((arrays_.n - 1) >> level * kGroupBits) + 1; }

  i64 level_start(i64 row, int level) const {
    u32 offset = 0;
#pragma unroll 1
    for (int below = 1; below < level; ++below) offset += length(below);
    return row * args_.pitch + offset;
  }

  // Lists the positions of a level's best items, in any order, from the list of the level above.
  void choose(int level, const Bits* items, i64 stride) const {
    Storage& storage = shared_storage<Storage>();
    const u32 n = length(level), thread = thread_index();
    // Slot k * kThreads + thread is an item of the group that lies so far down the list.
    const u32* groups = pin_shared(storage.chosen[~level & 1] + thread / kGroup);
    const int listed = kHasTree ? storage.counts[~level & 1] - thread / kGroup : 0;
    const auto is_listed = [&](int k) { return !kHasTree || k * (kThreads / kGroup) < listed; };
    const auto position_if_listed = [&](int k) -> u32 {
      if constexpr (!kHasTree) return k * kThreads + thread;
      return groups[k * (kThreads / kGroup)] * kGroup + thread % kGroup;
    };
    const auto position_of = [&](int k) { return is_listed(k) ? position_if_listed(k) : ~0u; };

    Bits bits[kItems];
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      const u32 position = position_if_listed(k);
      bits[k] =
          is_listed(k) & (position < n) ? items[position * stride] : Arrays::swap_rank(kWorst);
    }
    Rank ranks[kItems];
#pragma unroll
    for (int k = 0; k < kItems; ++k) ranks[k] = Arrays::swap_rank(bits[k]);
    if (thread_index() == 0) storage.counts[level & 1] = 0;
    u32 mine =
        Select(storage.select).choose(ranks, kWorst, position_of, n - 1, level ? kGroups : kSorted);

    const u32 through = sum_through_warp_lane<u32>(count_ones(mine));
    u32 slot = 0;
    if (thread_index() % kWarp == kWarp - 1)
      slot = atomic_add(storage.counts + (level & 1), through);
    slot = shuffle_word(slot, kWarp - 1) + through;
    while (mine) {
      const int k = bit_width(mine) - 1;
      mine ^= 1u << k;
      storage.chosen[level & 1][--slot] = position_if_listed(k);
    }
    sync_block();
  }

  // An item's place is the number of lesser ones. For a short list that takes less than sorting.
  void write_by_counting(const Item (&items)[kSortItems], u32 count, i64 start) const {
    constexpr int kBatch = 8;
    static_assert(kSorted % kBatch == 0);
    Item* records = shared_storage<Storage>().records;
#pragma unroll
    for (int k = 0; k < kSortItems; ++k) {
      if (thread_index() < kSorters) records[k * kSorters + thread_index()] = items[k];
    }
    sync_block();
    if (thread_index() >= lesser<u32>(kSorters, count)) return;
    u32 places[kSortItems] = {};
#pragma unroll 1
    for (u32 first = 0; first < count; first += kBatch) {
#pragma unroll
      for (int i = 0; i < kBatch * kSortItems; ++i) {
        places[i % kSortItems] += records[first + i / kSortItems] < items[i % kSortItems];
      }
    }
#pragma unroll
    for (int k = 0; k < kSortItems; ++k) {
      const bool is_real = k * kSorters + thread_index() < count;
      if (is_real && places[k] < Config::kK) arrays_.write(start, places[k], items[k]);
    }
  }

  const TreeTopKArguments<Config>& args_;
  const Arrays& arrays_;
};

}  // namespace jax_scan
