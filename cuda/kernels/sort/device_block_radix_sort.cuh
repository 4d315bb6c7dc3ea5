// A radix sort of mid-sized rows, each within one block, from the lowest digit up. The block has
// as many warps as its row needs, so one kernel serves many lengths.
//
// The keys stay where they were staged. What moves is one word per item: its position, below two
// digits that are fetched from its keys every other pass.
//
// With kCells, the block first tries bin_sort.cuh, which takes one pass.
//
// Config has what sort_tile.cuh names, and the fields of BlockRadixTuning but `threads`.
#pragma once

#include "sort/bin_sort.cuh"
#include "sort/digit_sort.cuh"
#include "sort/sort_record.cuh"
#include "sort/sort_tile.cuh"

namespace jax_scan {

template <class Config>
using BlockRadixSortArguments = SortArrays<Config>;

template <class Config>
class DeviceBlockRadixSort {
  using Keys = typename Config::Keys;
  static constexpr int kItems = Config::kItems;
  using Sort = DigitSort<Config::kOwners, kItems>;
  using Bins = BinSort<Config::kOwners, greater(Config::kCells, kRadix), kItems>;

  // Shared memory starts with a header. Then come the warps' counters, which give way to the sorted
  // positions. The rest holds the words and the keys, or the bins' records, and later each payload.
  using Header = Either<(Config::kCells > 0), typename Bins::Header, BlockSum<u32>>;
  static constexpr int kSortedBytes = greater<int>(sizeof(DigitCounters) / kWarp, 2 * kItems);
  static_assert(sizeof(Header) + 8 * Bins::kSpareRecords <= Config::kFixedBytes);
  static_assert(kSortedBytes + kItems * (4 + Keys::kDigits) <= Config::kThreadBytes);

 public:
  explicit DeviceBlockRadixSort(const SortArrays<Config>& arrays)
      : arrays_(arrays),
        n_(arrays.n),
        inner_(Config::kStrided ? arrays.inner : 1),
        start_(row_start(block_index(), arrays.n, inner_)),
        sorted_(reinterpret_cast<u16*>(&shared_storage<Header>() + 1)),
        words_(reinterpret_cast<u32*>(sorted_ + block_size() * (kSortedBytes / 2))) {}

  void sort_rows() const {
    if (!sort_by_bins()) sort_by_digits();
    if constexpr (Config::kWritesIndices) write(arrays_.indices, [](int source) { return source; });
    Config::Payloads::for_each([&](auto element, int index) {
      auto* const staged = reinterpret_cast<decltype(element)*>(words_);
      if (index > 0) sync_block();
      stage(arrays_.payloads[index].in, staged);
      sync_block();
      write(static_cast<decltype(element)*>(arrays_.payloads[index].out),
            [&](int source) { return staged[source]; });
    });
  }

 private:
  // Padding repeats the last item.
  template <class T>
  void read(const void* array, T (&values)[kItems]) const {
    const T* const row = static_cast<const T*>(array) + start_;
    const int first = pin(Sort::item(0));
#pragma unroll
    for (int k = 0; k < kItems; ++k)
      values[k] = row[lesser<u32>(first + k * kWarp, n_ - 1) * inner_];
  }

  template <class T>
  void stage(const void* array, T* shared) const {
    Chunk<sizeof(T)> values[kItems];
    read(array, values);
#pragma unroll
    for (int k = 0; k < kItems; ++k) shared[Sort::item(k)] = bit_cast<T>(values[k]);
  }

  // Writes value_at(its position) for the item at each step.
  template <class T, class ValueAt>
  void write(T* array, ValueAt value_at) const {
    T* const row = array + start_;
#pragma unroll 4
    for (int step = Sort::item(0), k = 0; k < kItems; ++k, step += kWarp) {
      const T value = value_at(step < n_ ? sorted_[step] : 0);
      if (step < n_) row[u32(Config::kFlipped ? n_ - 1 - step : step) * inner_] = value;
    }
  }

  // This and the next leave the sorted positions for all threads to read.
  bool sort_by_bins() const {
    if constexpr (Config::kCells > 0) {
      using Key = typename Keys::First;
      static_assert(Keys::kCount == 1 && Key::kBytes == 4);
      u32 keys[kItems];
      read(arrays_.keys[0], keys);
#pragma unroll
      for (u32& key : keys) key = Key::digits(bit_cast<typename Key::Type>(key), 0);
      return Bins(shared_storage<Header>(), reinterpret_cast<u64*>(words_), n_).sort(keys, sorted_);
    }
    return false;
  }

  void sort_by_digits() const {
    Keys::for_each(
        [&](auto key, int index, int lowest) { stage(arrays_.keys[index], staged(key, lowest)); });
#pragma unroll 1
    for (bool surely = false;; surely = true) {
      sort(surely);
      if (!sync_block_any(!list_positions()) || surely) break;
    }
  }

  template <class Key>
  auto* staged(Key, int lowest) const {
    const int slots = block_size() * kItems;
    char* const keys = reinterpret_cast<char*>(words_ + slots);
    return reinterpret_cast<typename Key::Type*>(keys + slots * lowest);
  }

  // Leaves the sorted words in shared memory, for all threads to read. Each pass loads its own: if
  // the loads crossed from one pass to the next, NVRTC 12.8 to 13.0 could omit the wait for them.
  void sort(bool surely) const {
    const Sort sorter(reinterpret_cast<DigitCounters*>(sorted_), shared_storage<BlockSum<u32>>(),
                      block_size() / kWarp, n_);
    const int first = pin(Sort::item(0));
#pragma unroll
    for (int k = 0; k < kItems; ++k) words_[first + k * kWarp] = first + k * kWarp;
    sync_block();

#pragma unroll 1
    for (int digit = 0; digit < Keys::kDigits; ++digit) {
      u32 words[kItems];
#pragma unroll
      for (int k = 0; k < kItems; ++k) words[k] = words_[Sort::item(k)];
      int byte = 0;
      Keys::with_digit(digit, [&](auto key, int, int own) {
        byte = 2 + own % 2;
        if (own % 2 == 1) return;
        const auto* keys = staged(key, digit - own);
#pragma unroll
        for (u32& word : words) {
          const u32 digits = key.digits(keys[u16(word)], own);
          word = (u16(word) < n_ ? digits : ~0u) << 16 | u16(word);
        }
      });
      const auto digit_of = [&](int k) { return byte_of(pin(words[k]), byte); };
      const auto place = [&](int k, u32 slot) { words_[slot] = words[k]; };
      if (sorter.count(digit_of).is_constant) {
#pragma unroll
        for (int k = 0; k < kItems; ++k) place(k, Sort::item(k));
      } else {
        sorter.rank(digit_of, surely, place);
      }
      sync_block();
    }
  }

  // Says whether they are in order. Thread t takes the kItems steps from t * kItems, so an odd
  // kItems avoids bank conflicts.
  bool list_positions() const {
    const auto record = [&](int step) {
      const u16 position = words_[lesser(step, n_ - 1)];
      int lowest = Keys::kDigits;
      const auto key_of = [&](auto key, int) {
        return staged(key, lowest -= key.kBytes)[position];
      };
      return Record<Keys, (Keys::kDigits + 5) / 4>::of(key_of, position);
    };
    const int first = thread_index() * kItems;
    auto last = record(first);
    bool sorted = true;
#pragma unroll 2
    for (int k = 0; k < kItems; ++k) {
      sorted_[first + k] = last.position();
      const auto next = record(first + k + 1);
      sorted &= !(next < last);
      last = next;
    }
    return sorted;
  }

  const SortArrays<Config>& arrays_;
  const int n_;
  const i64 inner_, start_;
  u16* const sorted_;
  u32* const words_;
};

}  // namespace jax_scan
