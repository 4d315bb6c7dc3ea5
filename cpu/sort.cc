// Sorts each row as records of rank and position, and gathers the results by those positions.
// Several keys take a stable sort each, from the least significant.
#include "sort.h"

#include <memory>
#include <tuple>

#include "record_sort.h"
#include "short_rows.h"
#include "sort_keys.h"

namespace jax_scan {
namespace {

constexpr i64 kBlock = 512;  // records that are made at a time, in the first-level cache

// Uninitialised, unlike a vector's.
template <class T>
std::unique_ptr<T[]> allocate(i64 count) {
  std::unique_ptr<T[]> memory(new T[count]);
  prefer_huge_pages(memory.get(), count * sizeof(T));
  return memory;
}

// One row's sort by one key: where its records come from, and where they go.
template <class Word>
struct Pass {
  const SortCall& call;
  const SortKey& key;
  i64 row;
  const Word* order;  // the positions as the less significant keys left them, or null
  Word* next_order;   // null if this key is the most significant

  i64 size() const { return key.array.n; }
  i64 wanted() const { return call.result().n; }

  void read(i64 first, i64 count, Record<Word>* records) const {
    with_bits(key.array.item_bytes(), [&](auto bits) {
      using Bits = decltype(bits);
      if constexpr (sizeof(Bits) <= sizeof(Word)) {
        const Order<Bits> keys(key);
        const Bits* row_keys = key.array.template row<const Bits>(row);
        const auto fill = [=](auto position_of, auto stride) {
          for (i64 i = 0; i < count; ++i) {
            const i64 position = position_of(first + i);
            records[i] = {keys.rank(row_keys[position * stride]), Word(position)};
          }
        };
        if (order || key.array.inner > 1) {
          fill([this](i64 i) { return order ? i64(order[i]) : i; }, key.array.inner);
        } else {
          vectorised([&] { fill([](i64 i) { return i; }, std::true_type{}); });
        }
      }
    });
  }

  // Calls visit(records, count) for each block of a stretch of the row.
  template <class Visit>
  void for_each_block(i64 first, i64 end, Visit visit) const {
    Record<Word> records[kBlock];
    for (; first < end; first += kBlock) {
      read(first, std::min(kBlock, end - first), records);
      visit(records, std::min(kBlock, end - first));
    }
  }

  // Takes the sorted records from place `first` on.
  void write(i64 first, i64 count, const Record<Word>* records) const {
    if (next_order) {
      for (i64 i = 0; i < count; ++i) next_order[first + i] = records[i].position;
      return;
    }
    count = std::min(count, wanted() - first);
    if (count <= 0) return;
    const i64 inner = key.array.inner, stride = call.flipped ? -inner : inner;
    const auto put = [&](const Array& result, auto value_of) {
      auto* out = result.row<decltype(value_of(*records))>(row);
      out += (call.flipped ? size() - 1 - first : first) * inner;
      const auto fill = [=](auto step) {
        for (i64 i = 0; i < count; ++i) out[i * step] = value_of(records[i]);
      };
      stride == 1 ? vectorised([&] { fill(std::true_type{}); }) : fill(stride);
    };
    const auto gather = [&](const SortCall::Move& move, auto item) {
      using T = decltype(item);
      const T* from = move.from.row<const T>(row);
      if constexpr (std::is_integral_v<T> && sizeof(T) <= sizeof(Word)) {
        if (move.from.data == key.array.data && move.from.type == key.array.type) {
          const Order<T> keys(key);
          if (!keys.has_shared())
            return put(move.to, [=](Record<Word> record) { return keys.bits(record.rank); });
          return put(move.to, [=](Record<Word> record) {
            return keys.is_shared(record.rank) ? from[record.position * inner]
                                               : keys.bits(record.rank);
          });
        }
      }
      put(move.to, [=](Record<Word> record) { return from[record.position * inner]; });
    };

    for (const SortCall::Move& move : call.moves) {
      with_item(move.from.item_bytes(), [&](auto item) { gather(move, item); });
    }
    if (!call.indices.data) return;
    with_bits(call.indices.item_bytes(), [&](auto bits) {
      put(call.indices, [](Record<Word> record) { return decltype(bits)(record.position); });
    });
  }
};

// Sorts rows one after another, with the help of any threads that it is given.
template <class Word>
class RowSorter {
  using Item = Record<Word>;

 public:
  RowSorter(const SortCall& call, const Threads& threads) : call_(call), threads_(threads) {}

  void sort(i64 row) {
    const i64 n = call_.keys[0].array.n, keys = call_.keys.size();
    if (keys > 1 && !orders_) orders_ = allocate<Word>(2 * n);
    for (i64 key = keys - 1; key >= 0; --key) {
      const Word* order = key + 1 < keys ? &orders_[(key + 1) % 2 * n] : nullptr;
      const Pass<Word> pass{call_, call_.keys[key], row, order,
                            key ? &orders_[key % 2 * n] : nullptr};
      if (pass.wanted() <= n / 8) {
        select(pass);
      } else if (only_counts(pass)) {
        count_bytes(pass);
      } else if (n > 2 * tuning.piece) {
        sort_in_buckets(pass);
      } else {
        if (!records_) records_ = allocate<Item>(2 * n);
        pass.read(0, n, records_.get());
        pass.write(0, n, sort_records(records_.get(), &records_[n], n));
      }
    }
  }

 private:
  // Whether the results are only the sorted keys, each of one byte, and the row repays a histogram.
  bool only_counts(const Pass<Word>& pass) const {
    const Array& keys = pass.key.array;
    const bool is_alone = call_.keys.size() == 1 && call_.moves.size() == 1 && !call_.indices.data;
    return is_alone && keys.item_bytes() == 1 && call_.moves[0].from.data == keys.data &&
           call_.moves[0].from.type == keys.type && pass.wanted() == keys.n && keys.n >= 256;
  }

  // Neighbours count in separate histograms, so that equal ones do not wait for each other.
  void count_bytes(const Pass<Word>& pass) const {
    const Order<u8> order(pass.key);
    const u8* keys = pass.key.array.template row<const u8>(pass.row);
    Word counts[4][256] = {};
    const i64 n = pass.size(), inner = pass.key.array.inner;
    for (i64 i = 0; i < n; ++i) ++counts[i % 4][keys[i * inner]];
    u8* out = call_.moves[0].to.template row<u8>(pass.row);
    for (int rank = 0; rank < 256; ++rank) {
      const u8 key = order.bits(call_.flipped ? 255 - rank : rank);
      const i64 count = counts[0][key] + counts[1][key] + counts[2][key] + counts[3][key];
      if (inner == 1) std::fill_n(out, count, key);
      for (i64 i = 0; inner > 1 && i < count; ++i) out[i * inner] = key;
      out += count * inner;
    }
  }

  // Calls work(index, first, end) for each of `count` equal stretches of a row.
  template <class Work>
  void for_each_stretch(const Pass<Word>& pass, i64 count, Work work) const {
    threads_.run(count,
                 [&](i64 i) { work(i, pass.size() * i / count, pass.size() * (i + 1) / count); });
  }

  // Parts the row by its ranks' leading bits, into buckets that usually fit in a core's cache.
  void sort_in_buckets(const Pass<Word>& pass) {
    constexpr int kBucketBits = 12, kBuckets = 1 << kBucketBits;
    const i64 n = pass.size(), stretches = std::min(threads_.count(), ceil_div(n, tuning.piece));
    std::vector<Range<Word>> ranges(stretches);
    for_each_stretch(pass, stretches, [&](i64 i, i64 first, i64 end) {
      pass.for_each_block(first, end, [&](const Item* records, i64 count) {
        vectorised([&] { ranges[i].include(records, count); });
      });
    });
    Range<Word> range;
    for (const auto [low, high] : ranges)
      range = {std::min(range.low, low), std::max(range.high, high)};
    const int shift = std::max(range.bits() - kBucketBits, 0);

    std::vector<i64> slots(stretches * kBuckets);
    const auto for_each_record = [&](auto visit) {
      for_each_stretch(pass, stretches, [&](i64 i, i64 first, i64 end) {
        pass.for_each_block(
            first, end,
            [=, own = &slots[i * kBuckets], low = range.low](const Item* records, i64 count) {
              for (i64 j = 0; j < count; ++j)
                visit(records[j], own[(records[j].rank - low) >> shift]);
            });
      });
    };
    for_each_record([](Item, i64& count) { ++count; });

    // A task takes adjacent buckets, until it has enough records.
    std::vector<i64> borders{0}, tasks{0};
    for (i64 bucket = 0, sum = 0; bucket < kBuckets; ++bucket) {
      for (i64 i = 0; i < stretches; ++i) sum += std::exchange(slots[i * kBuckets + bucket], sum);
      if (sum == borders.back()) continue;
      borders.push_back(sum);
      if (sum == n || sum - borders[tasks.back()] >= tuning.piece)
        tasks.push_back(borders.size() - 1);
    }
    if (!records_) records_ = allocate<Item>(n);
    for_each_record([all = records_.get()](Item record, i64& slot) { all[slot++] = record; });

    threads_.run(tasks.size() - 1, [&](i64 task) {
      const i64 *begin = &borders[tasks[task]], *end = &borders[tasks[task + 1]];
      i64 largest = 0;
      for (const i64* at = begin; at < end; ++at) largest = std::max(largest, at[1] - at[0]);
      const auto spare = allocate<Item>(shift > 0 ? largest : 0);
      for (const i64* at = begin; at < end && *at < pass.wanted(); ++at) {
        Item* bucket = &records_[*at];
        pass.write(*at, at[1] - *at,
                   shift > 0 ? sort_records(bucket, spare.get(), at[1] - *at) : bucket);
      }
    });
  }

  // The best k items lie in the k groups whose own best come first, so only those are sorted. A
  // group's size makes the two sorts about equally long, whatever the order of the row.
  void select(const Pass<Word>& pass) {
    const i64 n = pass.size(), k = pass.wanted();
    const i64 size = std::min(i64(1) << bit_width(n / k) / 2, kBlock), groups = ceil_div(n, size);
    const i64 room = std::max(groups, k * size + 1);
    if (!records_) records_ = allocate<Item>(groups + 2 * room);
    Item *bests = records_.get(), *list = bests + groups, *spare = list + room;
    const i64 share = ceil_div(tuning.piece, kBlock) * kBlock;
    threads_.run(ceil_div(n, share), [&](i64 task) {
      i64 group = task * share / size;
      pass.for_each_block(task * share, std::min((task + 1) * share, n),
                          [&](const Item* records, i64 count) {
                            vectorised([&] {
                              for (i64 i = 0; i < count; i += size, ++group) {
                                Range<Word> range;
                                range.include(records + i, std::min(size, count - i));
                                bests[group] = {range.low, Word(group)};
                              }
                            });
                          });
    });

    std::copy_n(bests, groups, list);
    const Item last = sort_records(list, spare, groups)[k - 1];
    i64 listed = 0;
    for (i64 group = 0; group < groups; ++group) {
      if (std::pair(bests[group].rank, Word(group)) > std::pair(last.rank, last.position)) continue;
      const i64 first = group * size;
      pass.for_each_block(first, std::min(first + size, n), [&](const Item* records, i64 count) {
        for (i64 i = 0; i < count; ++i)
          list[listed] = records[i], listed += records[i].rank <= last.rank;
      });
    }
    pass.write(0, k, sort_records(list, spare, listed));
  }

  const SortCall& call_;
  const Threads& threads_;
  std::unique_ptr<Item[]> records_;
  std::unique_ptr<Word[]> orders_;
};

template <class Word>
void sort_short_rows(const SortCall& call, const Threads& threads) {
  constexpr i64 kRows = ShortRows<Word>::kRows;
  const Array& keys = call.keys[0].array;
  const i64 rows = keys.rows(), share = ceil_div(tuning.piece / 2, keys.n * kRows) * kRows;
  threads.run(ceil_div(rows, share), [&](i64 task) {
    for (i64 row = task * share; row < std::min((task + 1) * share, rows); row += kRows)
      ShortRows<Word>(call, row, std::min(kRows, rows - row)).sort();
  });
}

template <class Word>
void sort_rows(const SortCall& call, const Threads& threads) {
  const Array& keys = call.keys[0].array;
  const bool is_short = keys.n <= std::min(kLongestShortRow, 4 * keys.rows());
  const bool are_many = keys.rows() >= ShortRows<Word>::kRows / 2;
  if (call.keys.size() == 1 && (is_short || (are_many && keeps_few(keys.n, call.result().n))))
    return sort_short_rows<Word>(call, threads);
  const auto sort_some = [&](i64 first, i64 end, const Threads& helpers) {
    RowSorter<Word> sorter(call, helpers);
    for (i64 row = first; row < end; ++row) sorter.sort(row);
  };
  if (keys.n > 2 * tuning.piece && keys.rows() < 4 * threads.count()) {
    return sort_some(0, keys.rows(), threads);
  }
  // Strided rows share cache lines with their neighbours, which other threads should not write.
  const i64 together = std::min({keys.inner, i64(16), ceil_div(keys.rows(), threads.count())});
  const i64 share = ceil_div(tuning.piece / 4, keys.n * together) * together;
  threads.run(ceil_div(keys.rows(), share), [&](i64 task) {
    sort_some(task * share, std::min((task + 1) * share, keys.rows()), Threads());
  });
}

}  // namespace

void sort(const SortCall& call, const Threads& threads) {
  expect(!call.keys.empty());
  const Array &first = call.keys[0].array, &result = call.result();
  if (!result.data || result.rows() * result.n == 0) return;
  const auto expect_rows = [&](const Array& array, i64 n) {
    expect(std::tie(array.outer, array.n, array.inner) == std::tie(first.outer, n, first.inner));
  };
  expect(result.n == first.n || (result.n < first.n && call.keys.size() == 1 && !call.flipped));
  bool is_wide = first.n >> 32;
  for (const SortKey& key : call.keys) {
    expect_rows(key.array, first.n);
    is_wide |= key.array.item_bytes() > 4;
  }
  for (const auto& [from, to] : call.moves) {
    expect_rows(from, first.n), expect_rows(to, result.n), expect(from.type == to.type);
  }
  if (call.indices.data) expect_rows(call.indices, result.n);
  is_wide ? sort_rows<u64>(call, threads) : sort_rows<u32>(call, threads);
}

}  // namespace jax_scan
