// The XLA FFI handlers, and the nanobind module that hands them to JAX.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <stdexcept>

#include "driver.h"
#include "module_cache.h"
#include "program.h"
#include "xla/ffi/api/ffi.h"

namespace jax_scan {
namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;

using Words = ffi::Span<const int64_t>;

template <class T>
T attribute(const ffi::Dictionary& attributes, std::string_view name) {
  auto value = attributes.get<T>(name);
  if (value.has_error()) throw std::runtime_error(value.error().message());
  return *value;
}

Code code_of(const ffi::Dictionary& attributes) {
  const auto sizes = attribute<Words>(attributes, "image_sizes");
  return {attribute<std::string_view>(attributes, "digest"),
          attribute<std::string_view>(attributes, "images"), sizes.begin(), sizes.size(),
          attribute<std::string_view>(attributes, "kernels")};
}

std::vector<Buffer> buffers_of(const ffi::RemainingArgs& operands,
                               const ffi::RemainingRets& results) {
  std::vector<Buffer> buffers;
  const auto add = [&](const ffi::AnyBuffer& buffer) {
    buffers.push_back({reinterpret_cast<int64_t>(buffer.untyped_data()),
                       static_cast<int64_t>(buffer.size_bytes()), buffer.dimensions().begin(),
                       buffer.dimensions().size()});
  };
  for (size_t i = 0; i < operands.size(); ++i) add(*operands.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) add(**results.get<ffi::AnyBuffer>(i));
  return buffers;
}

// Calls `action(driver, kernels)` in the stream's context. Exceptions must not unwind into XLA;
// as errors they reach the user as Python exceptions.
template <class Action>
ffi::Error with_kernels(const Driver& (*open)(), Stream stream, const ffi::Dictionary& attributes,
                        Action action) {
  try {
    const Driver& driver = open();
    const Context context = driver.context_of(stream);
    const Driver::Scope scope(driver, context);
    action(driver, load_kernels(driver, context, code_of(attributes)));
    return ffi::Error::Success();
  } catch (const OutOfMemory& error) {
    return {ffi::ErrorCode::kResourceExhausted, std::string("jax_scan: ") + error.what()};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_scan: ") + error.what());
  }
}

// Loads the module ahead of `execute`, which may run under graph capture.
ffi::Error initialize(Stream stream, ffi::RemainingArgs, ffi::RemainingRets,
                      ffi::Dictionary attributes) {
  return with_kernels(Driver::system, stream, attributes, [](auto&, auto&) {});
}

template <const Driver& (*kOpen)()>
ffi::Error execute(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return with_kernels(kOpen, stream, attributes, [&](const Driver& driver, auto& kernels) {
    const auto words = attribute<Words>(attributes, "program");
    const Program program{words.begin(), words.size(),
                          attribute<std::string_view>(attributes, "messages")};
    run_program(program, buffers_of(operands, results), kernels, driver, stream);
  });
}

// A library with the driver's interface that works on host memory, such as the tests' emulator.
const Driver* host_library = nullptr;
const Driver& host_driver() { return *host_library; }

ffi::Error execute_on_host(ffi::RemainingArgs operands, ffi::RemainingRets results,
                           ffi::Dictionary attributes) {
  return execute<host_driver>(nullptr, operands, results, attributes);
}

XLA_FFI_DEFINE_HANDLER(kInitialize, initialize,
                       ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>()
                           .Ctx<ffi::PlatformStream<Stream>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(
    kExecute, execute<Driver::system>,
    ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>().RemainingArgs().RemainingRets().Attrs(),
    {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kExecuteOnHost, execute_on_host,
                       ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());

nb::capsule capsule(XLA_FFI_Handler* handler) {
  return nb::capsule(reinterpret_cast<void*>(handler));
}

}  // namespace

NB_MODULE(_launcher, module) {
  module.attr("KERNEL_DIR") = KERNEL_DIR;
  module.def("cuda_handlers", [] {
    nb::dict stages;
    stages["initialize"] = capsule(kInitialize);
    stages["execute"] = capsule(kExecute);
    return stages;
  });
  module.def("host_handler", [](const std::string& library) {
    host_library = new Driver(library);
    return capsule(kExecuteOnHost);
  });
  module.def("describe_device", [](int ordinal) {
    const DeviceInfo info = Driver::system().device(ordinal);
    const int cluster = Driver::system().largest_cluster(ordinal);
    return nb::make_tuple(info.architecture, info.multiprocessors, info.shared_bytes, cluster);
  });
}

}  // namespace jax_scan
