// A radix sort of mid-sized rows, each within one block, from the lowest digit up.
//
// The keys stay where they were staged. What moves is one word per item: its position, below two
// digits that are fetched from its keys every other pass.
//
// Config has what sort_tile.cuh names, and the fields of BlockRadixTuning.
#pragma once

#include "sort/digit_sort.cuh"
#include "sort/sort_record.cuh"
#include "sort/sort_tile.cuh"

namespace jax_scan {

template <class Config>
using BlockRadixSortArguments = SortArrays<Config>;

template <class Config>
class DeviceBlockRadixSort {
  using Keys = typename Config::Keys;
  static constexpr int kThreads = Config::kThreads, kItems = Config::kItems;
  static constexpr int kTile = kThreads * kItems;
  static_assert(kTile <= 1 << 16);
  using Sort = DigitSort<kThreads, kItems>;

  struct Storage {
    alignas(16) char keys[kTile * Keys::kDigits];
    u32 words[kTile];
    typename Sort::Storage sort;
  };
  static_assert(sizeof(Storage) <= Config::kSharedBytes);

 public:
  explicit DeviceBlockRadixSort(const SortArrays<Config>& arrays)
      : arrays_(arrays), storage_(shared_storage<Storage>()), n_(arrays.n) {}

  void sort_rows() const {
    const SortTile<Config, kThreads> tile(arrays_, block_index(), 0);
    Keys::for_each([&](auto key, int index, int lowest) {
      tile.stage(arrays_.keys[index], staged(key, lowest));
    });
    sync_block();

#pragma unroll 1
    for (bool surely = false;; surely = true) {
      sort(surely);
      if (surely || !sync_block_any(!is_sorted())) break;
    }

    u32 sources[kItems];
#pragma unroll
    for (int k = 0; k < kItems; ++k) sources[k] = u16(storage_.words[tile.place(k)]);
    tile.template write_results<true>(sources);
  }

 private:
  template <class Key>
  auto* staged(Key, int lowest) const {
    return reinterpret_cast<typename Key::Type*>(storage_.keys + kTile * lowest);
  }

  // Leaves the sorted words in shared memory, for all threads to read.
  void sort(bool surely) const {
    const Sort sorter(storage_.sort, n_);
    u32 words[kItems];
#pragma unroll
    for (int k = 0; k < kItems; ++k) storage_.words[Sort::item(k)] = words[k] = Sort::item(k);

#pragma unroll 1
    for (int digit = 0; digit < Keys::kDigits; ++digit) {
      int byte = 0;
      Keys::with_digit(digit, [&](auto key, int, int own) {
        byte = 2 + own % 2;
        if (own % 2 == 1) return;
        const auto* keys = staged(key, digit - own);
#pragma unroll
        for (u32& word : words) word = key.digits(keys[u16(word)], own) << 16 | u16(word);
      });
      u32 slots[kItems];
#pragma unroll
      for (int k = 0; k < kItems; ++k) slots[k] = byte_of(words[k], byte);

      if (sorter.count(slots).is_constant) continue;
      sorter.rank(slots, surely);
#pragma unroll
      for (int k = 0; k < kItems; ++k) {
        if (sorter.holds(k)) storage_.words[slots[k]] = words[k];
      }
      sync_block();
#pragma unroll
      for (int k = 0; k < kItems; ++k) words[k] = storage_.words[Sort::item(k)];
    }
  }

  // Thread t checks the kItems steps after t * kItems. An odd kItems avoids bank conflicts.
  bool is_sorted() const {
    const auto record = [&](int step) {
      const u16 position = storage_.words[lesser(step, n_ - 1)];
      int lowest = Keys::kDigits;
      const auto key_of = [&](auto key, int) {
        return staged(key, lowest -= key.kBytes)[position];
      };
      return Record<Keys, (Keys::kDigits + 5) / 4>::of(key_of, position);
    };
    const int first = thread_index() * kItems;
    auto last = record(first);
    bool sorted = true;
#pragma unroll
    for (int k = 1; k <= kItems; ++k) {
      const auto next = record(first + k);
      sorted &= !(next < last);
      last = next;
    }
    return sorted;
  }

  const SortArrays<Config>& arrays_;
  Storage& storage_;
  const int n_;
};

}  // namespace jax_scan
