// Turns a key into an unsigned rank of the same size, which ascends in the wanted order.
#pragma once

#include <array>

#include "sort.h"

namespace jax_scan {

// Calls visit(an unsigned integer of `bytes`).
template <class Visit>
void with_bits(i64 bytes, Visit visit) {
  switch (bytes) {
    case 1:
      return visit(u8{});
    case 2:
      return visit(u16{});
    case 4:
      return visit(u32{});
    case 8:
      return visit(u64{});
    default:
      expect(false);
  }
}

// Likewise, for an item that only moves, and so may have 16 bytes.
template <class Visit>
void with_item(i64 bytes, Visit visit) {
  bytes == 16 ? visit(std::array<u64, 2>{}) : with_bits(bytes, visit);
}

// One formula serves every type, so that it vectorises without a copy of the loop for each.
template <class Bits>
class Order {
  static constexpr Bits kAll = Bits(~Bits(0)), kMagnitude = kAll / 2, kSign = kMagnitude + 1;

 public:
  explicit Order(const SortKey& key) : reversal_(key.descending ? kAll : 0) {
    Bits infinity = 0;
    switch (key.array.type) {
      case ffi::PRED:
      case ffi::U8:
      case ffi::U16:
      case ffi::U32:
      case ffi::U64:
        return;
      case ffi::S8:
      case ffi::S16:
      case ffi::S32:
      case ffi::S64:
        break;
      case ffi::F16:
        infinity = Bits(0x7c00);
        break;
      case ffi::BF16:
        infinity = Bits(0x7f80);
        break;
      case ffi::F32:
        infinity = Bits(0xffull << 23);
        break;
      case ffi::F64:
        infinity = Bits(0x7ffull << 52);
        break;
      default:
        expect(false);
    }
    sign_ = kSign;
    if (infinity) negation_ = kMagnitude;
    if (infinity && !key.total) infinity_ = infinity, closes_up_ = 1;
  }

  Bits rank(Bits bits) const {
    // Moving the negative floats up by one makes the zeros tie.
    const Bits if_negative = -Bits(bits >= kSign), if_nan = -Bits((bits & kMagnitude) > infinity_);
    const Bits order = (bits ^ sign_ ^ (negation_ & if_negative)) + (closes_up_ & if_negative);
    return (order | if_nan) ^ reversal_;
  }

  bool has_shared() const { return closes_up_; }
  // Whether keys of this rank may differ in their bits. If not, `bits` gives those.
  bool is_shared(Bits rank) const {
    const Bits order = rank ^ reversal_;
    return closes_up_ && (order == kSign || order == kAll);
  }
  Bits bits(Bits rank) const {
    const Bits order = rank ^ reversal_;
    return order < sign_ ? (order - closes_up_) ^ sign_ ^ negation_ : order ^ sign_;
  }

 private:
  Bits reversal_, sign_ = 0, negation_ = 0, closes_up_ = 0, infinity_ = kMagnitude;
};

}  // namespace jax_scan
