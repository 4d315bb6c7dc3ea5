// Turns an [outer, n, inner] array with a narrow inner axis into rows, [outer, inner, n], or back.
// XLA's own transposition takes three times a copy there.
//
// A block stages kSteps whole steps of one slice, which are contiguous in the strided array. In the
// other, each warp moves 32 adjacent steps of one row at a time.
//
// Config names the Element, and has kThreads, kSteps and kColumns, which bounds inner.
#pragma once

#include "core/tile_io.cuh"

namespace jax_scan {

template <class Config>
struct TransposeArguments {
  const typename Config::Element* source;
  typename Config::Element* target;
  Shape shape;
  i64 tiles;  // of a slice
};

template <class Config>
class DeviceTranspose {
  using T = typename Config::Element;
  static constexpr int kThreads = Config::kThreads, kSteps = Config::kSteps;
  using Tile = Slab<T, kThreads, 1, kSteps * Config::kColumns, false>;
  static_assert(kSteps % kWarp == 0 && sizeof(typename Tile::Storage) <= Config::kSharedBytes);

 public:
  explicit DeviceTranspose(const TransposeArguments<Config>& arguments)
      : args_(arguments),
        box_(locate(arguments)),
        tile_(shared_storage<typename Tile::Storage>(), arguments.shape, box_) {}

  void to_rows() const {
    load_stage(tile_, args_.source);
    wait_for_copies();
    sync_block();
    for_each_item(args_.target, [](T* global, const T* shared) { *global = *shared; });
  }

  void from_rows() const {
    for_each_item(args_.source, [](const T* global, T* shared) { copy_async(shared, global); });
    wait_for_copies();
    sync_block();
    store_stage<false>(tile_, args_.target);
  }

 private:
  static Box locate(const TransposeArguments<Config>& args) {
    const u32 slice = block_index() / u32(args.tiles);
    const i64 step = i64(block_index() % u32(args.tiles)) * kSteps;
    return {
        slice, step, 0, 1, int(lesser<i64>(kSteps, args.shape.n - step)), int(args.shape.inner)};
  }

  template <class Pointer, class Move>
  void for_each_item(Pointer rows, Move move) const {
    T* staged = tile_.placement().origin;
    rows += box_.slice * box_.columns * args_.shape.n + box_.step;
#pragma unroll 4
    for (int i = thread_index(); i < box_.columns * kSteps; i += kThreads) {
      const int column = i / kSteps, step = i % kSteps;
      if (step < box_.steps) {
        move(rows + column * args_.shape.n + step, staged + step * box_.columns + column);
      }
    }
  }

  const TransposeArguments<Config>& args_;
  const Box box_;
  const Tile tile_;
};

}  // namespace jax_scan
