// Messages between blocks, through global memory that is zeroed before the launch.
#pragma once

#include "core/common.cuh"

namespace jax_scan {

// A closed value is complete: its reader needs nothing that precedes it.
enum Status : u32 { kPending = 0, kOpen = 1, kClosed = 2 };

// One message. Every 8-byte word holds 4 bytes of the value beside the status, so no fence is
// needed: words that agree on the status belong to one publication.
template <class Value>
class Slot {
  using Words = WordsOf<Value>;
  static constexpr u32 kDoubtful = 4;  // beside the status; see doubt.cuh

 public:
  // Publications that differ come from one thread, so they land in order.
  void publish(bool closed, const Value& value, bool doubtful = false) {
    const auto pieces = bit_cast<Words>(value);
    const u32 flags = (closed ? kClosed : kOpen) | (doubtful ? kDoubtful : 0);
#pragma unroll
    for (int i = 0; i < Words::kCount; ++i) {
      store_relaxed(words_ + i, u64(flags) << 32 | pieces.words[i]);
    }
  }

  // Returns a message that counts as published already.
  static Slot settled() {
    Slot slot;
#pragma unroll
    for (u64& word : slot.words_) word = u64(kClosed) << 32;
    return slot;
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

  bool doubtful() const { return words_[0] >> 32 & kDoubtful; }

  Value value() const {
    Words pieces;
#pragma unroll
    for (int i = 0; i < Words::kCount; ++i) pieces.words[i] = u32(words_[i]);
    return bit_cast<Value>(pieces);
  }

 private:
  u64 words_[Words::kCount] = {};
};

// A message of floats that is published once and is never closed, in half the room. Each word is
// stored inverted, so that zero can mean pending. A doubtful value is of no use, so a first word of
// one stands for it. The two NaNs that would be stored so become another.
template <class Value>
class BareSlot {
  using Words = WordsOf<Value>;
  static constexpr u32 kDoubtful = 1;

 public:
  void publish(bool /*closed*/, const Value& value, bool doubtful = false) {
    const auto pieces = bit_cast<Words>(value);
#pragma unroll
    for (int i = 0; i < Words::kCount; ++i) {
      const u32 word = greater(~pieces.words[i], kDoubtful + 1);
      store_relaxed(words_ + i, i == 0 && doubtful ? kDoubtful : word);
    }
  }

  static BareSlot settled() {
    BareSlot slot;
#pragma unroll
    for (u32& word : slot.words_) word = ~0u;
    return slot;
  }

  BareSlot snapshot() const {
    BareSlot copy;
#pragma unroll
    for (int i = 0; i < Words::kCount; ++i) copy.words_[i] = load_relaxed(words_ + i);
    return copy;
  }

  Status status() const {
    bool whole = true;
#pragma unroll
    for (const u32 word : words_) whole &= word != 0;
    return whole ? kOpen : kPending;
  }

  bool doubtful() const { return words_[0] == kDoubtful; }

  Value value() const {
    Words pieces;
#pragma unroll
    for (int i = 0; i < Words::kCount; ++i) pieces.words[i] = ~words_[i];
    return bit_cast<Value>(pieces);
  }

 private:
  u32 words_[Words::kCount] = {};
};

// One thread's view of `count` slots, at most kMost, that lie `pitch` apart.
template <class Message, int kMost>
class Watch {
 public:
  Watch(const Message* first, int pitch) : first_(first), pitch_(pitch) {
#pragma unroll
    for (Message& message : seen_) message = Message::settled();
  }
  Watch(const Message* first, int pitch, int count) : Watch(first, pitch) { glance(count); }

  // Takes a first look, without waiting for it.
  void glance(int count) {
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      if (i < count) seen_[i] = first_[i * pitch_].snapshot();
    }
  }

  // Waits until all are published, and the first has at least that status.
  void wait(Status of_first) {
    const auto lacks = [&](int i) { return seen_[i].status() < (i ? kOpen : of_first); };
    while (true) {
      bool waiting = false;
#pragma unroll
      for (int i = 0; i < kMost; ++i) waiting |= lacks(i);
      if (!waiting) return;
      keep_polling();
#pragma unroll
      for (int i = 0; i < kMost; ++i) {
        if (lacks(i)) seen_[i] = first_[i * pitch_].snapshot();
      }
    }
  }

  const Message& operator[](int i) const { return seen_[i]; }

 private:
  const Message* first_;
  int pitch_;
  Message seen_[kMost];
};

}  // namespace jax_scan
