// An operand of the scan kernel that is several arrays, which together hold the state of a
// generated operator. Results overwrite their own leaves.
#pragma once

#include "core/arithmetic.cuh"
#include "scan/scan_operand.cuh"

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
  static State state(Result leaves, Result /*gate*/) { return bit_cast<State>(leaves); }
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

// An element of a leaf, which moves in one instruction.
template <class T, int kFields>
struct alignas(sizeof(T) * kFields) Element {
  T fields[kFields];

  void read(u32* words) const {
#pragma unroll
    for (int i = 0; i < kFields; ++i) set_field(words + i * kWordsOf<T>, hold(fields[i]));
  }

  template <class State>
  static Element of(const State& state, int word) {
    Element element;
#pragma unroll
    for (int i = 0; i < kFields; ++i) {
      element.fields[i] = convert<T>(field<Held<T>>(state, word + i * kWordsOf<T>));
    }
    return element;
  }
};

// Kind is Staged or Direct, of Elements. The leaf's fields start at word kWord of the state.
template <class Kind, int kWord, bool kWritten>
struct TupleLeaf;

template <class Config>
class Operand<Config, Tuple<>, kOwn> {
 public:
  using Argument = i64;
  struct Storage {};
  struct Cursors {
    void read(int, u32*) const {}
    void write(int, const typename Config::Out&) const {}
  };

  Operand(Storage&, Argument, const Frame&) {}
  void load() const {}
  void prefetch_into_l2() const {}
  void store() const {}
  Cursors cursor(const Part&) const { return {}; }
};

template <class Config, class Kind, int kWord, bool kWritten, class... Others>
class Operand<Config, Tuple<TupleLeaf<Kind, kWord, kWritten>, Others...>, kOwn> {
  using Own = Operand<Config, Kind>;
  using Rest = Operand<Config, Tuple<Others...>>;

 public:
  using Value = typename Config::Out;
  struct Argument {
    typename Own::Argument own;
    typename Rest::Argument rest;
  };
  struct Storage {
    typename Own::Storage own;
    typename Rest::Storage rest;
  };

  struct Cursors {
    typename Own::Walker own;
    typename Rest::Cursors rest;

    void read(int step, u32* words) const {
      const typename Own::Value element = own[step];
      element.read(words + kWord);
      rest.read(step, words);
    }
    void write(int step, const Value& state) const {
      if constexpr (kWritten) own[step] = Own::Value::of(state, kWord);
      rest.write(step, state);
    }

    // Stands for the state at one step.
    struct Reference {
      const Cursors& cursors;
      int step;

      operator Value() const {
        Value state;
        cursors.read(step, state.words);
        return state;
      }
      void operator=(const Value& state) const { cursors.write(step, state); }
    };
    Reference operator[](int step) const { return {*this, step}; }
  };

  Operand(Storage& storage, const Argument& argument, const Frame& frame)
      : own_(storage.own, argument.own, frame), rest_(storage.rest, argument.rest, frame) {}

  void load() const { own_.load(), rest_.load(); }
  void prefetch_into_l2() const { own_.prefetch_into_l2(), rest_.prefetch_into_l2(); }
  void store() const {
    if constexpr (kWritten) own_.store();
    rest_.store();
  }
  Cursors cursor(const Part& part) const { return {own_.cursor(part), rest_.cursor(part)}; }

 private:
  const Own own_;
  const Rest rest_;
};

}  // namespace jax_scan
