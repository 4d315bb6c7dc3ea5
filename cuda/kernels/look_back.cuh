// Passes carries between the tiles of a sequence in one pass: decoupled look-back (Merrill and
// Garland, 2016), made repeatable.
//
// A tile publishes its own total as soon as it has it, and later the carry through its end. To find
// its incoming carry it takes the nearest published carry and folds in the totals after that, left
// to right. A published carry is itself such a fold, so the bits do not depend on which was found.
#pragma once

#include "thread_scan.cuh"

namespace jax_scan {

enum Status : u32 { kPending = 0, kTotal = 1, kCarry = 2 };

// One tile's message, zeroed before the launch. Every 8-byte word holds 4 bytes of the value beside
// the status, so no fence is needed: words that agree on the status belong to one publication.
template <class Op>
class Slot {
  using Words = WordsOf<Carry<Op>>;

 public:
  // One thread makes both of a slot's publications, so they land in order.
  void publish(Status status, const Carry<Op>& carry) {
    const auto value = bit_cast<Words>(carry);
#pragma unroll
    for (int i = 0; i < Words::kCount; ++i) {
      store_relaxed(words_ + i, u64(status) << 32 | value.words[i]);
    }
  }

  Status read(Carry<Op>& carry) const {
    Words value;
    u32 status = kTotal | kCarry;
#pragma unroll
    for (int i = 0; i < Words::kCount; ++i) {
      const u64 word = load_relaxed(words_ + i);
      value.words[i] = u32(word);
      status &= word >> 32;
    }
    carry = bit_cast<Carry<Op>>(value);
    return Status(status);
  }

 private:
  u64 words_[Words::kCount];
};

// The most votes in any team of the warp, where the voters of each team are its first members.
template <int kTeam>
int busiest_team(bool vote) {
  u32 voters = ballot(vote);
#pragma unroll
  for (int shift = kTeam; shift < kWarp; shift *= 2) voters |= voters >> shift;
  return count_ones(voters << (kWarp - kTeam));
}

// A team of kTeam adjacent lanes watches the kTeam * kDepth slots before `own`, of which `earlier`
// exist, and returns the carry into its tile. The whole warp calls this; a team with nothing to do
// passes `earlier` = 0 and ignores the result.
//
// The wait ends because tiles are numbered in the order their blocks start: every earlier tile is
// running or done, and publishes its total without waiting.
template <class Op, int kTeam, int kDepth>
Carry<Op> look_back(const Slot<Op>* own, u32 earlier) {
  constexpr int kWindow = kTeam * kDepth;
  const int member = thread_index() % kTeam, leader = thread_index() % kWarp - member;
  const auto team_ballot = [&](bool vote) { return ballot(vote) >> leader & ~0u >> (32 - kTeam); };

  // Slot own[-1 - d] is at distance d, and is held in seen[d / kTeam] by member d % kTeam.
  Carry<Op> seen[kDepth] = {}, carry = {};
  int nearest;  // the distance of the nearest carry, once all nearer slots hold totals
  while (true) {
    Status status[kDepth];
#pragma unroll
    for (int row = 0; row < kDepth; ++row) {
      const int distance = row * kTeam + member;
      status[row] = u32(distance) < earlier ? own[-1 - distance].read(seen[row]) : kCarry;
    }
    nearest = kWindow;
#pragma unroll
    for (int row = kDepth - 1; row >= 0; --row) {
      const u32 stops = team_ballot(status[row] != kTotal);
      const u32 carries = team_ballot(status[row] == kCarry);
      if (stops) {
        nearest = stops & -stops & carries ? row * kTeam + lowest_one(stops) : kWindow;
        carry = seen[row];
      }
    }
    if (!ballot(nearest == kWindow)) break;
    back_off();
  }
  carry = shuffle(carry, leader + nearest % kTeam);

  // This chain of folds delays every later tile, so the shuffles go ahead of it, in batches.
  constexpr int kBatch = lesser<int>(kTeam, greater<int>(1, 32 / sizeof(carry.value)));
#pragma unroll
  for (int row = kDepth - 1; row >= 0; --row) {
    const int count = nearest - row * kTeam;  // members below this hold a total
    const int most = busiest_team<kTeam>(member < count);
#pragma unroll 1
    for (int first = (most - 1) & -kBatch; first >= 0; first -= kBatch) {
      typename Op::State totals[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) totals[i] = shuffle(seen[row].value, leader + first + i);
#pragma unroll
      for (int i = kBatch - 1; i >= 0; --i) carry = carry.then_if(first + i < count, totals[i]);
    }
  }
  return carry;
}

}  // namespace jax_scan
