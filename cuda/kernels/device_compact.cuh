// Lists the indices of each row's nonzero items, in one pass: a scan of their counts says where.
//
// The padding takes no second pass. Think of the row as max(n, size) items, whose zeros take places
// from the far end backwards, as in a partition. They then cover just what the indices leave.
//
// A lane turns kUnitBytes of items into a mask. A warp has kRounds consecutive stretches of 32 such
// units, and expands one at a time in shared memory, from where it writes whole cache lines.
//
// Config names the types (Value, Count, Index), the variant (kAxes, kStacked) and the fields of
// CompactTuning.
#pragma once

#include "block_scan.cuh"
#include "look_back.cuh"
#include "operators.cuh"

namespace jax_scan {

template <class Config>
using CompactChain = LookBackChain<Add<typename Config::Count>, Config::kThreads, 1,
                                   greater(Config::kGroup, 1), Config::kWindow, false, false>;

template <class Config>
struct CompactArguments {
  i64 rows, n, size, tiles;
  const typename Config::Value* x;
  struct {
    i64 length, fill;
    typename Config::Index*
        result;  // [rows, size], or with kStacked a column of [rows, size, kAxes]
  } axes[Config::kAxes];
  typename CompactChain<Config>::Argument chain;
};

template <class Config>
class DeviceCompact {
  using Value = typename Config::Value;
  using Count = typename Config::Count;
  using Index = typename Config::Index;
  using Chain = CompactChain<Config>;
  static constexpr int kThreads = Config::kThreads, kRounds = Config::kRounds;
  static constexpr int kAxes = Config::kAxes, kStride = Config::kStacked ? kAxes : 1;
  static constexpr int kUnitBytes = 32, kUnit = kUnitBytes / sizeof(Value);
  static constexpr int kStretch = kWarp * kUnit, kShare = kRounds * kStretch;  // of a warp
  static constexpr int kWarps = kThreads / kWarp, kTile = kWarps * kShare;
  static constexpr bool kChained = Config::kGroup > 0;  // or else each warp has a row
  using Block = BlockScan<Add<Count>, kThreads, kThreads, 1, false>;

  struct alignas(16) Unit {
    Either<sizeof(Value) == 1, u32, Value> parts[sizeof(Value) == 1 ? kUnit / 4 : kUnit];
  };

  // What a warp reads.
  struct Share {
    i64 row, first;
    u32 tile;
  };

  struct Storage {
    u16 staged[kWarps][kStretch];
    typename Block::Storage block;
    typename Chain::Storage chain;
  };
  static_assert(sizeof(Storage) <= Config::kSharedBytes);

 public:
  explicit DeviceCompact(const CompactArguments<Config>& arguments)
      : args_(arguments), storage_(shared_storage<Storage>()), share_(locate(block_index())) {}

  void run() const {
    if (!kChained && share_.row >= args_.rows) return;
    u32 masks[kRounds];
    read(masks);
    u32 own = 0;
#pragma unroll
    for (const u32 mask : masks) own += count_ones(mask);
    const Count earlier = kChained ? count_before(own) : sum_through_lane(own) - own;
    const i64 before = shuffle(earlier, 0), through = shuffle(Count(earlier + own), kWarp - 1);

    i64 place = before;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (place < lesser(through, args_.size)) place += expand(masks[round], round, place);
    }

    const i64 extent = greater(args_.n, args_.size);
    const auto padding_after = [&](i64 items, i64 nonzeros) {
      return lesser(extent - (clamp(items, extent) - nonzeros), args_.size);
    };
    const i64 start = padding_after(share_.first + kShare, through);
    write(start, padding_after(share_.first, before) - start, [&](int, auto put) {
#pragma unroll
      for (int axis = 0; axis < kAxes; ++axis) put(axis, args_.axes[axis].fill);
    });
  }

 private:
  static i64 clamp(i64 value, i64 most) { return lesser(greater<i64>(value, 0), most); }

  // Units are aligned in memory, so a row's first may start before it.
  Share locate(u32 block) const {
    const u32 warp = thread_index() / kWarp, tile = kChained ? block / u32(args_.rows) : 0;
    const i64 row = kChained ? block % u32(args_.rows) : i64(block) * kWarps + warp;
    return {row, i64(tile) * kTile + (kChained ? warp * kShare : 0) - row * args_.n % kUnit, tile};
  }

  // The row's nonzero items before this thread's, taking each thread's to be adjacent. That is so
  // at the borders of warps.
  Count count_before(Count own) const {
    Prefix<Add<Count>, Block::kLevels + Chain::kLevels> prefix;
    const auto total = Block::scan({own, false}, thread_index(), true, prefix, storage_.block);
    const bool publishes = thread_index() == kThreads - 1 && share_.tile + 1 < args_.tiles;
    Chain(storage_.chain, args_.chain, args_.tiles)
        .pass({share_.tile, share_.row, 1, 0, true, publishes}, total, prefix, Block::kLevels);
    return prefix.value();
  }

  // A block that looks back or writes has no loads in flight, so it fetches a later tile into L2.
  void prefetch_into_l2() const {
    const Share later = locate(block_index() + Config::kPrefetch);
    if (thread_index() % kWarp == 0 && later.first + kShare <= args_.n) {
      prefetch_range(args_.x + later.row * args_.n + later.first, kShare * sizeof(Value));
    }
  }

  void read(u32 (&masks)[kRounds]) const {
    const i64 offset = share_.row * args_.n + share_.first;
    const Value* x = args_.x + offset;
    // From the warp's first item: where the row begins and ends, and where the array does.
    const int begin = clamp(-share_.first, kShare), end = clamp(args_.n - share_.first, kShare);
    const int room = clamp(args_.rows * args_.n - offset, kShare);
    const auto unit_start = [](int round) {
      return round * kStretch + thread_index() % kWarp * kUnit;
    };

    Unit units[kRounds] = {};
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int at = unit_start(round);
      if (at < end && at + kUnit <= room) units[round] = *reinterpret_cast<const Unit*>(x + at);
    }
    if constexpr (Config::kPrefetch > 0) prefetch_into_l2();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) masks[round] = mask_of(units[round]);
    if (begin == 0 && end == kShare) return;

#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int at = unit_start(round);
      const auto below = [&](int limit) { return u32((1ull << clamp(limit - at, kUnit)) - 1); };
      if (at + kUnit > room) {
#pragma unroll 1
        for (int i = at; i < end; ++i) masks[round] |= u32(is_nonzero(x[i])) << (i - at);
      }
      masks[round] &= below(end) & ~below(begin);
    }
  }

  static bool is_nonzero(Value value) { return widen(value) != Wide<Value>{}; }

  static u32 mask_of(const Unit& unit) {
    u32 mask = 0, i = 0;
#pragma unroll
    for (const auto part : unit.parts) {
      if constexpr (sizeof(Value) == 1) {
        // The sum sets the top bit of each nonzero byte, and the product gathers those four.
        const u32 tops = (((part & 0x7f7f7f7f) + 0x7f7f7f7f) | part) & 0x80808080;
        mask |= tops * 0x00204081 >> 28 << 4 * i++;
      } else {
        mask |= u32(is_nonzero(part)) << i++;
      }
    }
    return mask;
  }

  // Writes the indices of one stretch from `place` on, and returns their number.
  int expand(u32 mask, int round, i64 place) const {
    // Where masks are dense, lanes write a unit apart. This spreads them over the banks.
    const auto staged = [&](u32 slot) -> u16& {
      return storage_.staged[thread_index() / kWarp][slot ^ (slot / 64 * 2)];
    };
    u32 slot = sum_through_lane(count_ones(mask));
    const int count = shuffle_word(slot, kWarp - 1);
    while (mask) {
      const int bit = bit_width(mask) - 1;
      mask ^= 1u << bit;
      staged(--slot) = thread_index() % kWarp * kUnit + bit;
    }
    sync_warp();
    write(place, lesser<i64>(count, args_.size - place), [&](int i, auto put) {
      Count rest = share_.first + round * kStretch + staged(i);
#pragma unroll
      for (int axis = kAxes - 1; axis > 0; --axis) {
        const Count length = args_.axes[axis].length;
        put(axis, rest % length);
        rest /= length;
      }
      put(0, rest);
    });
    sync_warp();
    return count;
  }

  // Calls entry(i, put) for `count` places from `place`, where put(axis, index) stores.
  template <class Entry>
  void write(i64 place, int count, Entry entry) const {
    const i64 start = share_.row * args_.size + place;
    const int first = thread_index() % kWarp - int(start % kWarp);
#pragma unroll 2
    for (int i = first; i < count; i += kWarp) {
      if (i < 0) continue;
      entry(i, [&](int axis, Index index) {
        Index* place = args_.axes[axis].result + start * kStride + i * kStride;
        Config::kStreams ? store_streaming(place, index) : void(*place = index);
      });
    }
  }

  const CompactArguments<Config>& args_;
  Storage& storage_;
  const Share share_;
};

}  // namespace jax_scan
