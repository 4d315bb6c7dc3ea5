cmake_minimum_required(VERSION 3.18...3.31)
project(jax_scan LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# Locate jaxlib without importing it: the build needs only its FFI headers.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT EXISTS "${JAXLIB_DIR}/include/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "The build needs jaxlib's FFI headers: pip install jaxlib")
endif()

nanobind_add_module(_launcher STABLE_ABI
  cuda/host/bindings.cc cuda/host/driver.cc cuda/host/module_cache.cc cuda/host/program.cc)
target_include_directories(_launcher SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(_launcher PRIVATE ${CMAKE_DL_LIBS})

# -O3 would double the build's time for nothing. With no fused multiply-add, every processor rounds alike.
nanobind_add_module(_cpu STABLE_ABI NOMINSIZE
  cpu/bindings.cc cpu/machine.cc cpu/scan.cc cpu/search.cc cpu/segments.cc cpu/sort.cc)
target_include_directories(_cpu SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_compile_options(_cpu PRIVATE -O2 -ftree-vectorize -ffp-contract=off -fno-trapping-math
                       $<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic>)

install(TARGETS _launcher _cpu LIBRARY DESTINATION jax_scan)

# Kernels ship as source, beside the extension. An editable install reads them from the checkout.
if(SKBUILD_STATE STREQUAL "editable")
  target_compile_definitions(_launcher PRIVATE KERNEL_DIR="${PROJECT_SOURCE_DIR}/cuda/kernels")
else()
  target_compile_definitions(_launcher PRIVATE KERNEL_DIR="kernels")
  install(DIRECTORY cuda/kernels DESTINATION jax_scan)
endif()
