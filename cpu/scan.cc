// Shares a scan among threads. A strip is some adjacent columns of one slice, and is cut along its
// steps into tiles, whose size depends on the shape alone. So do the results' bits.
#include "scan.h"

#include <memory>

#include "scan_tile.h"

namespace jax_scan {
namespace {

constexpr int kMostColumns = 1024;
constexpr i64 kEnoughStrips = 8;

template <class Op, int kColumns>
class Scan {
  using Value = typename Op::Value;

  // Passes the carries of one strip from each tile to the next.
  struct alignas(64) Relay {
    std::atomic<i64> next_link = 0;
    Value carries[kColumns] = {};
  };

  // Whole strips, or one tile and its strip's relay.
  struct Task {
    i64 first_strip, end_strip, first_link, end_link;
    Relay* relay;
  };

 public:
  explicit Scan(const ScanCall& call)
      : call_(call),
        across_(ceil_div(call.x.inner, kColumns)),
        width_(ceil_div(call.x.inner, across_)),
        steps_(ceil_div(tuning.piece, width_)),
        links_(ceil_div(call.x.n, steps_)),
        strips_(call.x.outer * across_) {}

  void run(const Threads& threads) const {
    // A relay changes how other operators round, so for them the threads must not decide.
    const bool may_choose = Op::kIsExact || Op::kIsFloatSum;
    if (links_ > 1 && strips_ < (may_choose ? threads.count() : kEnoughStrips)) {
      const auto relays = std::make_unique<Relay[]>(strips_);
      threads.run(strips_ * links_, [&](i64 task) {
        const i64 strip = task % strips_, link = task / strips_;
        work({strip, strip + 1, link, link + 1, &relays[strip]});
      });
      return;
    }
    const i64 share = ceil_div(steps_, call_.x.n);
    threads.run(ceil_div(strips_, share), [&](i64 task) {
      work({task * share, std::min((task + 1) * share, strips_), 0, links_, nullptr});
    });
  }

 private:
  // If a strip is a whole slice in one tile, the tile takes up to `most` of them.
  Tile tile_at(i64 strip, i64 link, i64 most) const {
    const i64 slice = strip / across_, step = link * steps_, column = strip % across_ * width_;
    return {slice,
            step,
            column,
            links_ == 1 && across_ == 1 ? most : 1,
            std::min(steps_, call_.x.n - step),
            std::min(width_, call_.x.inner - column)};
  }

  // Other loops do not vectorise, so wider vectors would only lengthen the build.
  __attribute__((noinline)) void work(const Task& task) const {
    if constexpr (kColumns > 1 ? std::is_arithmetic_v<Value> : std::is_same_v<Op, Add<float>>) {
      vectorised([&] { scan_tiles(task); });
    } else {
      scan_tiles(task);
    }
  }

  void scan_tiles(const Task& task) const {
    Walker<Op, kColumns> walker;
    Tile tile{};
    for (i64 strip = task.first_strip; strip < task.end_strip; strip += tile.slices) {
      for (i64 link = task.first_link; link < task.end_link; ++link) {
        tile = tile_at(strip, link, task.end_strip - strip);
        if (task.relay) {
          pass_on(walker, tile, link, *task.relay);
        } else if (link > 0) {
          for (i64 c = 0; c < tile.columns; ++c) walker.start_from(c, walker.value(c));
        }
        walker.scan(call_, tile);
      }
    }
  }

  // Hands the carry on before writing anything. The scan then finds the tile in its cache.
  void pass_on(Walker<Op, kColumns>& walker, const Tile& tile, i64 link, Relay& relay) const {
    walker.reduce(call_, tile);
    wait_until([&] { return relay.next_link.load(std::memory_order_acquire) == link; });
    for (i64 c = 0; c < tile.columns; ++c) {
      const Value carry = relay.carries[c];
      relay.carries[c] = walker.after(c, carry);
      walker.start_from(c, carry);
    }
    relay.next_link.store(link + 1, std::memory_order_release);
  }

  const ScanCall& call_;
  const i64 across_, width_, steps_, links_, strips_;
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
