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
constexpr int kBlock = 64;       // steps, one for each bit of a word
constexpr int kMostSamples = 2;  // of a float's sum; at each further one it moves into a double

// An item is read as a `Held`, of its own size. Those join into a `Total`, which starts as zero.
template <class T>
struct Sum {
  using Item = T;
  using Held = T;
  using Total = SumOf<T>;
  static Held read(T item) { return item; }
  template <class A, class B>
  static A join(A a, B b) {
    return a + b;
  }
  static T result(Total total) { return total; }
};

// The best item has the greatest rank. Ranks start at the worst infinity, and end with the NaNs.
template <class T, bool kGreatest>
struct Best {
  using Item = T;
  using Held = std::conditional_t<sizeof(T) == 4, u32, u64>;
  using Total = Held;
  static constexpr int kTop = 8 * sizeof(T) - 1;
  static constexpr Held kSign = Held(1) << kTop, kFlip = kGreatest ? 0 : kSign;
  static constexpr Held kNans = (Held(1) << (std::numeric_limits<T>::digits - 1)) - 1;
  static Held read(T item) {
    const Held bits = bit_cast<Held>(item) ^ kFlip;
    return (bits ^ (-(bits >> kTop) | kSign)) - kNans;
  }
  static Held join(Held a, Held b) { return std::max(a, b); }
  static T result(Total rank) {
    const Held order = rank + kNans;
    return bit_cast<T>(order ^ (((order >> kTop) - 1) | kSign) ^ kFlip);
  }
};

// `Width` is std::true_type for single numbers, so that their loops over columns vanish.
template <class Op, class Id, class Width>
struct Row {
  using T = typename Op::Item;
  using Held = typename Op::Held;
  using Total = typename Op::Total;

  const T* items;
  const Id* ids;  // unsigned, so that a negative one wraps past every segment
  T* result;
  i64 n, segments;
  Width width;

  void reduce(const Threads& threads) const {
    const i64 tasks = ceil_div(n * width, 8 * tuning.piece);
    const i64 stretches = std::min(n / (kItemsPerTotal * segments), kMostStretches);
    if (stretches > 1) return by_stretches(std::min(stretches, tasks), threads);
    const i64 ranges = std::min({threads.count(), segments, std::max<i64>(tasks, 1)});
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
      vectorised([&] {
        const Row row = *this;
        Total* totals = &all[i * pitch];
        std::fill_n(totals, size, 0);
        for (i64 step = n * i / stretches, end = n * (i + 1) / stretches; step < end; ++step) {
          if (row.ids[step] < u64(row.segments)) row.fold(totals + row.ids[step] * row.width, step);
        }
      });
    });
    threads.run(ceil_div(size, tuning.piece), [&](i64 part) {
      const GradualUnderflow exactly;
      const i64 first = part * tuning.piece, end = std::min(first + tuning.piece, size);
      for (i64 i = 1; i < stretches; ++i) {
        for (i64 at = first; at < end; ++at) all[at] = Op::join(all[at], all[i * pitch + at]);
      }
      std::transform(&all[first], &all[end], result + first, Op::result);
    });
  }

  void in_place(i64 first, i64 end) const {
    constexpr bool kMovesOn = !std::is_same_v<Held, Total>;
    const Row row = *this;  // which no store below can change
    Held* const totals = reinterpret_cast<Held*>(result);
    std::fill(totals + first * width, totals + end * width, 0);
    std::vector<u8> samples(kMovesOn ? end - first : 0);
    std::unordered_map<Id, std::vector<Total>> long_sums;
    const auto take = [&](i64 step) { row.fold(totals + row.ids[step] * row.width, step); };
    for (i64 block = 0; block < row.n; block += kBlock) {
      const u64 own = row.steps_within(block, first, end - first);
      if (own == ~u64(0)) {
#pragma GCC unroll 4
        for (int i = 0; i < kBlock; ++i) take(block + i);
      } else {
        for (u64 left = own; left; left &= left - 1) take(block + __builtin_ctzll(left));
      }
      // Counting every item would cost half as much again, so one of each block is sampled. A hash
      // chooses it, which no periodic pattern of ids avoids.
      const u64 mixed = u64(block) * 0x9E3779B97F4A7C15;
      const int sample = (mixed ^ mixed >> 32) * 0x9E3779B97F4A7C15 >> 58;
      if (kMovesOn && own >> sample & 1) {
        const Id id = row.ids[block + sample];
        u8& seen = samples[id - first];
        if (seen < kMostSamples) {
          ++seen;
        } else {
          move_on(long_sums, id);
        }
      }
    }
    for (auto& [id, sums] : long_sums) {
      move_on(long_sums, id);
      std::copy(sums.begin(), sums.end(), result + id * width);
    }
    if constexpr (!std::is_same_v<Held, T>) {
      for (i64 at = first * width; at < end * width; ++at) {
        const T best = Op::result(totals[at]);
        std::memcpy(totals + at, &best, sizeof(T));
      }
    }
  }

  // Bit i says whether step `block + i` has one of `count` ids from `first`. Walking those bits
  // spares a branch for each step, which could not be predicted.
  u64 steps_within(i64 block, Id first, Id count) const {
    u8 flags[kBlock] = {};
    const auto mark = [&](int size) {
      for (int i = 0; i < size; ++i) flags[i] = Id(ids[block + i] - first) < count;
    };
    n - block >= kBlock ? mark(kBlock) : mark(n - block);
    u64 bits = 0;
#pragma GCC unroll 8
    for (int i = 0; i < kBlock; i += 8) {
      u64 eight = 0;
#pragma GCC unroll 8
      for (int j = 0; j < 8; ++j) eight |= u64(flags[i + j]) << 8 * j;
      bits |= eight * 0x0102040810204080 >> 56 << i;  // the product gathers each byte's low bit
    }
    return bits;
  }

  template <class Sums>
  __attribute__((noinline)) void move_on(Sums& long_sums, Id id) const {
    auto& sums = long_sums[id];
    sums.resize(width);
    for (i64 i = 0; i < width; ++i) sums[i] += std::exchange(result[id * width + i], 0);
  }

  template <class Into>
  void fold(Into* __restrict totals, i64 step) const {
    const T* __restrict item = items + step * width;
    for (i64 i = 0; i < width; ++i) totals[i] = Op::join(totals[i], Op::read(item[i]));
  }
};

template <class Op, class Id, class Width>
void reduce_rows(const SegmentCall& call, Width width, const Threads& threads) {
  using T = typename Op::Item;
  const i64 rows = call.ids.outer, n = call.ids.n, segments = call.result.n;
  const auto reduce = [&](i64 first, i64 end, const Threads& helpers) {
    for (i64 row = first; row < end; ++row) {
      const T* items = static_cast<const T*>(call.items.data) + row * n * width;
      T* result = static_cast<T*>(call.result.data) + row * segments * width;
      Row<Op, Id, Width>{items, call.ids.row<const Id>(row), result, n, segments, width}.reduce(
          helpers);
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
  const auto run = [&](auto named) {
    const auto with_ids = [&](auto id) {
      using Op = decltype(named);
      if (width > 1) return reduce_rows<Op, decltype(id)>(call, width, threads);
      reduce_rows<Op, decltype(id)>(call, std::true_type{}, threads);
    };
    call.ids.item_bytes() == 4 ? with_ids(u32{}) : with_ids(u64{});
  };
  if (op == "add") return run(Sum<T>{});
  expect(width == call.items.inner && (op == "min" || op == "max"));
  op == "min" ? run(Best<T, false>{}) : run(Best<T, true>{});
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
