// Scatters each item into its segment's total. No result depends on the number of threads.
//
// If segments are long on average, each stretch of the items has totals of its own, and a float's
// are doubles. Otherwise those would take longer than the items do, so each thread takes a range of
// segments, in the result itself, and only a sum that grows long moves on into a double.
#include "segments.h"

#include <memory>
#include <unordered_map>
#include <vector>

#include "operators.h"

namespace jax_scan {
namespace {

constexpr i64 kMostStretches = 64, kItemsPerTotal = 16;
constexpr int kLongestRun = 64;  // of the additions to a float before it moves into a double

// `Width` is std::true_type for single numbers, so that their loops over columns vanish.
template <class Op, class Id, class Width>
struct Row {
  using T = typename Op::Item;
  using Total = typename Op::Value;

  const T* items;
  const Id* ids;  // unsigned, so that a negative one wraps past every segment
  T* result;
  i64 n, segments;
  Width width;
  T identity;

  void reduce(const Threads& threads) const {
    const i64 most =
        std::min(n / (kItemsPerTotal * segments), ceil_div(n * width, 4 * tuning.piece));
    if (most > 0) return by_stretches(std::min(most, kMostStretches), threads);
    const i64 ranges = std::min({threads.count(), segments, ceil_div(n * width, tuning.piece)});
    threads.run(ranges, [&](i64 i) {
      const GradualUnderflow exactly;
      vectorised([&] { in_place(segments * i / ranges, segments * (i + 1) / ranges); });
    });
  }

  void by_stretches(i64 stretches, const Threads& threads) const {
    const i64 size = segments * width, pitch = size + 16;  // no two threads share a cache line
    const std::unique_ptr<Total[]> all(new Total[stretches * pitch]);
    threads.run(stretches, [&](i64 i) {
      const GradualUnderflow exactly;
      Total* totals = &all[i * pitch];
      std::fill_n(totals, size, identity);
      vectorised([=, *this] {
        for (i64 step = n * i / stretches, end = n * (i + 1) / stretches; step < end; ++step) {
          if (ids[step] < u64(segments)) fold(totals + ids[step] * width, items + step * width);
        }
      });
    });
    threads.run(ceil_div(size, tuning.piece), [&](i64 part) {
      const GradualUnderflow exactly;
      const i64 first = part * tuning.piece, end = std::min(first + tuning.piece, size);
      for (i64 i = 1; i < stretches; ++i) {
        for (i64 at = first; at < end; ++at) all[at] = Op::fold(all[at], all[i * pitch + at], 0);
      }
      std::copy(&all[first], &all[end], result + first);
    });
  }

  void in_place(i64 first, i64 end) const {
    constexpr bool kMovesOn = !std::is_same_v<T, Total>;
    constexpr i64 kBlock = 512;
    std::fill(result + first * width, result + end * width, identity);
    std::vector<u8> runs(kMovesOn ? end - first : 0);
    std::unordered_map<Id, std::vector<Total>> long_sums;
    for (i64 block = 0; block < n; block += kBlock) {
      // Listing this range's items first spares a branch that cannot be predicted.
      u16 own[kBlock];
      int count = 0;
      for (int i = 0; i < std::min(kBlock, n - block); ++i) {
        own[count] = i, count += u64(ids[block + i]) - first < u64(end - first);
      }
      for (int i = 0; i < count; ++i) {
        const Id id = ids[block + own[i]];
        T* total = result + id * width;
        fold(total, items + (block + own[i]) * width);
        if (kMovesOn && ++runs[id - first] % kLongestRun == 0) move_on(long_sums[id], total);
      }
    }
    for (auto& [id, sums] : long_sums) {
      move_on(sums, result + id * width);
      std::copy(sums.begin(), sums.end(), result + id * width);
    }
  }

  __attribute__((noinline)) void move_on(std::vector<Total>& sums, T* total) const {
    sums.resize(width);
    fold(sums.data(), total);
    std::fill_n(total, i64(width), identity);
  }

  template <class Sum>
  void fold(Sum* __restrict totals, const T* __restrict item) const {
    for (i64 i = 0; i < width; ++i) {
      if constexpr (Op::kIsFloatSum) {
        totals[i] += item[i];
      } else {
        totals[i] = Op::fold(totals[i], item[i], 0);
      }
    }
  }
};

template <class Op, class Id, class Width>
void reduce_rows(const SegmentCall& call, Width width, double identity, const Threads& threads) {
  using T = typename Op::Item;
  const i64 rows = call.ids.outer, n = call.ids.n, segments = call.result.n;
  const auto reduce = [&](i64 first, i64 end, const Threads& helpers) {
    for (i64 row = first; row < end; ++row) {
      const T* items = static_cast<const T*>(call.items.data) + row * n * width;
      T* result = static_cast<T*>(call.result.data) + row * segments * width;
      Row<Op, Id, Width>{items,      call.ids.row<const Id>(row), result, n, segments, width,
                         T(identity)}
          .reduce(helpers);
    }
  };
  if (rows < threads.count()) return reduce(0, rows, threads);
  const i64 share = ceil_div(tuning.piece, (n + segments) * width);
  threads.run(ceil_div(rows, share), [&](i64 task) {
    reduce(task * share, std::min((task + 1) * share, rows), Threads());
  });
}

// A complex sum is one of real numbers, in twice the columns.
template <class T>
void reduce_items(std::string_view op, const SegmentCall& call, const Threads& threads) {
  const i64 width = call.items.inner * call.items.item_bytes() / sizeof(T);
  const auto run = [&](auto named, double identity) {
    const auto with_ids = [&](auto id) {
      using Op = decltype(named);
      if (width > 1) return reduce_rows<Op, decltype(id)>(call, width, identity, threads);
      reduce_rows<Op, decltype(id)>(call, std::true_type{}, identity, threads);
    };
    call.ids.item_bytes() == 4 ? with_ids(u32{}) : with_ids(u64{});
  };
  if (op == "add") return run(Add<T>{}, 0);
  expect(width == call.items.inner && (op == "min" || op == "max"));
  op == "min" ? run(Min<T>{}, INFINITY) : run(Max<T>{}, -INFINITY);
}

}  // namespace

void reduce_segments(std::string_view op, const SegmentCall& call, const Threads& threads) {
  const auto& [items, ids, result] = call;
  expect(items.outer == ids.outer && items.n == ids.n && items.type == result.type);
  expect(items.outer == result.outer && items.inner == result.inner);
  expect(ids.item_bytes() == 8 || (ids.item_bytes() == 4 && result.n <= i64(1) << 31));
  if (result.rows() * result.n == 0) return;
  if (items.type == ffi::F32 || items.type == ffi::C64)
    return reduce_items<float>(op, call, threads);
  expect(items.type == ffi::F64 || items.type == ffi::C128);
  reduce_items<double>(op, call, threads);
}

}  // namespace jax_scan
