// Arrays as the kernels see them: [outer, n, inner], row-major, with the work along n.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>

#include "xla/ffi/api/ffi.h"

namespace jax_scan {

namespace ffi = xla::ffi;

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i32 = int32_t;
using i64 = int64_t;

// Guards what the planner promises, since a stored program may come from anywhere.
inline void expect(bool condition) {
  if (!condition) {
    throw std::invalid_argument("this call is damaged, or comes from a newer jax_scan");
  }
}

constexpr i64 ceil_div(i64 size, i64 unit) { return (size + unit - 1) / unit; }

template <class To, class From>
To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

struct Array {
  void* data = nullptr;  // null if the array is absent
  ffi::DataType type = ffi::DataType::INVALID;
  i64 outer = 1, n = 1, inner = 1;

  Array() = default;
  Array(const ffi::AnyBuffer& buffer, i64 axis)
      : data(buffer.untyped_data()), type(buffer.element_type()) {
    const auto sizes = buffer.dimensions();
    expect(0 <= axis && axis < i64(sizes.size()));
    for (i64 i = 0; i < i64(sizes.size()); ++i)
      (i < axis ? outer : i == axis ? n : inner) *= sizes[i];
  }

  i64 rows() const { return outer * inner; }
  i64 item_bytes() const { return ffi::ByteWidth(type); }

  // Row r is the n items at (r / inner, :, r % inner), which lie `inner` apart.
  template <class T>
  T* row(i64 r) const {
    return static_cast<T*>(data) + (inner == 1 ? r * n : r / inner * n * inner + r % inner);
  }
};

}  // namespace jax_scan
