// The loader and storer of a scan: stages a tile's operands and results in shared memory, and lets
// each thread walk its part of one sequence.
//
// With kAdjoint it runs the whole backward pass of a linear recurrence. In the direction of travel,
//   result[i] = gate[i - 1] * result[i - 1] + x[i]
//   product[i] = result[i] * state[i + 1]
// where init stands for the state past the end of a segment. Without init, that product is zero.
// So is any product of a zero result, whatever its other factor.
#pragma once

#include "scan/scan_operand.cuh"
#include "scan/thread_scan.cuh"

namespace jax_scan {

// How the boundaries say where the scan starts afresh.
enum BoundaryKind { kNoBoundaries, kKeys, kStarts, kEnds };

template <class Config>
class ScanTile {
  using Op = typename Config::Op;
  using Out = typename Config::Out;
  static constexpr BoundaryKind kBoundaryKind = Config::kBoundaryKind;
  static constexpr bool kAdjoint = Config::kAdjoint;
  static constexpr bool kHasInit = !kSame<typename Config::Init, Absent>;
  static constexpr bool kHasProduct = !kSame<typename Config::State, Absent>;
  static constexpr bool kBoundariesLag = kBoundaryKind == kKeys || kBoundaryKind == kEnds;
  static_assert(!kHasProduct || kBoundaryKind == kNoBoundaries || kBoundaryKind == kEnds);

  using X = Operand<Config, typename Config::X>;
  using Gate = Operand<Config, typename Config::Gate, kAdjoint ? kBehind : kOwn>;
  using Boundaries = Operand<Config, typename Config::Boundaries, kBoundariesLag ? kBehind : kOwn>;
  using Init = Operand<Config, typename Config::Init>;
  using State = Operand<Config, typename Config::State, kAhead>;
  static constexpr bool kOfTuples = kIsTuple<typename Config::X>;
  using Output = Either<kOfTuples, X, Operand<Config, Staged<Out, true, true>>>;

  // The first output overwrites x, if their types agree.
  static constexpr bool kInPlace = kSame<typename X::Value, Out>;
  static constexpr int kOutputs = Config::kHasResult + kHasProduct;
  static_assert(kInPlace || kOutputs == 1);

 public:
  struct Arguments {
    typename X::Argument x;
    typename Gate::Argument gate;
    typename Boundaries::Argument boundaries;
    typename Init::Argument init;
    typename State::Argument state;
    typename Output::Argument outputs[kOutputs];  // the result, then the product
  };

  struct Storage {
    typename X::Storage x;
    typename Gate::Storage gate;
    typename State::Storage state;
    typename Boundaries::Storage boundaries;
    typename Init::Storage init;
    Either<kInPlace && kOutputs == 1, char, typename Output::Storage> spare;
  };

  ScanTile(Storage& storage, const Arguments& arguments, const Frame& frame)
      : frame_(frame),
        x_(storage.x, arguments.x, frame),
        gate_(storage.gate, arguments.gate, frame),
        boundaries_(storage.boundaries, arguments.boundaries, frame),
        init_(storage.init, arguments.init, frame),
        state_(storage.state, arguments.state, frame),
        first_(output_storage<0>(storage), arguments.outputs[0], frame),
        last_(output_storage<kOutputs - 1>(storage), arguments.outputs[kOutputs - 1], frame) {}

  void load() const {
    for_each_input([](const auto& input) { input.load(); });
  }

  void prefetch_into_l2() const {
    for_each_input([](const auto& input) { input.prefetch_into_l2(); });
  }

  void store() const {
    first_.store();
    if constexpr (kOutputs == 2) last_.store();
  }

  Span<Op> reduce(const Part& part) const {
    Either<Op::kIsChecked, ScreenedTotal<Op>, Prefix<Op, 0>> total;
    const bool has_start = walk<false, Config::kBatch>(part, total);
    Span<Op> span{total.value(), has_start};
    if constexpr (Op::kIsChecked) span.doubtful = total.doubtful();
    return span;
  }

  // `prefix` holds all that precedes the part. The walk takes kBatch items at a time.
  template <int kBatch = Config::kBatch, class Running>
  void scan(const Part& part, Running& prefix) const {
    walk<true, kBatch>(part, prefix);
  }

 private:
  template <int kOutput>
  static auto& output_storage(Storage& storage) {
    if constexpr (kInPlace && kOutput == 0) {
      return storage.x;
    } else {
      return storage.spare;
    }
  }

  template <class Action>
  void for_each_input(Action action) const {
    action(x_), action(gate_), action(boundaries_), action(state_);
  }

  // A value is cast to the result's type first, and only then widened. But a float that already
  // has the accumulator's type keeps its precision.
  template <class T>
  static Wide<Out> number(T value) {
    if constexpr (kOfTuples && kSame<T, bool>) {  // an absent operand
      return {};
    } else if constexpr (kSame<T, bool>) {
      return convert<Wide<Out>>(value);
    } else if constexpr (kIsFloat<T> && kSame<T, Wide<Out>>) {
      return value;
    } else {
      return widen(convert<Out>(value));
    }
  }

  // Feeds the part's items to `prefix`, and says whether a segment began among them. Both passes
  // share this loop, so they round alike.
  template <bool kWrite, int kBatch, class Running>
  bool walk(const Part& part, Running& prefix) const {
    const bool opens = !frame_.has_earlier && part.step == 0;
    const int final_item = frame_.has_later ? -1 : frame_.box.steps - 1 - part.step;
    const auto x = x_.cursor(part);
    const auto gates = gate_.cursor(part);
    const auto boundaries = boundaries_.cursor(part);
    const auto states = state_.cursor(part);
    const auto results = first_.cursor(part), products = last_.cursor(part);

    constexpr bool kSeeds = kHasInit && !kAdjoint;
    Wide<Out> init{};
    if (kAdjoint ? kWrite : opens || kBoundaryKind != kNoBoundaries)
      init = number(init_.cursor(part)[0]);
    if (kSeeds && opens) prefix.append(Op::state(init, {}));

    // A sequence's first item has nothing behind it, and nothing depends on what it finds there.
    auto last_boundary = widen(boundaries[kBoundariesLag && !opens ? -1 : 0]);
    auto last_gate = number(gates[kAdjoint && !opens ? -1 : 0]);
    bool has_start = false;

    const auto walk_batch = [&](int first, auto size) {
      constexpr int kSize = decltype(size)::value;
      // All reads come first: the compiler will not move them past the writes.
      typename Op::State items[kSize];
      Wide<Out> factors[kSize];
      bool starts[kSize], ends[kSize];
#pragma unroll
      for (int k = 0; k < kSize; ++k) {
        const auto boundary = widen(boundaries[first + k]);
        const auto gate = number(gates[first + k]);
        items[k] = Op::state(number(x[first + k]), kAdjoint ? last_gate : gate);
        if constexpr (kBoundaryKind == kKeys) {
          starts[k] = boundary != last_boundary;
        } else {
          starts[k] = kBoundaryKind == kEnds ? last_boundary : boundary;
          ends[k] = boundary || first + k == final_item;
          if (kWrite && kHasProduct) factors[k] = ends[k] ? init : number(states[first + k + 1]);
        }
        last_boundary = boundary;
        last_gate = gate;
      }
#pragma unroll
      for (int k = 0; k < kSize; ++k) {
        if (starts[k]) {
          has_start = true;
          prefix.restart();
          if constexpr (kSeeds) prefix.append(Op::state(init, {}));
        }
        if constexpr (!Config::kExclusive) prefix.append(items[k]);
        if constexpr (kWrite) {
          const Wide<Out> result = Op::result(prefix.value());
          if constexpr (Config::kHasResult) results[first + k] = convert<Out>(result);
          if constexpr (kHasProduct) {
            const bool is_zero =
                (!kHasInit && ends[k]) | (result == Wide<Out>{}) | (factors[k] == Wide<Out>{});
            products[first + k] = convert<Out>(is_zero ? Wide<Out>{} : result * factors[k]);
          }
        }
        if constexpr (Config::kExclusive) prefix.append(items[k]);
      }
      prefix.end_batch();
    };

    int done = 0;
#pragma unroll 1
    for (; done + kBatch <= part.count; done += kBatch) walk_batch(done, Constant<kBatch>{});
#pragma unroll 1
    for (; kBatch > 1 && done < part.count; ++done) walk_batch(done, Constant<1>{});
    return has_start;
  }

  const Frame frame_;
  const X x_;
  const Gate gate_;
  const Boundaries boundaries_;
  const Init init_;
  const State state_;
  const Output first_, last_;
};

}  // namespace jax_scan
