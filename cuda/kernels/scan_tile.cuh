// The loader and storer of a scan: stages a tile's keys, inputs and results in shared memory, and
// lets each thread walk its part of one sequence.
#pragma once

#include "thread_scan.cuh"
#include "tile_io.cuh"

namespace jax_scan {

template <class Config>
struct ScanArrays {
  const typename Config::In* inputs[Config::Op::kInputs];
  const typename Config::Key* keys;
  const typename Config::Out* init;
  i64 init_stride;  // 0 for a scalar, 1 for a value per sequence
  typename Config::Out* out;
};

// Consecutive items of one sequence. Steps count in the direction of travel, from the tile's start.
struct Part {
  int slice, column, step, count;
};

template <class Config>
class ScanTile {
  using Op = typename Config::Op;
  using In = typename Config::In;
  using Out = typename Config::Out;
  using Key = typename Config::Key;
  using State = typename Op::State;

  template <class T, int kExtraSteps = 0>
  using StageOf = Stage<T, Config::kThreads, Config::kSlices,
                        Config::kParts * Config::kItems + kExtraSteps, Config::kColumns>;
  using KeyStage = StageOf<Key, 1>;  // with the key before the tile's first
  // A result overwrites its own input where their types allow.
  static constexpr bool kInPlace = kSame<In, Out>;
  static constexpr int kGroup = 4;
  struct Nothing {};

 public:
  struct Storage {
    typename StageOf<In>::Storage inputs[Op::kInputs];
    Either<Config::kKeyed, typename KeyStage::Storage, Nothing> keys;
    Either<kInPlace, Nothing, typename StageOf<Out>::Storage> out;
  };

  // `continues` says that the sequences began in an earlier tile.
  ScanTile(Storage& storage, const ScanArrays<Config>& arrays, const Shape& shape, const Box& box,
           bool continues)
      : storage_(storage), arrays_(arrays), shape_(shape), box_(box), continues_(continues) {}

  void load() const {
    for_each_operand([](const auto& stage, const auto* array) { stage.load(array); });
  }

  void prefetch_into_l2(int threads) const {
    for_each_operand(
        [&](const auto& stage, const auto* array) { stage.prefetch_into_l2(array, threads); });
  }

  void store() const { out_stage().template store<(Config::kPrefetch > 0)>(arrays_.out); }

  Span<Op> reduce(const Part& part) const {
    Prefix<Op, 0> prefix;
    const bool closed = walk<false>(part, prefix);
    return {prefix.value(), closed};
  }

  // `prefix` holds all that precedes the part.
  template <class Running>
  void scan(const Part& part, Running& prefix) const {
    walk<true>(part, prefix);
  }

 private:
  StageOf<In> input_stage(int input) const { return {storage_.inputs[input], shape_, box_}; }

  StageOf<Out> out_stage() const {
    if constexpr (kInPlace) {
      return input_stage(0);
    } else {
      return {storage_.out, shape_, box_};
    }
  }

  // How far the keys' box starts before the others'.
  int key_lead() const { return continues_ && !Config::kReverse; }

  KeyStage key_stage() const {
    Box box = box_;
    box.step -= key_lead();
    box.steps += continues_;
    return {storage_.keys, shape_, box};
  }

  template <class Action>
  void for_each_operand(Action action) const {
    if constexpr (Config::kKeyed) action(key_stage(), arrays_.keys);
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) action(input_stage(i), arrays_.inputs[i]);
  }

  template <class AnyStage>
  auto cursor(const AnyStage& stage, const Part& part, int lead = 0) const {
    const int step = Config::kReverse ? box_.steps - 1 - part.step : part.step;
    return stage.template cursor<Config::kReverse>(part.slice, step + lead, part.column);
  }

  // Feeds the part's items to `prefix`, and says whether a key changed among them. Both passes
  // share this loop, so they round alike.
  template <bool kWrite, class Running>
  bool walk(const Part& part, Running& prefix) const {
    const bool opens_sequence = !continues_ && part.step == 0;
    State init{};
    if constexpr (Config::kHasInit) {
      const i64 sequence = (box_.slice + part.slice) * shape_.inner + box_.column + part.column;
      if (Config::kKeyed || opens_sequence) {
        init = widen(arrays_.init[sequence * arrays_.init_stride]);
      }
      if (opens_sequence) prefix.append(init);
    }

    Cursor<In> inputs[Op::kInputs];
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) inputs[i] = cursor(input_stage(i), part);
    const Cursor<Out> out = cursor(out_stage(), part);
    Cursor<Key> keys{};
    Wide<Key> last_key{};
    if constexpr (Config::kKeyed) {
      keys = cursor(key_stage(), part, key_lead());
      last_key = widen(keys[opens_sequence ? 0 : -1]);
    }

    bool closed = false;
    const auto walk_group = [&](int first, auto size) {
      constexpr int kSize = decltype(size)::value;
      // All reads come first: the compiler will not move them past the writes.
      State items[kSize];
      bool heads[kSize] = {};
#pragma unroll
      for (int k = 0; k < kSize; ++k) {
        Wide<Out> values[Op::kInputs];
#pragma unroll
        for (int i = 0; i < Op::kInputs; ++i) values[i] = widen(convert<Out>(inputs[i][first + k]));
        items[k] = Op::state(values);
        if constexpr (Config::kKeyed) {
          const Wide<Key> key = widen(keys[first + k]);
          heads[k] = key != last_key;
          last_key = key;
        }
      }
#pragma unroll
      for (int k = 0; k < kSize; ++k) {
        if (heads[k]) {
          closed = true;
          prefix.restart();
          if constexpr (Config::kHasInit) prefix.append(init);
        }
        if constexpr (!Config::kExclusive) prefix.append(items[k]);
        if constexpr (kWrite) out[first + k] = convert<Out>(Op::result(prefix.value()));
        if constexpr (Config::kExclusive) prefix.append(items[k]);
      }
      prefix.end_group();
    };

    int done = 0;
#pragma unroll 2
    for (; done + kGroup <= part.count; done += kGroup) walk_group(done, Constant<kGroup>{});
#pragma unroll 1
    for (; done < part.count; ++done) walk_group(done, Constant<1>{});
    return closed;
  }

  Storage& storage_;
  const ScanArrays<Config>& arrays_;
  const Shape shape_;
  const Box box_;
  const bool continues_;
};

}  // namespace jax_scan
