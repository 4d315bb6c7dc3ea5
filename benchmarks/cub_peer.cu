// CUB's device algorithms with C names, for cub.py.
//
// Each takes CUB's workspace pair, two inputs, two outputs and two sizes, and ignores what it does
// not need. As in CUB, a null workspace only asks for its size.
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cub/cub.cuh>

#define PEER(name, A, B) \
  extern "C" int name(void* work, size_t& bytes, A* a, B* b, A* a_out, B* b_out, int rows, int n)

namespace {

struct RowOf {
  int n;
  __host__ __device__ int operator()(int i) const { return i / n; }
};
struct StartOf {
  int n;
  __host__ __device__ int operator()(int row) const { return row * n; }
};
struct Less {
  __device__ bool operator()(float a, float b) const { return a < b; }
};

template <class Function>
auto tabulate(Function function) {
  return thrust::make_transform_iterator(thrust::counting_iterator<int>(0), function);
}

template <class T>
int sum_rows(void* work, size_t& bytes, const T* in, T* out, int rows, int n) {
  using Scan = cub::DeviceScan;
  return rows == 1 ? Scan::InclusiveSum(work, bytes, in, out, n)
                   : Scan::InclusiveSumByKey(work, bytes, tabulate(RowOf{n}), in, out, rows * n);
}

}  // namespace

extern "C" int version() { return CUB_VERSION; }

PEER(sum_float32, float, void) { return sum_rows(work, bytes, a, a_out, rows, n); }
PEER(sum_int32, int, void) { return sum_rows(work, bytes, a, a_out, rows, n); }
PEER(sum_by_key, float, int) {
  return cub::DeviceScan::InclusiveSumByKey(work, bytes, b, a, a_out, n);
}

PEER(sort_keys, float, void) { return cub::DeviceRadixSort::SortKeys(work, bytes, a, a_out, n); }
PEER(merge_keys, float, void) {
  return cub::DeviceMergeSort::StableSortKeysCopy(work, bytes, a, a_out, n, Less{});
}
PEER(sort_pairs, float, int) {
  if (rows == 1) return cub::DeviceRadixSort::SortPairs(work, bytes, a, a_out, b, b_out, n);
  const auto starts = tabulate(StartOf{n});
  return cub::DeviceSegmentedSort::StableSortPairs(work, bytes, a, a_out, b, b_out, rows * n, rows,
                                                   starts, starts + 1);
}

#if CUB_VERSION >= 300500
#include <cub/device/device_segmented_scan.cuh>
#include <cub/device/device_topk.cuh>

namespace execution = cuda::execution;

// CUB's other way to sum: its repeatable mode for one row, which allocates for itself, and its
// segmented scan for several.
PEER(sum_float32_other, float, void) {
  if (rows > 1) {
    const auto starts = tabulate(StartOf{n});
    return cub::DeviceSegmentedScan::InclusiveSegmentedSum(work, bytes, a, a_out, starts,
                                                           starts + 1, rows);
  }
  if (!work) return 0;
  return cub::DeviceScan::InclusiveSum(a, a_out, n,
                                       execution::require(execution::determinism::run_to_run));
}

// The greatest `rows` of n.
PEER(top_k_unsorted, float, int) {
  const auto freely = cuda::std::execution::env{execution::require(
      execution::determinism::not_guaranteed, execution::output_ordering::unsorted)};
  return cub::DeviceTopK::MaxPairs(work, bytes, a, a_out, thrust::counting_iterator<int>(0), b_out,
                                   n, rows, freely);
}
#endif
