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
// If what precedes a tile is doubtful (doubt.cuh), it waits instead for the last result of the tile
// before it. So with a checked operator every tile publishes that too.
//
// A tile waits only for blocks of a lower index. Every wait ends because GPUs start the blocks of a
// one-dimensional grid in order, which CUB's scan relies on too.
#pragma once

#include "slots.cuh"
#include "thread_scan.cuh"

namespace jax_scan {

// Chains the tiles of kColumns sequences at a time. See device_scan.cuh for the interface.
template <class Op, int kThreads, int kColumns, int kGroup, int kWindow, bool kSegmented,
          bool kBare>
class LookBackChain {
  using State = typename Op::State;
  using TileSlot = Either<kBare, BareSlot<State>, Slot<State>>;
  using GroupSlot = Slot<Carry<Op>>;
  using Result = typename Op::Result;
  using ResultSlot = Either<kSame<typename Op::Part, float>, BareSlot<Result>, Slot<Result>>;
  static_assert(!kBare || !kSegmented);

  // A group is folded in two steps: a thread for each stretch of it, then the stretches' totals.
  static constexpr int kStretch = lesser<int>(kGroup, greater<int>(32 / sizeof(State), 2));
  static constexpr int kStretches = kGroup / kStretch;
  static_assert(kGroup % kStretch == 0 && kStretches * kColumns <= kThreads);

  // A write to a line that others poll is slow to be seen. So a link's slots, which lie side by
  // side, are followed by unused ones until they fill a line.
  template <class Message>
  static constexpr int kSpacing = (kLineBytes - 1) / (kColumns * sizeof(Message)) + 1;

 public:
  static constexpr int kLevels = 3 + (kStretches > 1);

  struct Argument {
    TileSlot* tiles;    // for each chain, [senders, spacing, columns]; zeroed
    GroupSlot* groups;  // for each chain, [senders / kGroup, spacing, columns]; zeroed
    ResultSlot* lasts;  // for each chain, [senders, columns], if the operator is checked; zeroed
  };

  struct Storage {
    Carry<Op> carries[kColumns];
    Span<Op> totals[kColumns], stretches[kStretches][kColumns];
    bool doubtful_carries[kColumns];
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
        if (kSegmented && total.closed) publish_group(link, link.column, total);
      } else {
        tile_slot(link, link.index, link.column)
            ->publish(total.closed, total.value, total.doubtful);
      }
    }
    if (link.index == 0 && !ends_group) return;

    // The block's last threads each find a column's carry, while its first fold the stretches.
    const int column = thread_index() - (kThreads - kColumns);
    const bool looks_back = u32(column) < u32(link.columns);
    const int window = looks_back ? lesser<u32>(group, kWindow) : 0;
    Watch<GroupSlot, kWindow> groups(group_slot(link, group - window, column),
                                     link.columns * kSpacing<GroupSlot>, window);
    fold_stretch(link);
    sync_block();

    if (looks_back) {
      Span<Op> whole{};
      if (ends_group) {
        whole = known(storage_.totals[column]);
        for_each_within(rank, column, [&](int, Span<Op> earlier) { whole = whole.after(earlier); });
        whole.closed |= group == 0;
        publish_group(link, column, whole);
      }
      bool needs_carry = group > 0;
      if constexpr (kSegmented) {
        for_each_within(rank, column,
                        [&](int, Span<Op> earlier) { needs_carry &= !earlier.closed; });
      }
      if (needs_carry) {
        groups.wait(kClosed);
        Found found = Found::in(groups[0]);
#pragma unroll
        for (int i = 1; i < kWindow; ++i) {
          if (i >= window) break;
          const Found next = Found::in(groups[i]);
          found = groups[i].status() == kClosed
                      ? next
                      : found.then({next.carry.value, false, next.doubtful});
        }
        if (ends_group && !whole.closed) {
          const Found through = found.then(whole);
          group_slot(link, group, column)->publish(true, through.carry, through.doubtful);
        }
        storage_.carries[column] = found.carry;
        if constexpr (Op::kIsChecked) storage_.doubtful_carries[column] = found.doubtful;
      }
    }
    if (group > 0) sync_block();

    if (!link.has_items || link.index == 0) return;
    if constexpr (Op::kIsChecked) {
      Running before_tile;
      hand_over(link, before_tile, level);
      if (before_tile.doubtful()) {
        Watch<ResultSlot, 1> last(last_slot(link, link.index - 1), 0, 1);
        last.wait(kOpen);
        return prefix.prepend(level, {Op::resume(last[0].value()), true});
      }
      // Only a sum needs the pieces apart.
      if constexpr (!Op::kIsFloatSum) return prefix.prepend(level, before_tile.span());
    }
    hand_over(link, prefix, level);
  }

  void finish(const Link& link, Result last) const {
    last_slot(link, link.index)->publish(false, last);
  }

 private:
  // A carry, or a group's total, as a group's slot holds it.
  struct Found {
    Carry<Op> carry;
    bool doubtful;

    static Found in(const GroupSlot& slot) {
      return {slot.value(), Op::kIsChecked && slot.doubtful()};
    }
    Found then(const Span<Op>& total) const {
      return {carry.then(total.value), total.is_doubtful_after({carry.value, true, doubtful})};
    }
  };

  // Prepends all that precedes the tile to `prefix`.
  template <class Running>
  void hand_over(const Link& link, Running& prefix, int level) const {
    bool closed = link.index < kGroup;
    for_each_within(link.index % kGroup, link.column, [&](int step, Span<Op> earlier) {
      prefix.prepend(level + step, earlier);
      closed |= earlier.closed;
    });
    if (closed) return;
    prefix.prepend_carry(level + kLevels - 2, storage_.carries[link.column],
                         Op::kIsChecked && storage_.doubtful_carries[link.column]);
  }

  void publish_group(const Link& link, int column, const Span<Op>& total) const {
    group_slot(link, link.index / kGroup, column)
        ->publish(total.closed, Carry<Op>::of(total.value), total.doubtful);
  }

  static Span<Op> known(const Span<Op>& span) { return span.template known<kSegmented>(); }
  static Span<Op> span_in(const TileSlot& slot) {
    return known({slot.value(), slot.status() == kClosed, slot.doubtful()});
  }

  template <class Message>
  static Message* slot(Message* all, u32 length, const Link& link, u32 index, int column) {
    return all + (link.first_sequence * length + i64(index) * link.columns) * kSpacing<Message> +
           column;
  }
  TileSlot* tile_slot(const Link& link, u32 index, int column) const {
    return slot(argument_.tiles, senders_, link, index, column);
  }
  GroupSlot* group_slot(const Link& link, u32 group, int column) const {
    return slot(argument_.groups, senders_ / kGroup, link, group, column);
  }
  // These are seldom polled, so they need no spacing.
  ResultSlot* last_slot(const Link& link, u32 index) const {
    return argument_.lasts + link.first_sequence * senders_ + i64(index) * link.columns +
           link.column;
  }

  // Folds the tiles of this thread's stretch and column that precede the link.
  void fold_stretch(const Link& link) const {
    const int stretch = thread_index() / kColumns, column = thread_index() % kColumns;
    const int count = int(link.index % kGroup) - stretch * kStretch;
    if (count <= 0 || column >= link.columns) return;
    if constexpr (kSegmented) {  // most runs are short, and then one tile is all to wait for
      Watch<TileSlot, 1> previous(tile_slot(link, link.index - 1, column), 0, 1);
      previous.wait(kOpen);
      if (previous[0].status() == kClosed) {
        storage_.stretches[stretch][column] = span_in(previous[0]);
        return;
      }
    }
    Watch<TileSlot, kStretch> tiles(tile_slot(link, link.index - count, column),
                                    link.columns * kSpacing<TileSlot>, count);
    tiles.wait(kOpen);
    storage_.stretches[stretch][column] =
        fold_spans<kStretch, true>(count, [&](int i) { return span_in(tiles[i]); });
  }

  // Visits what precedes a tile in its group: within its own stretch, then the earlier stretches.
  template <class Visit>
  void for_each_within(int rank, int column, Visit visit) const {
    const auto stretch = [&](int i) { return known(storage_.stretches[i][column]); };
    if (rank % kStretch > 0) visit(0, stretch(rank / kStretch));
    if (kStretches > 1 && rank >= kStretch)
      visit(1, fold_spans<kStretches - 1, Op::kIsCheap>(rank / kStretch, stretch));
  }

  Storage& storage_;
  const Argument& argument_;
  const u32 senders_;  // all links but the last
};

}  // namespace jax_scan
