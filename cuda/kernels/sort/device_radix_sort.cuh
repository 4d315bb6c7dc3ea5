// A radix sort of long contiguous rows, after Onesweep (Adinets and Merrill, 2022).
//
// `count_digits` reads the keys once, for each row's histogram of every digit. Then `move_by_digit`
// runs once a digit, from the lowest up, and moves the columns: the keys, the payloads, and last
// the items' positions, which the first pass makes up. A row skips the digits that all its keys
// share, so each row counts its own passes: the first reads the inputs, the last writes the
// results, and those between alternate between two buffers.
//
// What limits a pass is its many short writes. With kPaired, two columns of 4 bytes are interleaved
// in shared memory and in the first column's buffers, which halves their number.
//
// Config names the types (Keys, Columns, Position, Index, Count), the variant (kFlipped,
// kWritesIndices) and the fields of RadixTuning.
#pragma once

#include "core/tile_io.cuh"
#include "sort/digit_chain.cuh"
#include "sort/sort_keys.cuh"

namespace jax_scan {

template <class Config>
struct RadixSortArguments {
  using Count = typename Config::Count;
  i64 rows, n;
  i64 pieces, piece_size;  // how this kernel splits a row among blocks
  i64 digit;
  // These start zeroed, but for the second half of `slots`.
  u32* varying;       // [rows]: a bit for each digit that differs within the row
  Count* histograms;  // [rows, digits, kRadix]
  Count* slots;       // [2, rows, pieces, kRadix]: a pass uses one half, and clears the other
  struct {
    void* input;
    void* buffers[2];
    void* result;
    i64 last_use;  // the highest digit that needs the column; past all of them for a result
  } columns[Config::Columns::kCount];
};

template <class Config>
class DeviceRadixSort {
  using Keys = typename Config::Keys;
  using Columns = typename Config::Columns;
  using Count = typename Config::Count;
  using Position = typename Config::Position;
  static constexpr int kThreads = Config::kThreads, kItems = Config::kItems;
  static constexpr int kTile = kThreads * kItems, kDigits = Keys::kDigits;
  static_assert(kThreads >= kRadix && kTile <= 1 << 16 && kDigits <= 32);
  static constexpr bool kPaired = Config::kPaired;
  static constexpr int kStride = kPaired ? 2 : 1;  // of a staged column
  using Pair = Chunk<8>;
  using Sort = DigitSort<kThreads, kItems>;
  template <class T>
  using Stage = Slab<T, kThreads, 1, kTile, false>;

  struct Storage {
    alignas(kLineBytes) char stages[kTile * Columns::kBytes + kLineBytes * Columns::kCount];
    u32 order[kTile];  // for each slot, its item's digit above its place in the stages
    typename Sort::Storage sort;
    Count shifts[kRadix];  // from a digit's slots in the tile to its steps in the row
    typename DigitScan<Count, kThreads>::Storage scan;
  };
  static_assert(sizeof(Storage) <= Config::kSharedBytes);

  // This is what one block does in one pass.
  struct Pass {
    i64 row_start, first;
    int size;
    int done, left;  // the row's passes before and after this one
  };

 public:
  explicit DeviceRadixSort(const RadixSortArguments<Config>& arguments)
      : args_(arguments),
        row_(block_index() / u32(arguments.pieces)),
        piece_(block_index() % u32(arguments.pieces)) {}

  void count_digits() const {
    constexpr int kCounters = Config::kCountThreads, kBatch = Config::kCountItems;
    u32* counts = shared_storage<u32[kDigits * kRadix]>();
    const int thread = thread_index();
    for (int i = thread; i < kDigits * kRadix; i += kCounters) counts[i] = 0;
    sync_block();

    const i64 first = piece_ * args_.piece_size;
    const int size = lesser(args_.piece_size, args_.n - first);
    u32 varying = 0;
    Keys::for_each([&](auto key, int index, int lowest) {
      using T = typename decltype(key)::Type;
      const T* row = static_cast<const T*>(args_.columns[index].input) + row_ * args_.n;
      const T sample = row[0];
      const auto count = [&](T value) {
#pragma unroll
        for (int digit = 0; digit < key.kBytes; ++digit) {
          atomic_add(counts + (lowest + digit) * kRadix + u8(key.digits(value, digit)), 1u);
        }
      };
      int at = thread;
#pragma unroll 1
      for (; at + (kBatch - 1) * kCounters < size; at += kBatch * kCounters) {
        T values[kBatch];
#pragma unroll
        for (int k = 0; k < kBatch; ++k) values[k] = (row + first + at)[k * kCounters];
#pragma unroll
        for (const T value : values) count(value);
      }
#pragma unroll 1
      for (; at < size; at += kCounters) count(row[first + at]);
      sync_block();
      if (thread < key.kBytes) {
        const u32 alike = counts[(lowest + thread) * kRadix + u8(key.digits(sample, thread))];
        varying |= u32(alike != size) << (lowest + thread);
      }
    });

    if (varying) atomic_or(args_.varying + row_, varying);
    for (int i = thread; i < kDigits * kRadix; i += kCounters) {
      if (counts[i]) atomic_add(histogram(0) + i, Count(counts[i]));
    }
  }

  void move_by_digit() const {
    const int digit = args_.digit, thread = thread_index();
    const u32 varying = greater(args_.varying[row_], 1u);  // equal keys still take one pass
    if (!(varying >> digit & 1)) return;
    const i64 first = i64(piece_) * kTile;
    const Pass pass{row_ * args_.n, first, int(lesser<i64>(kTile, args_.n - first)),
                    count_ones(varying & ((1u << digit) - 1)), count_ones(varying >> digit) - 1};
    Storage& storage = shared_storage<Storage>();
    load(pass);

    const i64 half = args_.rows * args_.pieces * kRadix;
    Count* slot = args_.slots + i64(block_index()) * kRadix + thread;
    const DigitChain<Count, Config::kWindow> chain(slot + pass.done % 2 * half, piece_);
    const bool has_digit = thread < kRadix;
    if (has_digit && pass.left > 0) slot[(pass.done + 1) % 2 * half] = 0;
    Count start = 0;
    if (piece_ == 0) {
      const Count total = has_digit ? histogram(digit)[thread] : 0;
      start = DigitScan<Count, kThreads>::before(total, storage.scan);
    }
    wait_for_copies();
    sync_block();

    // A second round, should the first come out unstable, overwrites the very same steps.
#pragma unroll 1
    for (bool again = false;; again = true) {
      u32 digits[kItems], slots[kItems];
      read_digits(pass, digits);
#pragma unroll
      for (int k = 0; k < kItems; ++k) slots[k] = digits[k];
      const Sort sorter(storage.sort, pass.size);
      const auto tally = sorter.count(slots);
      if (has_digit && !again)
        piece_ == 0 ? chain.close(start + tally.count) : chain.open(tally.count);

      sorter.rank(slots, again);
#pragma unroll
      for (int k = 0; k < kItems; ++k) {
        if (sorter.holds(k)) storage.order[slots[k]] = digits[k] << 16 | Sort::item(k);
      }

      if (has_digit && !again) {
        if (piece_ > 0) {
          start = chain.look_back();
          chain.close(start + tally.count);
        }
        storage.shifts[thread] =
            flips(pass) ? args_.n - 1 - (start - tally.start) : start - tally.start;
      }
      sync_block();
      const bool stable = store(pass);
      if (again || !sync_block_any(!stable)) return;
    }
  }

 private:
  Count* histogram(int digit) const {
    return args_.histograms + (i64(row_) * kDigits + digit) * kRadix;
  }

  static bool flips(const Pass& pass) { return Config::kFlipped && pass.left == 0; }
  static constexpr bool is_position(int column) {
    return Config::kWritesIndices && column == Columns::kCount - 1;
  }

  // Returns where to stage the `size` items of a column that start at `offset` in its array.
  template <class T>
  static Stage<T> stage(int column, i64 offset, int size) {
    char* memory = shared_storage<Storage>().stages;
    Columns::for_each([&](auto element, int index) {
      if (index < column) memory += sizeof(typename Stage<decltype(element)>::Storage);
    });
    return {*reinterpret_cast<typename Stage<T>::Storage*>(memory),
            {1, 0, 1},
            {0, offset, 0, 1, size, 1}};
  }
  template <class T>
  static T* staged(int column, const Pass& pass) {
    const i64 offset = pass.row_start + pass.first;
    if constexpr (kPaired) {
      return reinterpret_cast<T*>(stage<Pair>(0, offset, pass.size).placement().origin) + column;
    }
    return stage<T>(column, offset, pass.size).placement().origin;
  }

  // Returns where a column lies between passes. If its first buffer is its result it must end
  // there. If that is its input, for want of a result, it must start there.
  void* array(int index, int done, int left) const {
    const auto& column = args_.columns[index];
    if (done == 0 || left == 0) return done == 0 ? column.input : column.result;
    return (column.result ? left : done) % 2 ? column.buffers[1] : column.buffers[0];
  }
  void* target(int index, const Pass& pass) const { return array(index, pass.done + 1, pass.left); }

  // It also fetches a later tile into L2, to keep memory busy while blocks rank.
  template <class T>
  void load_column(int index, const Pass& pass) const {
    const i64 offset = pass.row_start + pass.first, later = offset + i64(Config::kPrefetch) * kTile;
    const T* source = static_cast<const T*>(array(index, pass.done, pass.left + 1));
    if constexpr (kPaired && !kSame<T, Pair>) {
      T* shared = staged<T>(index, pass) + kStride * thread_index();
#pragma unroll
      for (int at = 0; at < kTile; at += kThreads) {
        if (at < pass.size - thread_index())
          copy_async(shared + kStride * at, source + offset + thread_index() + at);
      }
    } else {
      load_stage(stage<T>(index, offset, pass.size), source);
    }
    if (Config::kPrefetch > 0 && later + kTile <= args_.rows * args_.n) {
      stage<T>(index, later, kTile).prefetch_into_l2(source);
    }
  }

  void load(const Pass& pass) const {
    if (kPaired && pass.done > 0) return load_column<Pair>(0, pass);
    Columns::for_each([&](auto element, int index) {
      if (is_position(index) && pass.done == 0) {
        Position* positions = staged<Position>(index, pass) + kStride * thread_index();
#pragma unroll
        for (int at = 0; at < kTile; at += kThreads)
          positions[kStride * at] = pass.first + thread_index() + at;
      } else if (args_.digit <= args_.columns[index].last_use) {
        load_column<decltype(element)>(index, pass);
      }
    });
  }

  void read_digits(const Pass& pass, u32 (&digits)[kItems]) const {
    Keys::with_digit(args_.digit, [&](auto key, int index, int own) {
      const auto* keys = staged<typename decltype(key)::Type>(index, pass);
#pragma unroll
      for (int k = 0; k < kItems; ++k)
        digits[k] = u8(key.digits(keys[kStride * Sort::item(k)], own));
    });
  }

  // Thread t writes slots k * kThreads + t, and says whether they are in their stable order. Past
  // the end of a short tile it writes the last slot again, which costs less than a branch.
  bool store(const Pass& pass) const {
    const Storage& storage = shared_storage<Storage>();
    bool stable = true;
    u32 places[kItems];
    Position steps[kItems];
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      const int slot = lesser(k * kThreads + thread_index(), pass.size - 1);
      const u32 word = storage.order[slot];
      stable &= storage.order[greater(slot - 1, 0)] <= word;
      places[k] = u16(word);
      steps[k] = storage.shifts[word >> 16] + (flips(pass) ? -slot : slot);
    }

    const auto write = [&](auto* out, const auto* values, int stride) {
      out += pass.row_start;
#pragma unroll
      for (int k = 0; k < kItems; ++k) out[steps[k]] = values[stride * places[k]];
    };
    if (kPaired && pass.left > 0) {
      write(static_cast<Pair*>(target(0, pass)), staged<Pair>(0, pass), 1);
      return stable;
    }
    Columns::for_each([&](auto element, int index) {
      if ((pass.left == 0 ? kDigits : args_.digit + 1) > args_.columns[index].last_use) return;
      using T = decltype(element);
      using Index = typename Config::Index;
      if (sizeof(Index) > sizeof(Position) && is_position(index) && pass.left == 0) {
        write(static_cast<Index*>(target(index, pass)), staged<Position>(index, pass), kStride);
      } else {
        write(static_cast<T*>(target(index, pass)), staged<T>(index, pass), kStride);
      }
    });
    return stable;
  }

  const RadixSortArguments<Config>& args_;
  const u32 row_, piece_;
};

}  // namespace jax_scan
