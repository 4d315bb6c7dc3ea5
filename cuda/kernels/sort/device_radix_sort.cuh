// A radix sort of long contiguous rows, after Onesweep (Adinets and Merrill, 2022).
//
// `count_digits` reads the keys once, for each row's histogram of every digit. Then `move_by_digit`
// runs once a digit, from the lowest up, and moves the columns: the keys, the payloads, and last
// the items' positions, which the first pass makes up. A row skips the digits that all its keys
// share, so each row counts its own passes: the first reads the inputs, the last writes the
// results, and those between alternate between two buffers.
//
// A pass is limited by shared memory and by its many short writes. So items go from registers to
// their slots in shared memory in one move. With kPaired, two columns of 4 bytes are interleaved in
// the first column's buffers, which halves the writes.
//
// Config names the types (Keys, Columns, Position, Index, Count), the variant (kFlipped,
// kWritesIndices) and the fields of RadixTuning.
#pragma once

#include "sort/digit_chain.cuh"
#include "sort/radix_item.cuh"

namespace jax_scan {

template <class Config>
struct RadixSortArguments {
  using Count = typename Config::Count;
  i64 rows, n;
  i64 pieces, piece_size;  // how this kernel splits a row among blocks
  i64 digit;
  i64 ahead;  // how many tiles ahead a block fetches into L2, or 0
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
  static constexpr int kStored = Config::kStored;  // the items that a thread writes at a time
  using Pair = Chunk<8>;
  using Item = RadixItem<Config>;
  using Sort = DigitSort<kRadix, kItems>;

  struct Storage {
    typename Item::template Shelf<kTile> shelf;
    DigitCounters counters[kThreads / kWarp];
    Count shifts[kRadix];  // from a digit's slots in the tile to its steps in the row
    BlockSum<Count> row_sum;
    BlockSum<u32> sum;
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

  // Each counter has kCountCopies side by side. With 32, no two threads of a warp share a bank.
  void count_digits() const {
    constexpr int kCounters = Config::kCountThreads, kBatch = Config::kCountItems;
    constexpr int kCopies = Config::kCountCopies;
    auto& counts = shared_storage<u32[kDigits * kRadix][kCopies]>();
    const int thread = thread_index();
#pragma unroll 1
    for (int i = thread; i < sizeof(counts) / 16; i += kCounters) {
      reinterpret_cast<Chunk<16>*>(counts)[i] = {};
    }
    sync_block();

    const i64 first = piece_ * args_.piece_size;
    const int size = lesser(args_.piece_size, args_.n - first);
    Keys::for_each([&](auto key, int index, int lowest) {
      using T = typename decltype(key)::Type;
      const T* row = static_cast<const T*>(args_.columns[index].input) + row_ * args_.n;
      const auto count = [&](T value) {
#pragma unroll
        for (int digit = 0; digit < key.kBytes; ++digit) {
          u32* const own = &counts[(lowest + digit) * kRadix][thread % kCopies];
          atomic_add(own + kCopies * byte_of(key.digits(value, digit & ~3), digit % 4), 1u);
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
    });
    sync_block();

    // A digit varies unless every block finds only the value that the row's first key has.
#pragma unroll 1
    for (int i = thread; i < kDigits * kRadix; i += kCounters) {
      u32 count = 0;
#pragma unroll 4
      for (int copy = 0; copy < kCopies; ++copy) count += counts[i][(i + copy) % kCopies];
      if (count) atomic_add(histogram(0) + i, Count(count));
      if (i % kRadix == first_digit(i / kRadix) && count != size) {
        atomic_or(args_.varying + row_, 1u << i / kRadix);
      }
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
    const Sort sorter(storage.counters, storage.sum, kThreads / kWarp, pass.size);

    const i64 half = args_.rows * args_.pieces * kRadix;
    Count* slot = args_.slots + i64(block_index()) * kRadix + thread;
    const DigitChain<Count, Config::kWindow> chain(slot + pass.done % 2 * half, piece_);
    const bool has_digit = thread < kRadix;
    if (has_digit && pass.left > 0) slot[(pass.done + 1) % 2 * half] = 0;
    Count start = has_digit && piece_ == 0 ? histogram(digit)[thread] : 0;

    // A second round, should the first come out unstable, overwrites the very same steps.
#pragma unroll 1
    for (bool again = false;; again = true) {
      Item items[kItems];
      const int first_item = pin(Sort::item(0));
      load(pass, first_item, items);
      if (piece_ == 0 && !again) start = storage.row_sum.before(start);
      u32 digits[(kItems + 3) / 4] = {};
      const bool has_twins = read_digits(items, digits);
      if (pass.size < kTile) pad(digits, (pass.size - first_item + kWarp - 1) >> 5);
      // Unpacking a digit at each use spares the registers that would hold it.
      const auto digit_of = [&](int k) { return byte_of(pin(digits[k / 4]), k % 4); };
      const auto tally = sorter.count(digit_of);
      if (has_digit && !again)
        piece_ == 0 ? chain.close(start + tally.count) : chain.open(tally.count);

      sorter.rank(digit_of, again || has_twins, [&](int k, u32 slot) {
        storage.shelf.put(slot, items[k].marked(digit_of(k), first_item + k * kWarp));
      });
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

  u8 first_digit(int digit) const {
    u8 found = 0;
    Keys::with_digit(digit, [&](auto key, int index, int own) {
      using T = typename decltype(key)::Type;
      found = key.digits(static_cast<const T*>(args_.columns[index].input)[row_ * args_.n], own);
    });
    return found;
  }

  static bool flips(const Pass& pass) { return Config::kFlipped && pass.left == 0; }
  static constexpr bool is_position(int column) {
    return Config::kWritesIndices && column == Columns::kCount - 1;
  }

  // Returns where a column lies between passes. If its first buffer is its result it must end
  // there. If that is its input, for want of a result, it must start there.
  void* array(int index, int done, int left) const {
    const auto& column = args_.columns[index];
    if (done == 0 || left == 0) return done == 0 ? column.input : column.result;
    return (column.result ? left : done) % 2 ? column.buffers[1] : column.buffers[0];
  }

  // Padding repeats the tile's last item. This also fetches a later tile into L2, to keep memory
  // busy while blocks rank.
  template <class T>
  void load_column(int index, const Pass& pass, int first_item, Item (&items)[kItems]) const {
    const i64 offset = pass.row_start + pass.first, later = offset + args_.ahead * kTile;
    const T* source = static_cast<const T*>(array(index, pass.done, pass.left + 1));
    const T* tile = pin_global(source + offset);
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      items[k].set(index, tile[lesser<u32>(first_item + k * kWarp, pass.size - 1)]);
    }
    if (thread_index() == kThreads - 1 && later > offset && later + kTile <= args_.rows * args_.n) {
      prefetch_range(source + (later & -i64(16 / sizeof(T))), kTile * sizeof(T));
    }
  }

  void load(const Pass& pass, int first_item, Item (&items)[kItems]) const {
    if constexpr (kPaired) {
      if (pass.done > 0) return load_column<Pair>(0, pass, first_item, items);
    }
    Columns::for_each([&](auto element, int index) {
      using T = decltype(element);
      if (is_position(index) && (kPaired || pass.done == 0)) {
        const Position first = pass.first + first_item;
#pragma unroll
        for (int k = 0; k < kItems; ++k) {
          items[k].set(index, bit_cast<Chunk<sizeof(Position)>>(Position(first + k * kWarp)));
        }
      } else if (Keys::kCount == 1 || args_.digit <= args_.columns[index].last_use) {
        load_column<T>(index, pass, first_item, items);
      }
    });
  }

  // Packs the items' digits, four to a word. Says whether the warp has a bare key that may tie with
  // one of other bits, whose order no mark would show.
  bool read_digits(const Item (&items)[kItems], u32 (&digits)[(kItems + 3) / 4]) const {
    bool has_twins = false;
    Keys::with_digit(args_.digit, [&](auto key, int index, int own) {
#pragma unroll
      for (int k = 0; k < kItems; ++k) {
        const auto value = items[k].key(key, index);
        digits[k / 4] = with_byte(digits[k / 4], k % 4, key.digits(value, own));
        if constexpr (Item::kIsBare) has_twins |= is_twin(value);
      }
    });
    return Item::kIsBare && ballot(has_twins);
  }

  // Gives the greatest digit to all but a thread's first `held` items.
  static void pad(u32 (&digits)[(kItems + 3) / 4], int held) {
#pragma unroll
    for (u32& word : digits) {
      if (held < 4) word |= ~0u << 8 * greater(held, 0);
      held -= 4;
    }
  }

  // Each warp writes a stretch of the slots, and says whether their marks rise. Past the end of a
  // short tile it writes the last slot again, which costs less than a branch.
  bool store(const Pass& pass) const {
    const Storage& storage = shared_storage<Storage>();
    void* targets[Columns::kCount];
    Columns::for_each([&](auto element, int index) {
      const bool is_used =
          (pass.left == 0 ? kDigits : args_.digit + 1) <= args_.columns[index].last_use;
      const int size = kPaired && pass.left > 0               ? sizeof(Pair)
                       : is_position(index) && pass.left == 0 ? sizeof(typename Config::Index)
                                                              : sizeof(element);
      char* const start = static_cast<char*>(array(index, pass.done + 1, pass.left));
      targets[index] = is_used ? start + pass.row_start * size : nullptr;
    });

    const int warp_lane = thread_index() % kWarp, first = warp_index() * (kWarp * kItems);
    const int end = lesser(first + kItems * kWarp, pass.size), direction = flips(pass) ? -1 : 1;
    auto last = storage.shelf.get(greater(lesser(first, end) - 1, 0)).mark(args_.digit);
    bool stable = true;
#pragma unroll 1
    for (int done = first; done < end; done += kStored * kWarp) {
      Item items[kStored];
      Position steps[kStored];
#pragma unroll
      for (int i = 0; i < kStored; ++i) {
        const int slot = lesser(done + i * kWarp + warp_lane, end - 1);
        items[i] = storage.shelf.get(slot);
        const auto mark = items[i].mark(args_.digit);
        steps[i] = storage.shifts[mark >> (8 * sizeof(mark) - 8)] + direction * slot;
        // Each thread gets the mark before its own, the first from the last thread's turn before.
        if (warp_lane < kWarp - 1) last = mark;
        stable &= shuffle(last, warp_lane - 1) <= mark;
        last = mark;
      }
      write(pass, targets, items, steps);
    }
    return stable;
  }

  static void write(const Pass& pass, void* const (&targets)[Columns::kCount],
                    const Item (&items)[kStored], const Position (&steps)[kStored]) {
    const auto each = [&](int index, auto value_of) {
      auto* const out = pin_global(static_cast<decltype(value_of(items[0]))*>(targets[index]));
#pragma unroll
      for (int i = 0; i < kStored; ++i) out[steps[i]] = value_of(items[i]);
    };
    if constexpr (kPaired) {
      if (pass.left > 0) return each(0, [](const Item& x) { return x.template get<Pair>(0); });
    }
    Columns::for_each([&](auto element, int index) {
      using Index = typename Config::Index;
      if (Columns::kCount > 1 && !targets[index]) return;
      if (sizeof(Index) > sizeof(Position) && is_position(index) && pass.left == 0) {
        each(index, [&](const Item& x) { return Index(x.template get<Chunk<4>>(index).units[0]); });
      } else {
        each(index, [&](const Item& x) { return x.template get<decltype(element)>(index); });
      }
    });
  }

  const RadixSortArguments<Config>& args_;
  const u32 row_, piece_;
};

}  // namespace jax_scan
