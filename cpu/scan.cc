// Shares a scan among threads. A strip is some adjacent columns of one slice, and is cut along its
// steps into tiles, whose size depends on the shape alone. So do the results' bits.
//
// A carry that is made from tiles' totals can overflow or underflow where a serial loop does not.
// So each is compared with the state that the tile before it really ended in, and a strip where any
// differs is scanned again, whole.
#include "scan.h"

#include <optional>
#include <vector>

#include "scan_tile.h"

namespace jax_scan {
namespace {

constexpr int kMostColumns = 1024;
constexpr i64 kEnoughStrips = 8;
constexpr i64 kMostTiles = 32;  // in a task; with fewer, threads would fault on the same huge pages

template <class Op, int kColumns>
class Scan {
  using Value = typename Op::Value;

  // Tiles are numbered along each strip in turn.
  enum class Phase { kWholeStrips, kReduce, kScanFromCarries, kMisledStrips };

 public:
  explicit Scan(const ScanCall& call)
      : call_(call),
        across_(ceil_div(call.x.inner, kColumns)),
        width_(ceil_div(call.x.inner, across_)),
        steps_(ceil_div(tuning.piece, width_)),
        links_(ceil_div(call.x.n, steps_)),
        strips_(call.x.outer * across_) {}

  // Too few strips are scanned in two phases, between which their tiles' totals become carries.
  void run(const Threads& threads) {
    // That changes how some operators round, so for them the threads must not decide.
    const bool may_choose = Op::kIsExact || Op::kIsFloatSum;
    if (links_ == 1 || strips_ >= (may_choose ? threads.count() : kEnoughStrips)) {
      return share_out(threads, Phase::kWholeStrips, ceil_div(steps_, call_.x.n) * links_);
    }
    spans_.resize(strips_ * links_ * width_);
    const i64 share = std::min(ceil_div(strips_ * links_, threads.count()), kMostTiles);
    share_out(threads, Phase::kReduce, share);
    fold_totals();
    has_misled_.resize(strips_ * links_);
    share_out(threads, Phase::kScanFromCarries, share);
    if (std::count(has_misled_.begin(), has_misled_.end(), true) > 0) {
      share_out(threads, Phase::kMisledStrips, links_);
    }
  }

 private:
  void share_out(const Threads& threads, Phase phase, i64 share) {
    threads.run(ceil_div(strips_ * links_, share), [&](i64 task) {
      const i64 first = task * share, end = std::min(first + share, strips_ * links_);
      if (phase == Phase::kMisledStrips &&
          !std::count(&has_misled_[first], &has_misled_[first] + links_, true))
        return;
      // A product of gates would linger among the subnormal numbers, where arithmetic is slow. So
      // it may be flushed to zero, and the comparison catches any case in which that matters.
      std::optional<GradualUnderflow> underflow;
      if (phase != Phase::kReduce || Op::kIsFloatSum || !Op::kCanMislead) underflow.emplace();
      // Other loops do not vectorise, so wider vectors would only lengthen the build.
      if constexpr (kColumns > 1 ? std::is_arithmetic_v<Value> : std::is_same_v<Op, Add<float>>) {
        vectorised([&] { walk_tiles(phase, first, end); });
      } else {
        walk_tiles(phase, first, end);
      }
    });
  }

  void fold_totals() {
    const GradualUnderflow underflow;
    for (i64 i = width_; i < i64(spans_.size()); ++i) spans_[i].follow(spans_[i - width_]);
  }

  // If a strip is a whole slice in one tile, the tile takes up to `most` of them.
  Tile tile_at(i64 number, i64 most) const {
    const i64 strip = number / links_, step = number % links_ * steps_,
              column = strip % across_ * width_;
    return {strip / across_,
            step,
            column,
            links_ == 1 && across_ == 1 ? most : 1,
            std::min(steps_, call_.x.n - step),
            std::min(width_, call_.x.inner - column)};
  }

  void walk_tiles(Phase phase, i64 first, i64 end) {
    Walker<Op, kColumns> walker;
    for (i64 number = first; number < end;) {
      const Tile tile = tile_at(number, end - number);
      if (phase == Phase::kReduce) {
        walker.reduce(call_, tile);
        for (i64 c = 0; c < tile.columns; ++c) spans_[number * width_ + c] = walker.span(c);
      } else {
        scan_tile(walker, tile, phase == Phase::kScanFromCarries ? number : kContinues);
      }
      number += tile.slices;
    }
  }

  // Scans tile `number` from its carries, or with kContinues, from where `walker` stopped.
  void scan_tile(Walker<Op, kColumns>& walker, const Tile& tile, i64 number) {
    constexpr bool kMayOverflow = Op::kIsFloatSum && Op::kCanMislead;
    const i64 continued = tile.step > 0 ? tile.columns : 0;
    Value carries[kColumns];
    for (i64 c = 0; c < continued; ++c) {
      carries[c] = number == kContinues ? walker.value(c) : spans_[(number - 1) * width_ + c].value;
      walker.start_from(c, carries[c]);
    }
    walker.scan(call_, tile);
    bool is_in_order = false;
    if constexpr (kMayOverflow) {  // a column whose own sum overflowed is scanned again, in order
      for (i64 c = 0; c < continued; ++c) is_in_order |= walker.has_overflowed(c);
      for (i64 c = 0; is_in_order && c < continued; ++c) {
        walker.has_overflowed(c) ? walker.start_in_order_from(c, carries[c])
                                 : walker.start_from(c, carries[c]);
      }
      if (is_in_order) walker.scan(call_, tile);
    }
    if constexpr (Op::kCanMislead) {
      for (i64 c = 0; number != kContinues && c < tile.columns; ++c) {
        if (is_in_order || !agree(walker.value(c), spans_[number * width_ + c].value))
          has_misled_[number] = true;
      }
    }
  }

  static constexpr i64 kContinues = -1;

  const ScanCall& call_;
  const i64 across_, width_, steps_, links_, strips_;
  std::vector<Span<Op>> spans_;   // for each tile and column
  std::vector<char> has_misled_;  // for each tile, whether the carry out of it is wrong
};

template <class T>
constexpr bool kIsComplex = !std::is_arithmetic_v<T>;

template <class T>
void scan_items(std::string_view op, const ScanCall& call, const Threads& threads) {
  const auto run = [&](auto chosen) {
    using Op = decltype(chosen);
    expect(Op::kHasGate == (call.gate.data != nullptr));
    call.x.inner == 1 ? Scan<Op, 1>(call).run(threads) : Scan<Op, kMostColumns>(call).run(threads);
  };
  if constexpr (!kIsComplex<T>) {
    if (op == "min") return run(Min<T>{});
    if (op == "max") return run(Max<T>{});
  }
  if constexpr (std::is_integral_v<T> && std::is_signed_v<T>) {
    return scan_items<std::make_unsigned_t<T>>(op, call, threads);
  } else {
    if (op == "add") return run(Add<T>{});
    if (op == "mul") return run(Mul<T>{});
    if (op == "affine") return run(Affine<T>{});
    if (op == "adjoint") return run(Affine<T, !std::is_integral_v<T>>{});
    if constexpr (std::is_integral_v<T>) {
      if (op == "and") return run(And<T>{});
      if (op == "or") return run(Or<T>{});
      if (op == "xor") return run(Xor<T>{});
    } else if constexpr (!kIsComplex<T>) {
      if (op == "logaddexp") return run(LogAddExp<T>{});
    }
    expect(false);
  }
}

}  // namespace

void scan(std::string_view op, const ScanCall& call, const Threads& threads) {
  const Array &x = call.x, &result = call.result;
  if (x.rows() * x.n == 0) return;
  expect(result.outer == x.outer && result.n == x.n && result.inner == x.inner);
  expect(call.init.n == 1 && (call.init.data || !call.exclusive));
  for (const Array* other : {&call.gate, &call.starts, &call.init, &result}) {
    const auto fits = [&](i64 Array::* size) {
      return other->*size == 1 || other->*size == x.*size;
    };
    const auto type = other == &call.starts ? ffi::PRED : x.type;
    expect(!other->data ||
           (other->type == type && fits(&Array::outer) && fits(&Array::n) && fits(&Array::inner)));
  }
  switch (x.type) {
    case ffi::S32:
      return scan_items<i32>(op, call, threads);
    case ffi::U32:
      return scan_items<u32>(op, call, threads);
    case ffi::S64:
      return scan_items<i64>(op, call, threads);
    case ffi::U64:
      return scan_items<u64>(op, call, threads);
    case ffi::F32:
      return scan_items<float>(op, call, threads);
    case ffi::F64:
      return scan_items<double>(op, call, threads);
    case ffi::C64:
      return scan_items<Complex<float>>(op, call, threads);
    case ffi::C128:
      return scan_items<Complex<double>>(op, call, threads);
    default:
      expect(false);
  }
}

}  // namespace jax_scan
