// Walks a tile: some steps of adjacent columns. Steps count in the direction of travel.
//
// A float sum is monotone because each result is the carry into its tile plus the tile's own sum so
// far, and the next carry is the last such result.
#pragma once

#include "operators.h"
#include "scan.h"

namespace jax_scan {

struct Tile {
  i64 slice, step, column;
  i64 slices, steps, columns;  // several slices are each whole
};

// An operand from a tile's first item on. A broadcast axis has a stride of 0.
template <class T>
struct Cursor {
  T* first;
  i64 slice_stride, step_stride, column_stride;

  Cursor(const Array& array, const Tile& tile, bool reverse)
      : first(static_cast<T*>(array.data)),
        slice_stride(array.outer > 1 ? array.n * array.inner : 0),
        step_stride(array.n == 1 ? 0
                    : reverse    ? -array.inner
                                 : array.inner),
        column_stride(array.inner > 1) {
    if (!first) return;
    first += tile.slice * slice_stride + tile.column * column_stride;
    first += (reverse ? tile.step - (array.n - 1) : tile.step) * step_stride;
  }

  T* at(i64 step) const { return first + step * step_stride; }
  T& at(i64 step, i64 column) const { return at(step)[column * column_stride]; }
};

// The fold of some steps. If a segment starts among them, nothing earlier counts.
template <class Op>
struct Span {
  typename Op::Value value, gate;
  bool has_start;

  void follow(const Span& earlier) {
    if (!has_start) value = Op::fold(earlier.value, value, gate);
  }
};

// The running state of up to kColumns. With one, it stays in registers.
template <class Op, int kColumns>
class Walker {
  using T = typename Op::Item;
  using Value = typename Op::Value;

 public:
  // What the next step continues from.
  Value value(i64 column) const {
    if constexpr (Op::kIsFloatSum) return other_[column] + running_[column];
    return running_[column];
  }

  void start_from(i64 column, Value carry) {
    running_[column] = Op::kIsFloatSum ? zero() : carry;
    other_[column] = carry;
    has_overflowed_[column] = false;
  }

  // For a sum: adds each item to the whole sum, and so overflows only where a serial loop does.
  void start_in_order_from(i64 column, Value carry) {
    running_[column] = carry, other_[column] = zero();
  }

  // For a sum: whether the tile's own was ever not finite, since `start_from`.
  bool has_overflowed(i64 column) const {
    return has_overflowed_[column] || !is_finite(running_[column]);
  }

  // Folds the tile alone, for `span`.
  void reduce(const ScanCall& call, const Tile& tile) { walk<false>(call, tile); }
  Span<Op> span(i64 column) const { return {running_[column], other_[column], has_start_[column]}; }

  // Writes the tile's results. A tile that is not its row's first needs `start_from`.
  void scan(const ScanCall& call, const Tile& tile) { walk<true>(call, tile); }

 private:
  static Value zero() {
    if constexpr (Op::kIsFloatSum) return -Value{};  // adding +0 would change a -0
    return {};
  }

  template <bool kWrite>
  void walk(const ScanCall& call, const Tile& tile) {
    Cursor<const T> x(call.x, tile, call.reverse), gates(call.gate, tile, call.reverse);
    Cursor<const T> inits(call.init, tile, false);
    Cursor<const u8> starts(call.starts, tile, call.reverse);
    Cursor<T> results(call.result, tile, call.reverse);
    const i64 columns = kColumns == 1 ? 1 : tile.columns;
    const bool exclusive = call.exclusive;
    const auto gate_at = [&](i64 step, i64 column) {
      return Op::kHasGate ? Value(gates.at(step, column)) : Value{};
    };

    const auto continue_segment = [&](i64 step, i64 column, bool exclusive) {
      const Value before = value(column), gate = gate_at(step, column);
      running_[column] = Op::fold(running_[column], Value(x.at(step)[column]), gate);
      if constexpr (kWrite) results.at(step)[column] = T(exclusive ? before : value(column));
      if constexpr (!kWrite && Op::kHasGate) other_[column] = other_[column] * gate;
    };
    const auto begin = [&](i64 step, i64 column, bool is_start) {
      const Value item(x.at(step)[column]), gate = gate_at(step, column);
      const bool seeds = is_start && inits.first;
      const Value init = seeds ? Value(inits.at(0, column)) : item;
      if constexpr (Op::kIsFloatSum && Op::kCanMislead)
        has_overflowed_[column] = has_overflowed(column);
      running_[column] = seeds ? Op::fold(init, item, gate) : item;
      other_[column] = Op::kHasGate ? gate : zero();
      has_start_[column] = is_start;
      if constexpr (kWrite) results.at(step)[column] = T(exclusive ? init : running_[column]);
    };

    for (i64 slice = 0; slice < tile.slices; ++slice) {
      i64 step = 0;
      for (; step < (starts.first ? tile.steps : 1); ++step) {
        for (i64 column = 0; column < columns; ++column) {
          const bool is_start = tile.step + step == 0 || (starts.first && starts.at(step, column));
          is_start || (!kWrite && step == 0) ? begin(step, column, is_start)
                                             : continue_segment(step, column, exclusive);
        }
      }
      if constexpr (kColumns == 1 && std::is_same_v<Op, Add<float>>) {
        step = call.reverse ? sum_by_fours<kWrite, true>(x, results, step, tile.steps, exclusive)
                            : sum_by_fours<kWrite, false>(x, results, step, tile.steps, exclusive);
      }
      // Without a branch in them, these vectorise.
      for (; kWrite && exclusive && step < tile.steps; ++step) {
        for (i64 column = 0; column < columns; ++column) continue_segment(step, column, true);
      }
      for (; step < tile.steps; ++step) {
        for (i64 column = 0; column < columns; ++column) continue_segment(step, column, false);
      }
      [](auto&... cursors) { ((cursors.first += cursors.slice_stride), ...); }(x, gates, inits,
                                                                               starts, results);
    }
  }

  // Sums pairs, then fours, so that only one addition in four waits for the last. Each total is
  // its own piece's last prefix, which keeps the sums monotone. Returns the next step.
  template <bool kWrite, bool kReverse>
  i64 sum_by_fours(Cursor<const float> x, Cursor<float> results, i64 step, i64 end,
                   bool exclusive) {
    using Floats = float __attribute__((vector_size(16)));
    using Doubles = double __attribute__((vector_size(32)));
    const auto in_order = [](Floats v) { return kReverse ? Floats{v[3], v[2], v[1], v[0]} : v; };
    const double carry = other_[0], first = running_[0];
    Doubles running{first, first, first, first};
    for (; step + 4 <= end; step += 4) {
      const i64 lowest = kReverse ? -step - 3 : step;
      Floats items;
      std::memcpy(&items, x.first + lowest, sizeof(items));
      items = in_order(items);
      Doubles v{items[0], items[1], items[2], items[3]};
      v += Doubles{-0.0, v[0], -0.0, v[2]};
      v += Doubles{-0.0, -0.0, v[1], v[1]};
      if constexpr (kWrite) {
        const Doubles shown = exclusive ? Doubles{-0.0, v[0], v[1], v[2]} : v;
        items = in_order(__builtin_convertvector(carry + (running + shown), Floats));
        std::memcpy(results.first + lowest, &items, sizeof(items));
      }
      running += Doubles{v[3], v[3], v[3], v[3]};
    }
    running_[0] = running[0];
    return step;
  }

  Value running_[kColumns] = {};
  Value other_[kColumns] = {};     // a sum's carry, or the product of the gates of a reduced tile
  bool has_start_[kColumns] = {};  // a segment starts in the tile
  bool has_overflowed_[kColumns] = {};
};

}  // namespace jax_scan
