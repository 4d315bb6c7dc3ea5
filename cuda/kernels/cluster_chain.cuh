// Passes carries between the few tiles of a sequence that run as one cluster (sm_90 and later).
// Each block writes its totals into the later blocks' shared memory, so there is no scratch to
// clear and nothing to poll.
//
// If what precedes a tile is doubtful (doubt.cuh), it waits instead for the last result of the tile
// before it. That one sends it only then, as otherwise the receiver may have ended. Both make the
// same fold of the same totals to decide, and a checked operator rounds alike in both.
#pragma once

#include "thread_scan.cuh"

namespace jax_scan {

// See device_scan.cuh for the interface.
template <class Op, int kColumns, int kLinks, bool kSegmented>
class ClusterChain {
 public:
  static constexpr int kLevels = 1;

  struct Argument {
    i64 unused;
  };

  struct Storage {
    Span<Op> totals[kLinks - 1][kColumns];
    typename Op::Result lasts[Op::kIsChecked ? kColumns : 1];
    u32 have_arrived[Op::kIsChecked ? kColumns : 1];
  };

  // A block's memory may be written only once it has started, which this arrival announces.
  ClusterChain(Storage& storage, const Argument&, u32) : storage_(storage) { arrive_in_cluster(); }

  template <class Running>
  void pass(const Link& link, const Span<Op>& total, Running& prefix, int level) {
    if (Op::kIsChecked && thread_index() < kColumns) storage_.have_arrived[thread_index()] = 0;
    wait_for_cluster();
    if (link.publishes) {
      if constexpr (Op::kIsChecked) storage_.totals[link.index][link.column] = total;
#pragma unroll
      for (u32 later = 1; later < kLinks; ++later) {
        if (later > link.index) *in_block(later, &storage_.totals[link.index][link.column]) = total;
      }
    }
    sync_cluster();

    if (!link.has_items || link.index == 0) return;
    before_ =
        fold_spans<kLinks - 1, Op::kIsCheap>(link.index, [&](int i) { return total_of(i, link); });
    if constexpr (Op::kIsChecked) {
      if (before_.doubtful) {
        while (!load_acquire(storage_.have_arrived + link.column)) back_off();
        return prefix.prepend(level, {Op::resume(storage_.lasts[link.column]), true});
      }
    }
    prefix.prepend(level, before_);
  }

  void finish(const Link& link, typename Op::Result last) const {
    const Span<Op> own = total_of(link.index, link);
    if (!(link.index == 0 ? own : own.after(before_)).doubtful) return;
    *in_block(link.index + 1, storage_.lasts + link.column) = last;
    store_release(in_block(link.index + 1, storage_.have_arrived + link.column), 1);
  }

 private:
  Span<Op> total_of(int index, const Link& link) const {
    return storage_.totals[index][link.column].template known<kSegmented>();
  }

  Storage& storage_;
  Span<Op> before_{};  // the fold of the earlier tiles
};

}  // namespace jax_scan
