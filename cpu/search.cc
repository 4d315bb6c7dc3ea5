// Counts the keys that precede each query. A block of queries takes each step together, so that
// their reads of the tables overlap.
#include "search.h"

#include "sort_keys.h"

namespace jax_scan {
namespace {

constexpr int kBlock = 256, kLanes = 32;
constexpr i64 kMostCompared = 64;  // a table of up to so many keys may be compared whole

template <class Bits, class Index, class Precedes>
class Searcher {
 public:
  Searcher(const SearchCall& call, i64 total)
      : order_({call.tables, false, false}),
        tables_(static_cast<const Bits*>(call.tables.data)),
        queries_(static_cast<const Bits*>(call.queries.data)),
        found_(static_cast<Index*>(call.result.data)),
        n_(call.tables.n),
        each_(total / call.tables.outer) {}

  bool compares() const { return n_ <= kMostCompared && each_ >= kLanes / 2; }

  // Answers those queries, which are numbered across all tables.
  void search(i64 first, i64 end) const {
    Bits ranks[kBlock + kLanes] = {};
    // A block may span tables only if 32 bits number all their keys.
    const bool spans_tables = !compares() && n_ < (i64(1) << 31) / kBlock;
    for (int count; first < end; first += count) {
      count = std::min<i64>({kBlock, end - first, spans_tables ? kBlock : each_ - first % each_});
      rank(queries_ + first, count, ranks);
      compares() ? compare(first, count, ranks) : halve(first, count, ranks);
    }
  }

 private:
  void rank(const Bits* items, int count, Bits* ranks) const {
    const Order<Bits> order = order_;
    for (int i = 0; i < count; ++i) ranks[i] = order.rank(items[i]);
  }

  // The queries share a table. kLanes of them stay in registers, while all its keys pass.
  void compare(i64 first, int count, const Bits* ranks) const {
    Bits keys[kMostCompared], counts[kBlock];
    rank(tables_ + first / each_ * n_, n_, keys);
    // Vectors compare signed numbers in one instruction, and unsigned ones in three.
    const auto as_signed = [](Bits rank) {
      return std::make_signed_t<Bits>(rank ^ Bits(1) << (8 * sizeof(Bits) - 1));
    };
    for (int lowest = 0; lowest < count; lowest += kLanes) {
      Bits own[kLanes] = {};
      std::make_signed_t<Bits> queries[kLanes];
      std::transform(ranks + lowest, ranks + lowest + kLanes, queries, as_signed);
      for (i64 j = 0; j < n_; ++j) {
        const auto key = as_signed(keys[j]);
#pragma GCC unroll 8
        for (int i = 0; i < kLanes; ++i) own[i] += Precedes()(key, queries[i]);
      }
      std::copy_n(own, kLanes, counts + lowest);
    }
    std::copy_n(counts, count, found_ + first);
  }

  // Places count from the first query's table. Each answer lies within `left` past its place.
  void halve(i64 first, int count, const Bits* ranks) const {
    const Order<Bits> order = order_;
    const Bits* tables = tables_ + first / each_ * n_;
    Index starts[kBlock], places[kBlock];
    for (i64 i = 0, start = 0, left = each_ - first % each_; i < count; start += n_, left = each_) {
      for (const i64 end = std::min<i64>(i + left, count); i < end; ++i)
        starts[i] = places[i] = start;
    }
    Bits keys[kBlock];
    for (Index left = n_; left > 0; left /= 2) {
      const Index step = left - left / 2;
      for (int i = 0; i < count; ++i) keys[i] = (tables + step - 1)[places[i]];
      for (int i = 0; i < count; ++i)
        places[i] += Precedes()(order.rank(keys[i]), ranks[i]) ? step : 0;
    }
    std::transform(places, places + count, starts, found_ + first, std::minus());
  }

  const Order<Bits> order_;
  const Bits *const tables_, *const queries_;
  Index* const found_;
  const i64 n_, each_;  // the keys and the queries of one table
};

template <class Bits, class Index, class Precedes>
void search_all(const SearchCall& call, i64 total, const Threads& threads) {
  const Searcher<Bits, Index, Precedes> searcher(call, total);
  const i64 share = ceil_div(tuning.piece, searcher.compares() ? 1 : 8);
  threads.run(ceil_div(total, share), [&](i64 task) {
    vectorised([&] { searcher.search(task * share, std::min((task + 1) * share, total)); });
  });
}

}  // namespace

void search(const SearchCall& call, const Threads& threads) {
  const Array &tables = call.tables, &queries = call.queries, &result = call.result;
  const i64 total = queries.rows() * queries.n;
  expect(result.rows() * result.n == total && tables.type == queries.type);
  if (total == 0) return;
  expect(tables.outer > 0 && total % tables.outer == 0);
  expect(result.type == ffi::S64 || (result.type == ffi::S32 && tables.n >> 31 == 0));
  with_bits(tables.item_bytes(), [&](auto bits) {
    const auto run = [&](auto precedes) {
      using Bits = decltype(bits);
      result.type == ffi::S32 ? search_all<Bits, i32, decltype(precedes)>(call, total, threads)
                              : search_all<Bits, i64, decltype(precedes)>(call, total, threads);
    };
    call.right ? run(std::less_equal()) : run(std::less());
  });
}

}  // namespace jax_scan
