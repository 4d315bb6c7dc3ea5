// A sweep is one visit to every item of a tile: a load, an operator and a store.
//
// The planner derives each from Map, Scan or Total, and generates the rest:
// - `Loaded` has an `item` for the operator, whether a segment `starts`, and what the store keeps.
// - `kReach` is how near a step may be to either end before that changes its work.
// - `load(at)` reads the arrays at one step or near it, and makes a Loaded.
// - `store(at, loaded, result)` writes to any number of stages.
// - `init(at)` is the state from which a segment starts, if kHasInit.
#pragma once

#include "core/arithmetic.cuh"

namespace jax_scan {

enum SweepKind { kMap, kScan, kTotal };

template <SweepKind kOwnKind, class Operator, bool kBackward = false, bool kSkipsOwn = false,
          bool kRestarts = false, bool kSeeded = false>
struct Sweep {
  using Op = Operator;
  using State = typename Op::State;
  using Result = WordsOf<typename Op::Result>;
  static constexpr SweepKind kKind = kOwnKind;
  static constexpr bool kReverse = kBackward, kExclusive = kSkipsOwn;
  static constexpr bool kSegmented = kRestarts, kHasInit = kSeeded;
  static_assert(kHasInit || !kExclusive);

  template <class... Parts>
  static State state(Parts... parts) {
    WordsOf<State> packed;
    u32* next = packed.words;
    ((set_field(next, parts), next += kWordsOf<Parts>), ...);
    return bit_cast<State>(packed);
  }
};

// The operator of a Total. It may group its operands as it likes, as XLA's reductions do.
template <class T, T (*kCombine)(T, T)>
struct Reduction : ScalarOperator<T> {
  static T combine(T a, T b) { return kCombine(a, b); }
};

namespace lax {
template <class T>
T first(T a, T) {
  return a;
}
template <class T>
T last(T, T b) {
  return b;
}
}  // namespace lax

// It stores what it loads.
using Map = Sweep<kMap, Reduction<i32, lax::last>>;

// It stores a result for each step.
template <class Op, bool kReverse, bool kExclusive, bool kSegmented, bool kHasInit>
using Scan = Sweep<kScan, Op, kReverse, kExclusive, kSegmented, kHasInit>;

// It stores one result for each sequence of a tile.
template <class Op>
using Total = Sweep<kTotal, Op>;

template <class... Members>
struct List {};

// One of several values, which a base class of its own lets a number find.
template <int kNumber, class T>
struct Numbered {
  T value;
};
template <int kNumber, class T>
const T& numbered(const Numbered<kNumber, T>& member) {
  return member.value;
}

// One step of one sequence, `index` steps past the one at which the cursors start.
template <class Cursors>
struct At {
  const Cursors& cursors;
  int index;
  // The steps on each side of the start, which saturate at kFar, and its exact position.
  int before, after;
  i64 start;
  int clear = 0;  // a constant: so many steps are sure to lie on each side, which spares the test
  static constexpr int kFar = 1 << 30;

  At moved(int steps, int clear) const {
    return {cursors, index + steps, before, after, start, clear};
  }
  bool has_before(int steps) const { return steps <= clear || before + index >= steps; }
  bool has_after(int steps) const { return steps <= clear || after - index >= steps; }
  i64 position() const { return start + index; }
};

// Reads an array kShift steps further on in memory. Past its ends it reads as zero.
template <class T, int kNumber, int kShift, class Cursors>
T read(const At<Cursors>& at) {
  const auto cursor = numbered<kNumber>(at.cursors);
  constexpr int kBeyond = kShift - decltype(cursor)::kExtraSteps;
  if ((kShift < 0 && !at.has_before(-kShift)) || (kBeyond > 0 && !at.has_after(kBeyond))) return {};
  const auto stored = cursor[at.index + kShift];
  return bit_cast<T>(stored);
}

// A stage takes any type of its own size.
template <int kNumber, class Cursors, class T>
void write(const At<Cursors>& at, T value) {
  const auto cursor = numbered<kNumber>(at.cursors);
  cursor[at.index] = bit_cast<typename decltype(cursor)::Value>(value);
}

// An element of several fields, which moves in one instruction.
template <class T, int kFields>
struct alignas(sizeof(T) * kFields) Element {
  T fields[kFields];
};

}  // namespace jax_scan
