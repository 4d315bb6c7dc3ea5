// Stages a tile's arrays in shared memory, and lets each thread walk its part of one sequence.
#pragma once

#include "scan/scan_operand.cuh"
#include "scan/sweep.cuh"
#include "scan/thread_scan.cuh"

namespace jax_scan {

template <class Config, class Arrays = typename Config::Arrays>
class ScanTile;

template <class Config, int... kNumbers, class... Kinds, bool... kLoaded, class... Ends>
class ScanTile<Config, List<Array<kNumbers, Kinds, kLoaded, Ends>...>> {
  template <int kNumber, class Kind, bool kIsLoaded, class End>
  using Own = Operand<Config, Array<kNumber, Kind, kIsLoaded, End>>;

  // Each stage starts on a line. They are not base classes, since the conversion to one tests for
  // null, which hides from the compiler that the address is in shared memory.
  template <class Stage>
  static constexpr int kLines = sizeof(Stage) > 1 ? (sizeof(Stage) - 1) / kLineBytes + 1 : 0;
  static constexpr int lines_before(int number) {
    return (
        (kNumbers < number ? kLines<typename Own<kNumbers, Kinds, kLoaded, Ends>::Storage> : 0) +
        ...);
  }

 public:
  struct Arguments : Numbered<kNumbers, typename Own<kNumbers, Kinds, kLoaded, Ends>::Argument>... {
  };
  struct alignas(kLineBytes) Storage {
    char bytes[lines_before(sizeof...(kNumbers)) * kLineBytes];
  };

  ScanTile(Storage& storage, const Arguments& arguments, const Frame& frame)
      : frame_(frame),
        operands_{{{*reinterpret_cast<typename Own<kNumbers, Kinds, kLoaded, Ends>::Storage*>(
                        storage.bytes + lines_before(kNumbers) * kLineBytes),
                    numbered<kNumbers>(arguments), frame}}...} {}

  void load() const { (numbered<kNumbers>(operands_).load(), ...); }
  void prefetch_into_l2() const { (numbered<kNumbers>(operands_).prefetch_into_l2(), ...); }
  void store() const { (numbered<kNumbers>(operands_).store(), ...); }

  template <class Sweep, class Op = typename Sweep::Op>
  Span<Op> reduce(const Part& part) const {
    Either<Op::kIsChecked, ScreenedTotal<Op>, Prefix<Op, 0>> total;
    const bool has_start = walk<Sweep, false, Config::kBatch>(part, total);
    Span<Op> span{total.value(), has_start};
    if constexpr (Op::kIsChecked) span.doubtful = total.doubtful();
    return span;
  }

  // `prefix` holds all that precedes the part. The walk takes kBatch items at a time.
  template <class Sweep, int kBatch = Config::kBatch, class Running>
  void scan(const Part& part, Running& prefix) const {
    walk<Sweep, true, kBatch>(part, prefix);
  }

  template <class Sweep>
  void store_total(const Part& part, typename Sweep::State total) const {
    const Cursors cursors = cursors_at(part, 0);
    Sweep::store(at(cursors, 0), {}, bit_cast<typename Sweep::Result>(total));
  }

 private:
  struct Operands : Numbered<kNumbers, Own<kNumbers, Kinds, kLoaded, Ends>>... {};
  struct Cursors : Numbered<kNumbers, typename Own<kNumbers, Kinds, kLoaded, Ends>::Walker>... {};

  // `step` counts from the tile's first in memory.
  Cursors cursors_at(const Part& part, int step) const {
    return {{numbered<kNumbers>(operands_).cursor(part.slice, step, part.column)}...};
  }
  At<Cursors> at(const Cursors& cursors, int step) const {
    const i64 start = frame_.box.step + step, far = At<Cursors>::kFar;
    return {cursors, 0, int(lesser(start, far)), int(lesser(frame_.shape.n - 1 - start, far)),
            start};
  }

  // Feeds the part's items to `prefix`, and says whether a segment began among them. Both passes of
  // a scan share this loop, so they round alike.
  template <class Sweep, bool kWrite, int kBatch, class Running>
  bool walk(const Part& part, Running& prefix) const {
    const int step = Sweep::kReverse ? frame_.box.steps - 1 - part.step : part.step;
    const Cursors cursors = cursors_at(part, step);
    const At<Cursors> start = at(cursors, step);
    // In a large input, which prefetches, few items are near a sequence's ends. They go singly, so
    // that a batch tests for no end. A float sum keeps its batches, on which its rounding depends.
    constexpr bool kSplits = Config::kPrefetch > 0 && kBatch > 1 && !Sweep::Op::kIsFloatSum;
    constexpr int kClear = kSplits ? Sweep::kReach : 0;

    typename Sweep::State init{};
    if constexpr (Sweep::kHasInit) {
      const bool opens = !frame_.has_earlier() && part.step == 0;
      if (opens || Sweep::kSegmented) init = Sweep::init(start);
      if (opens) prefix.append(init);
    }
    bool has_start = false;

    const auto walk_batch = [&](int first, auto size) {
      constexpr int kSize = decltype(size)::value;
      const auto item = [&](int number) {
        return start.moved(Sweep::kReverse ? -number : number, kSize > 1 ? kClear : 0);
      };
      // All reads come first: the compiler will not move them past the writes.
      typename Sweep::Loaded loaded[kSize];
#pragma unroll
      for (int k = 0; k < kSize; ++k) loaded[k] = Sweep::load(item(first + k));
#pragma unroll
      for (int k = 0; k < kSize; ++k) {
        if (Sweep::kSegmented && loaded[k].starts) {
          has_start = true;
          prefix.restart();
          if constexpr (Sweep::kHasInit) prefix.append(init);
        }
        if constexpr (!Sweep::kExclusive) prefix.append(loaded[k].item);
        if constexpr (kWrite) {
          const auto result = bit_cast<typename Sweep::Result>(Sweep::Op::result(prefix.value()));
          Sweep::store(item(first + k), loaded[k], result);
        }
        if constexpr (Sweep::kExclusive) prefix.append(loaded[k].item);
      }
      prefix.end_batch();
    };

    const int behind = Sweep::kReverse ? start.after : start.before;
    const int ahead = Sweep::kReverse ? start.before : start.after;
    const int end = kClear ? lesser(part.count, ahead + 1 - kClear) : part.count;
    int done = 0;
    // The first round takes the items near the start, and the second all that are left.
#pragma unroll 1
    for (int round = kClear == 0; round < 2; ++round) {
      if (round > 0) {
#pragma unroll 1
        for (; done + kBatch <= end; done += kBatch) walk_batch(done, Constant<kBatch>{});
      }
      const int last = round > 0 ? part.count : lesser(kClear - behind, part.count);
#pragma unroll 1
      for (; kBatch > 1 && done < last; ++done) walk_batch(done, Constant<1>{});
    }
    return has_start;
  }

  const Frame frame_;
  const Operands operands_;
};

}  // namespace jax_scan
