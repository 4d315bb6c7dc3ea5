// The XLA FFI handlers, and the nanobind module that hands them to JAX. Stored programs hold these
// attributes, so none may change its meaning.
#include <nanobind/nanobind.h>

#include <new>
#include <string>

#include "scan.h"
#include "search.h"
#include "segments.h"
#include "sort.h"

namespace jax_scan {
namespace {

namespace nb = nanobind;

using Numbers = ffi::Span<const i64>;

std::atomic<i64> calls = 0;  // for tests that prove which path ran

// Exceptions must not unwind into XLA; as errors they reach the user as Python exceptions.
template <class Action>
ffi::Error guarded(Action action) {
  calls.fetch_add(1, std::memory_order_relaxed);
  try {
    action();
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "jax_scan: out of memory; split the array"};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_scan: ") + error.what());
  }
}

Array operand(const ffi::RemainingArgs& operands, size_t index, i64 axis) {
  expect(index < operands.size());
  return {*operands.get<ffi::AnyBuffer>(index), axis};
}

Array fresh(const ffi::AnyBuffer& result, i64 axis) {
  prefer_huge_pages(result.untyped_data(), result.size_bytes());
  return {result, axis};
}

// The operands are x, then those that are present of the gate, the starts and the init.
ffi::Error run_scan(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                    ffi::Result<ffi::AnyBuffer> result, std::string_view op, i64 axis,
                    bool has_starts, bool has_init, bool exclusive, bool reverse) {
  return guarded([&] {
    size_t count = 0;
    const auto next_if = [&](bool is_present) {
      return is_present ? operand(operands, count++, axis) : Array();
    };
    const ScanCall call{next_if(true),
                        next_if(op == "affine" || op == "adjoint"),
                        next_if(has_starts),
                        next_if(has_init),
                        fresh(*result, axis),
                        exclusive,
                        reverse};
    scan(op, call, Threads(pool));
  });
}

// The first operands are the keys. The results are the operands that `moved` lists, then any
// indices.
ffi::Error run_sort(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                    i64 axis, Numbers descending, Numbers moved, bool total, bool flipped) {
  return guarded([&] {
    const auto result = [&](size_t index) {
      expect(index < results.size());
      return fresh(**results.get<ffi::AnyBuffer>(index), axis);
    };
    SortCall call{{}, {}, results.size() > moved.size() ? result(moved.size()) : Array(), flipped};
    for (size_t i = 0; i < descending.size(); ++i) {
      call.keys.push_back({operand(operands, i, axis), descending[i] != 0, total});
    }
    for (size_t i = 0; i < moved.size(); ++i) {
      call.moves.push_back({operand(operands, moved[i], axis), result(i)});
    }
    sort(call, Threads(pool));
  });
}

// The ids have the items' first axes, and their last is the one that is reduced.
ffi::Error run_segments(ffi::ThreadPool pool, ffi::AnyBuffer items, ffi::AnyBuffer ids,
                        ffi::Result<ffi::AnyBuffer> result, std::string_view op) {
  return guarded([&] {
    const i64 axis = i64(ids.dimensions().size()) - 1;
    reduce_segments(op, {{items, axis}, {ids, axis}, fresh(*result, axis)}, Threads(pool));
  });
}

// The tables lie along their last axis. The queries start with the tables' other axes, and have at
// least one more.
ffi::Error run_search(ffi::ThreadPool pool, ffi::AnyBuffer tables, ffi::AnyBuffer queries,
                      ffi::Result<ffi::AnyBuffer> result, bool right) {
  return guarded([&] {
    const i64 axis = i64(tables.dimensions().size()) - 1;
    search({{tables, axis}, {queries, axis}, fresh(*result, axis), right}, Threads(pool));
  });
}

XLA_FFI_DEFINE_HANDLER(kScan, run_scan,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .RemainingArgs()
                           .Ret<ffi::AnyBuffer>()
                           .Attr<std::string_view>("op")
                           .Attr<i64>("axis")
                           .Attr<bool>("has_starts")
                           .Attr<bool>("has_init")
                           .Attr<bool>("exclusive")
                           .Attr<bool>("reverse"));
XLA_FFI_DEFINE_HANDLER(kSort, run_sort,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attr<i64>("axis")
                           .Attr<Numbers>("descending")
                           .Attr<Numbers>("moved")
                           .Attr<bool>("total")
                           .Attr<bool>("flipped"));
XLA_FFI_DEFINE_HANDLER(kSegments, run_segments,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Attr<std::string_view>("op"));
XLA_FFI_DEFINE_HANDLER(kSearch, run_search,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Attr<bool>("right"));

}  // namespace

NB_MODULE(_cpu, module) {
  module.def("scan_handler", [] { return nb::capsule(reinterpret_cast<void*>(kScan)); });
  module.def("sort_handler", [] { return nb::capsule(reinterpret_cast<void*>(kSort)); });
  module.def("segments_handler", [] { return nb::capsule(reinterpret_cast<void*>(kSegments)); });
  module.def("search_handler", [] { return nb::capsule(reinterpret_cast<void*>(kSearch)); });
  module.def("call_count", [] { return calls.load(); });
  module.def(
      "tune",
      [](bool wide_vectors, i64 threads, i64 piece) { tuning = {wide_vectors, threads, piece}; },
      nb::arg("wide_vectors") = Tuning().wide_vectors, nb::arg("threads") = Tuning().threads,
      nb::arg("piece") = Tuning().piece);
}

}  // namespace jax_scan
