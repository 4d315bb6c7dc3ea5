// Says where a stream's elements lie in a block's shared memory.
//
// A box covers a block's lanes, a chunk of steps and all fields. Its axes keep the order that they
// have in the array, so it is copied by adjacent threads that touch adjacent elements.
#pragma once

#include "core/common.cuh"

namespace jax_scan {

// What an axis counts, if it is not one of the lanes' axes, which are numbered from 0. A span is
// the steps between two saved carries.
enum Role { kStepAxis = -1, kSpanAxis = -2, kFieldAxis = -3, kMemberAxis = -4 };

// kPitch is the axis's stride in shared memory. Along it an element's number, or for an axis of
// fields the field's number, grows by kUnit.
template <int kItsRole, int kItsExtent, int kItsPitch, int kItsUnit>
struct Axis {
  static constexpr int kRole = kItsRole, kExtent = kItsExtent, kPitch = kItsPitch, kUnit = kItsUnit;

  // The numbers are below kCount, so the slowest axis needs no remainder.
  template <int kCount>
  static int of(u32 number) {
    return kUnit * kExtent == kCount ? number / kUnit : number / kUnit % kExtent;
  }
};

template <class... Each>
struct Axes {};

// kOffset is the box's place in bytes among the others.
template <class T, int kOffset, class Placed>
struct Box;

template <class T, int kOffset, class... Placed>
struct Box<T, kOffset, Axes<Placed...>> {
  using Element = T;
  static constexpr int kFields = (1 * ... * (Placed::kRole == kFieldAxis ? Placed::kExtent : 1));

  static constexpr bool has(int role) { return ((Placed::kRole == role) || ...); }
  static T* start(char* boxes) { return reinterpret_cast<T*>(boxes + kOffset); }

  static T& at(char* boxes, const int* lane, int member, int step, int span, int field) {
    const auto along = [&](auto axis) {
      using Own = decltype(axis);
      if constexpr (Own::kRole >= 0) return lane[Own::kRole];
      if constexpr (Own::kRole == kFieldAxis) return Own::template of<kFields>(field);
      return Own::kRole == kStepAxis ? step : Own::kRole == kSpanAxis ? span : member;
    };
    return start(boxes)[(0 + ... + (along(Placed{}) * Placed::kPitch))];
  }
};

}  // namespace jax_scan
