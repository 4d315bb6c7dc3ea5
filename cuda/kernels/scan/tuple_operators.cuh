// The scan kernel's operators whose state is the leaves of a user's function.
#pragma once

#include "core/arithmetic.cuh"

namespace jax_scan {

// Keeps one copy of an operator in place of dozens, which would take long to compile. States pass
// in registers.
template <class Function, class State = typename Function::Result>
struct OutOfLine : GeneratedOperator<Function> {
  JAX_SCAN_NOINLINE static State combine(State a, State b) {
    return Function::apply(a, b, nullptr);
  }
};

// A linear recurrence whose state is two leaves: its results, and then its products of gates.
template <class T>
struct AffineAndGates : Affine<T> {
  using State = typename Affine<T>::State;
  using Result = Fields<2 * kWordsOf<T>>;
  static Result result(State state) { return bit_cast<Result>(state); }
  static State resume(Result result) { return bit_cast<State>(result); }

  // The product of gates is a result too, and stays right while no stretch of them is steep.
  struct Audit : Affine<T>::Audit {
    void see(State earlier, State later, State both, bool is_state) {
      Affine<T>::Audit::see(earlier, later, both, is_state);
      if (is_state) this->peaks.see_gates(earlier.gate), this->peaks.see_gates(both.gate);
    }
  };
};

}  // namespace jax_scan
