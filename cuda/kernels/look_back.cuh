// Passes carries between the tiles of a sequence in one pass: decoupled look-back (Merrill and
// Garland, 2016), made repeatable, on two levels.
//
// Tiles form groups of kGroup. Each tile publishes its total as soon as it has it, and folds the
// totals before it in its group. A group's last tile publishes the group's total, and later the
// carry through the group's end. To find the carry into its group, a tile reads the kWindow groups
// before it, takes the nearest carry, and folds in the totals after that, left to right. A
// published carry is itself such a fold, so the bits do not depend on which was found. Carries thus
// advance by kWindow * kGroup tiles for each trip through L2.
//
// A tile waits only for blocks of a lower index. Every wait ends because GPUs start the blocks of a
// one-dimensional grid in order, which CUB's scan relies on too.
#pragma once

#include "thread_scan.cuh"

namespace jax_scan {

// A closed value needs nothing that precedes it.
enum Status : u32 { kPending = 0, kOpen = 1, kClosed = 2 };

// One message, zeroed before the launch. Every 8-byte word holds 4 bytes of the value beside the
// status, so no fence is needed: words that agree on the status belong to one publication.
template <class Value>
class Slot {
  using Words = WordsOf<Value>;

 public:
  // Publications that differ come from one thread, so they land in order.
  void publish(bool closed, const Value& value) {
    const auto pieces = bit_cast<Words>(value);
#pragma unroll
    for (int i = 0; i < Words::kCount; ++i) {
      store_relaxed(words_ + i, u64(closed ? kClosed : kOpen) << 32 | pieces.words[i]);
    }
  }

  Slot snapshot() const {
    Slot copy;
#pragma unroll
    for (int i = 0; i < Words::kCount; ++i) copy.words_[i] = load_relaxed(words_ + i);
    return copy;
  }

  Status status() const {
    u32 common = kOpen | kClosed;
#pragma unroll
    for (const u64 word : words_) common &= word >> 32;
    return Status(common);
  }

  Value value() const {
    Words pieces;
#pragma unroll
    for (int i = 0; i < Words::kCount; ++i) pieces.words[i] = u32(words_[i]);
    return bit_cast<Value>(pieces);
  }

 private:
  u64 words_[Words::kCount] = {};
};

// One thread's view of `count` slots, at most kMost, that lie `pitch` apart.
template <class Value, int kMost>
class Watch {
 public:
  // Takes a first look, without waiting for it.
  Watch(const Slot<Value>* first, int pitch, int count)
      : first_(first), pitch_(pitch), count_(count) {
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      if (i < count) seen_[i] = first[i * pitch].snapshot();
    }
  }

  // Until all are published, and the first has at least that status.
  void wait(Status of_first) {
    const auto lacks = [&](int i) {
      return i < count_ && seen_[i].status() < (i ? kOpen : of_first);
    };
    while (true) {
      bool waiting = false;
#pragma unroll
      for (int i = 0; i < kMost; ++i) waiting |= lacks(i);
      if (!waiting) return;
      back_off();
#pragma unroll
      for (int i = 0; i < kMost; ++i) {
        if (lacks(i)) seen_[i] = first_[i * pitch_].snapshot();
      }
    }
  }

  const Slot<Value>& operator[](int i) const { return seen_[i]; }

 private:
  const Slot<Value>* first_;
  int pitch_, count_;
  Slot<Value> seen_[kMost];
};

// Chains the tiles of kColumns sequences at a time. See device_scan.cuh for the interface.
template <class Op, int kThreads, int kColumns, int kGroup, int kWindow, bool kSegmented>
class LookBackChain {
  using State = typename Op::State;

  // A group is folded in two steps: a thread for each stretch of it, then the stretches' totals.
  static constexpr int kStretch = lesser<int>(kGroup, greater<int>(32 / sizeof(State), 2));
  static constexpr int kStretches = kGroup / kStretch;
  static_assert(kGroup % kStretch == 0 && kStretches * kColumns <= kThreads);

  // A write to a line that others poll is slow to be seen. So a link's slots, which lie side by
  // side, are followed by unused ones until they fill a line.
  template <class Value>
  static constexpr int kSpacing = (kLineBytes - 1) / (kColumns * sizeof(Slot<Value>)) + 1;

 public:
  static constexpr int kLevels = 3 + (kStretches > 1);

  struct Argument {
    Slot<State>* tiles;       // for each chain, [senders, spacing, columns]; zeroed
    Slot<Carry<Op>>* groups;  // for each chain, [senders / kGroup, spacing, columns]; zeroed
  };

  struct Storage {
    Carry<Op> carries[kColumns];
    Span<Op> totals[kColumns], stretches[kStretches][kColumns];
  };

  LookBackChain(Storage& storage, const Argument& argument, u32 links)
      : storage_(storage), argument_(argument), senders_(links - 1) {}

  template <class Running>
  void pass(const Link& link, const Span<Op>& total, Running& prefix, int level) const {
    const u32 group = link.index / kGroup;
    const int rank = link.index % kGroup;
    const bool ends_group = rank + 1 == kGroup && link.index < senders_;
    if (link.publishes) {
      if (ends_group) {
        storage_.totals[link.column] = total;
        if (kSegmented && total.closed)
          group_slot(link, group, link.column)->publish(true, Carry<Op>::of(total.value));
      } else {
        tile_slot(link, link.index, link.column)->publish(total.closed, total.value);
      }
    }
    if (link.index == 0 && !ends_group) return;

    // The block's last threads each find a column's carry, while its first fold the stretches.
    const int column = thread_index() - (kThreads - kColumns);
    const bool looks_back = u32(column) < u32(link.columns);
    const int window = looks_back ? lesser<u32>(group, kWindow) : 0;
    Watch<Carry<Op>, kWindow> groups(group_slot(link, group - window, column),
                                     link.columns * kSpacing<Carry<Op>>, window);
    fold_stretch(link);
    sync_block();

    if (looks_back) {
      Span<Op> whole{};
      if (ends_group) {
        whole = known(storage_.totals[column]);
        for_each_within(rank, column, [&](int, Span<Op> earlier) { whole = whole.after(earlier); });
        whole.closed |= group == 0;
        group_slot(link, group, column)->publish(whole.closed, Carry<Op>::of(whole.value));
      }
      bool needs_carry = group > 0;
      if constexpr (kSegmented) {
        for_each_within(rank, column,
                        [&](int, Span<Op> earlier) { needs_carry &= !earlier.closed; });
      }
      if (needs_carry) {
        groups.wait(kClosed);
        Carry<Op> carry = groups[0].value();
#pragma unroll
        for (int i = 1; i < kWindow; ++i) {
          if (i >= window) break;
          const Carry<Op> next = groups[i].value();
          carry = groups[i].status() == kClosed ? next : carry.then(next.value);
        }
        if (ends_group && !whole.closed) {
          group_slot(link, group, column)->publish(true, carry.then(whole.value));
        }
        storage_.carries[column] = carry;
      }
    }
    if (group > 0) sync_block();

    if (!link.has_items) return;
    bool closed = group == 0;
    for_each_within(rank, link.column, [&](int step, Span<Op> earlier) {
      prefix.prepend(level + step, earlier);
      closed |= earlier.closed;
    });
    if (!closed) prefix.prepend_carry(level + kLevels - 2, storage_.carries[link.column]);
  }

 private:
  // Lets the compiler drop the flags of a scan without cuts.
  static Span<Op> known(const Span<Op>& span) { return {span.value, kSegmented && span.closed}; }

  template <class Value>
  static Slot<Value>* slot(Slot<Value>* all, u32 length, const Link& link, u32 index, int column) {
    return all + (link.first_sequence * length + i64(index) * link.columns) * kSpacing<Value> +
           column;
  }
  Slot<State>* tile_slot(const Link& link, u32 index, int column) const {
    return slot(argument_.tiles, senders_, link, index, column);
  }
  Slot<Carry<Op>>* group_slot(const Link& link, u32 group, int column) const {
    return slot(argument_.groups, senders_ / kGroup, link, group, column);
  }

  // Folds the tiles of this thread's stretch and column that precede the link.
  void fold_stretch(const Link& link) const {
    const int stretch = thread_index() / kColumns, column = thread_index() % kColumns;
    const int count = int(link.index % kGroup) - stretch * kStretch;
    if (count <= 0 || column >= link.columns) return;
    if constexpr (kSegmented) {  // most runs are short, and then one tile is all to wait for
      Watch<State, 1> previous(tile_slot(link, link.index - 1, column), 0, 1);
      previous.wait(kOpen);
      if (previous[0].status() == kClosed) {
        storage_.stretches[stretch][column] = {previous[0].value(), true};
        return;
      }
    }
    Watch<State, kStretch> tiles(tile_slot(link, link.index - count, column),
                                 link.columns * kSpacing<State>, count);
    tiles.wait(kOpen);
    storage_.stretches[stretch][column] = fold_spans<kStretch>(
        count, [&](int i) { return known({tiles[i].value(), tiles[i].status() == kClosed}); });
  }

  // Visits what precedes a tile in its group: within its own stretch, then the earlier stretches.
  template <class Visit>
  void for_each_within(int rank, int column, Visit visit) const {
    const auto stretch = [&](int i) { return known(storage_.stretches[i][column]); };
    if (rank % kStretch > 0) visit(0, stretch(rank / kStretch));
    if (kStretches > 1 && rank >= kStretch)
      visit(1, fold_spans<kStretches - 1>(rank / kStretch, stretch));
  }

  Storage& storage_;
  const Argument& argument_;
  const u32 senders_;  // all links but the last
};

}  // namespace jax_scan
