// Scans an [outer, n, inner] array along n, in one pass over memory.
//
// A sequence is one (slice, column) pair. A block stages a tile of kSlices by kParts * kItems steps
// by kColumns in shared memory. Each sequence of the tile is split among kParts threads, which
// reduce their items, scan their totals, and then scan their items. If sequences are longer than a
// tile, the tiles are chained by look-back, and hold one slice each.
//
// Config names the types (Op, In, Out, Key), the variant (kKeyed, kHasInit, kExclusive, kReverse)
// and the fields of ScanTuning in scan_tuning.py. An exclusive scan always has an init.
#pragma once

#include "block_scan.cuh"
#include "look_back.cuh"
#include "operators.cuh"
#include "scan_tile.cuh"

namespace jax_scan {

template <class Config>
struct ScanArguments {
  ScanArrays<Config> arrays;
  Shape shape;
  i64 slice_tiles, step_tiles, column_tiles;
  Slot<typename Config::Op>* slots;  // [outer * inner, step_tiles], zeroed; only if chained
};

template <class Config>
class DeviceScan {
  using Op = typename Config::Op;
  using Tile = ScanTile<Config>;
  static constexpr int kThreads = Config::kThreads, kParts = Config::kParts;
  static constexpr int kLanes = Config::kLanes, kColumns = Config::kColumns;
  static constexpr bool kChained = Config::kWindow > 0;
  static constexpr int kSteps = kParts * Config::kItems;
  using Block = BlockScan<Op, kThreads, kParts, kLanes, Config::kKeyed>;
  using Running = Prefix<Op, Block::kLevels>;

  // A tile of many short sequences takes several rounds.
  static constexpr int kPerRound = kThreads / kParts;
  static constexpr int kRounds = (Config::kSlices * kColumns + kPerRound - 1) / kPerRound;
  static_assert(kThreads % kWarp == 0 && kThreads % (kParts * kLanes) == 0);
  static_assert(!kChained || (kRounds == 1 && Config::kSlices == 1));

  struct Storage {
    typename Tile::Storage tile;
    typename Block::Storage block;
    Carry<Op> carries[kChained ? kColumns : 1];
    u32 ticket;
  };
  static_assert(sizeof(Storage) <= Config::kSharedBytes);

  struct Place {
    Box box;
    u32 link;  // the tile's position along its sequences, in the direction of travel
  };

 public:
  explicit DeviceScan(const ScanArguments<Config>& arguments)
      : args_(arguments),
        // Only an array without inner axes gets tiles of one column.
        shape_{arguments.shape.outer, arguments.shape.n, kColumns == 1 ? 1 : arguments.shape.inner},
        storage_(shared_storage<Storage>()) {}

  void run() const {
    const u32 number = take_ticket();
    const Place place = locate(number);
    const Tile tile = tile_at(place);
    tile.load();
    prefetch_tile(number + Config::kPrefetch);
    wait_for_copies();
    sync_block();

#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      // From fastest to slowest, the thread index counts kLanes adjacent sequences, their kParts
      // parts, and further groups of sequences. This spreads a warp over the memory banks.
      const int thread = thread_index(), rank = thread / kLanes % kParts;
      const int sequence =
          round * kPerRound + thread / (kLanes * kParts) * kLanes + thread % kLanes;
      Part part{sequence / kColumns, sequence % kColumns, rank * Config::kItems, 0};
      if (part.slice < place.box.slices && part.column < place.box.columns) {
        part.count = lesser(Config::kItems, place.box.steps - part.step);
      }
      const bool has_items = part.count > 0;

      Running prefix;
      if constexpr (kParts > 1 || kChained) {
        Span<Op> total{};
        if (has_items) total = tile.reduce(part);
        total = Block::scan(total, rank, has_items, prefix, storage_.block);
        if constexpr (kChained) chain(place, part, total, prefix);
      }
      if (has_items) tile.scan(part, prefix);
      if (Block::kCrossesWarps && round + 1 < kRounds) sync_block();  // storage_.block is reused
    }

    sync_block();
    tile.store();
  }

 private:
  // CUDA does not promise to start blocks in order, so chained tiles draw their numbers. The
  // counter borrows the first sequence's last slot, which has no reader.
  u32 take_ticket() const {
    if constexpr (!kChained) return block_index();
    if (thread_index() == 0) {
      storage_.ticket = fetch_increment(reinterpret_cast<u32*>(args_.slots + args_.step_tiles - 1));
    }
    sync_block();
    return storage_.ticket;
  }

  // Tile numbers count columns, then slices, then links. So a tile's predecessor has had as long a
  // start as the batch allows.
  Place locate(u32 number) const {
    const u32 across = kColumns == 1 ? 1 : args_.column_tiles, down = args_.slice_tiles;
    const u32 row = number / across, link = kChained ? row / down : 0;
    Box box;
    box.column = i64(number - row * across) * kColumns;
    box.slice = i64(row - link * down) * Config::kSlices;
    box.step = i64(link) * kSteps;
    box.columns = lesser<i64>(kColumns, shape_.inner - box.column);
    box.slices = Config::kSlices == 1 ? 1 : lesser<i64>(Config::kSlices, shape_.outer - box.slice);
    box.steps = lesser<i64>(kSteps, shape_.n - box.step);
    if (Config::kReverse) box.step = shape_.n - box.step - box.steps;
    return {box, link};
  }

  Tile tile_at(const Place& place) const {
    return {storage_.tile, args_.arrays, shape_, place.box, place.link > 0};
  }

  // A block that waits for a carry has no loads in flight. Fetching a later tile into L2 keeps
  // memory busy meanwhile, and shortens the loads that others will wait for.
  void prefetch_tile(u32 number) const {
    constexpr int kHelpers = kColumns == 1 ? kWarp : kThreads;
    if (Config::kPrefetch > 0 && thread_index() < kHelpers &&
        number < args_.slice_tiles * args_.step_tiles * args_.column_tiles) {
      tile_at(locate(number)).prefetch_into_l2(kHelpers);
    }
  }

  Slot<Op>* slot(const Place& place, int column) const {
    const i64 sequence = place.box.slice * shape_.inner + place.box.column + column;
    return args_.slots + sequence * args_.step_tiles + place.link;
  }

  // Publishes the tile's totals, and gives `prefix` the carry from earlier tiles. `total` is the
  // span from the tile's start through this part.
  void chain(const Place& place, const Part& part, const Span<Op>& total, Running& prefix) const {
    const bool publishes =
        part.count > 0 && part.step + part.count == kSteps && place.link + 1 < args_.step_tiles;
    const bool self_contained = place.link == 0 || total.closed;
    if (publishes) {
      slot(place, part.column)
          ->publish(self_contained ? kCarry : kTotal, Carry<Op>::of(total.value));
    }
    if (place.link == 0) return;

    constexpr int kTeam = lesser(kParts, lesser(kWarp, Config::kWindow));
    const int column = thread_index() / kTeam;
    if (warp_index() * kWarp < kColumns * kTeam) {
      const bool wanted = column < place.box.columns;
      const Carry<Op> carry = look_back<Op, kTeam, Config::kWindow / kTeam>(
          slot(place, wanted ? column : 0), wanted ? place.link : 0);
      if (wanted && thread_index() % kTeam == 0) storage_.carries[column] = carry;
    }
    sync_block();

    if (part.count <= 0) return;
    const Carry<Op> carry = storage_.carries[part.column];
    if (publishes && !self_contained) {
      slot(place, part.column)->publish(kCarry, carry.then(total.value));
    }
    prefix.prepend_tiles(carry);
  }

  const ScanArguments<Config>& args_;
  const Shape shape_;
  Storage& storage_;
};

}  // namespace jax_scan
