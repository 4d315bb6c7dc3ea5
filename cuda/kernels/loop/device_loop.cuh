// Runs a loop: in order along its steps, and in parallel over its lanes.
//
// A block takes a tile of lanes through all steps, a chunk at a time. A team of threads holds each
// lane's carry in registers. The inputs of the next few chunks are always on their way to shared
// memory, and the outputs of a chunk leave it together.
//
// A loop may save its carry before each span of kEvery steps. Its backward pass is a loop that
// travels the other way. On entering a span, that one replays the first loop from the saved carry,
// and so has the carry of every step without any having been stored.
//
// Where lanes are so few that each scheduler has one warp, that warp would wait out every latency
// of the work around the steps. With kHelped a block has twice kThreads, of which the first half
// do that work for the neighbouring chunks while the second half take the steps.
#pragma once

#include "loop/frame.cuh"

namespace jax_scan {

template <class Config>
struct LoopArguments {
  static constexpr int kRank = Config::kRank;
  i64 steps;
  i64 lanes[kRank];
  StreamArray<Config::kAxes> streams[Config::Inputs::kCount + Config::Outputs::kCount + 1];
  LaneArray<kRank> arrays[Config::kArrays + 1];  // both lists end in a spare, so neither is empty
};

// The lanes of a tile on each axis, from the one along which adjacent teams lie.
template <int... kLanes>
struct Tile {
  static constexpr int kSeats = (1 * ... * kLanes);

  template <class Visit>
  static void each_axis(Visit visit) {
    int axis = 0;
    (visit(axis++, kLanes), ...);
  }
};

// Holds some words for each step and each of kOwners, so that adjacent owners use adjacent banks.
template <class Words, int kOffset, int kOwners>
struct Stash {
  using Piece = Chunk<lesser<int>(sizeof(Words) & -sizeof(Words), 16)>;
  struct Pieces {
    Piece each[sizeof(Words) / sizeof(Piece)];
  };
  static constexpr int kPieces = sizeof(Words) / sizeof(Piece);

  int shift = 0;  // in bytes, from kOffset

  Piece& at(int step, int owner, int piece) const {
    return reinterpret_cast<Piece*>(static_cast<char*>(shared_memory()) + kOffset +
                                    shift)[(step * kPieces + piece) * kOwners + owner];
  }
  void put(int step, int owner, const Words& words) const {
    const auto pieces = bit_cast<Pieces>(words);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) at(step, owner, piece) = pieces.each[piece];
  }
  Words get(int step, int owner) const {
    Pieces pieces;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) pieces.each[piece] = at(step, owner, piece);
    return bit_cast<Words>(pieces);
  }
};

template <class Config>
class DeviceLoop {
  using Body = typename Config::Body;
  using Inputs = typename Config::Inputs;
  using Outputs = typename Config::Outputs;
  using Prepared = Stash<typename Body::Prepared, Config::kPreparedAt, Config::kPreparedOwners>;
  using Replayed = Stash<typename Body::Replayed, Config::kReplayedAt, Config::kThreads>;
  static constexpr int kThreads = Config::kThreads, kMembers = Config::kMembers;
  static constexpr int kSteps = Config::kSteps, kEvery = Config::kEvery, kStages = Config::kStages;
  static constexpr bool kReverse = Config::kReverse, kHelped = Config::kHelped;

 public:
  explicit DeviceLoop(const LoopArguments<Config>& arguments)
      : arguments_(arguments), chunks_((arguments.steps + kSteps - 1) / kSteps) {
    u32 block = block_index(), seat = team();
    frame_.has_seat = Config::Lanes::kSeats * kMembers == kThreads || seat < Config::Lanes::kSeats;
    frame_.is_live = frame_.has_seat;
    Config::Lanes::each_axis([&](int axis, int lanes) {
      const u32 tiles = (arguments.lanes[axis] + lanes - 1) / lanes;
      window_.tile[axis] = block % tiles;
      window_.first_lane[axis] = window_.tile[axis] * lanes;
      const i64 left = arguments.lanes[axis] - window_.first_lane[axis];
      window_.lanes[axis] = Config::kIsRagged && lanes > 1 ? lesser<i64>(left, lanes) : lanes;
      frame_.seat[axis] = seat % lanes;
      frame_.lane[axis] = lesser(frame_.seat[axis], window_.lanes[axis] - 1);
      frame_.is_live &= frame_.lane[axis] == frame_.seat[axis];
      frame_.index[axis] = window_.first_lane[axis] + frame_.lane[axis];
      block /= tiles, seat /= lanes;
    });
    frame_.member = thread_index() % kMembers;
    frame_.arrays = arguments.arrays;
    frame_.outputs = static_cast<char*>(shared_memory()) + Config::kOutputsAt;
  }

  void run() {
    if constexpr (kHelped) {
      run_with_helpers();
    } else {
      run_alone();
    }
  }

 private:
  static int team() { return (kHelped ? thread_index() % kThreads : thread_index()) / kMembers; }

  void run_alone() {
    // The first kStages turns only fetch. Each later one takes the chunk that its stage holds.
    int stage = 0;
#pragma unroll 1
    for (i64 turn = -kStages; turn < chunks_; ++turn) {
      frame_.inputs = static_cast<char*>(shared_memory()) + stage * Config::kStageBytes;
      stage = stage + 1 == kStages ? 0 : stage + 1;
      if (turn == 0) start();
      if (turn >= 0) {
        // This barrier also keeps the outputs' boxes from being written while they are stored.
        wait_for_batches<kStages - 1>();
        Inputs::template land<kThreads>(frame_.inputs, frame_.outputs, arguments_.streams,
                                        window_at(turn));
        sync_block();
        if constexpr (Body::kPrepares) prepare(window_at(turn).steps);
        take_chunk(window_at(turn));
        sync_block();
      }
      if (turn + kStages < chunks_) {
        Inputs::template fetch<kThreads>(frame_.inputs, arguments_.streams,
                                         window_at(turn + kStages));
      }
      end_batch();
      if (turn >= 0) {
        Outputs::template store<kThreads>(frame_.outputs, arguments_.streams + Inputs::kCount,
                                          window_at(turn));
      }
    }
    if (chunks_ == 0) start();
    Body::finish(frame_);
  }

  // While one chunk takes its steps, the helpers store the one before and prepare the one after.
  // A turn ends at one barrier, and the helpers then fetch into the stage that it has freed.
  void run_with_helpers() {
    static_assert(kStages >= 3 && Body::kPrepares && !Body::kReplays);
    const bool helps = warp_index() < kThreads / kWarp;
    start();
#pragma unroll 1
    for (i64 turn = 1 - kStages; turn <= chunks_; ++turn) {
      if (helps) {
        if (const i64 ahead = turn + kStages - 1; enter_chunk(ahead)) {
          Inputs::template fetch<kThreads>(frame_.inputs, arguments_.streams, window_at(ahead));
        }
        end_batch();
        if (enter_chunk(turn - 1)) {
          Outputs::template store<kThreads>(frame_.outputs, arguments_.streams + Inputs::kCount,
                                            window_at(turn - 1));
        }
        if (enter_chunk(turn + 1)) {
          wait_for_batches<kStages - 2>();
          Inputs::template land<kThreads>(frame_.inputs, frame_.outputs, arguments_.streams,
                                          window_at(turn + 1));
          sync_warps(1, kThreads);
          prepare(window_at(turn + 1).steps);
        }
      } else if (enter_chunk(turn)) {
        take_chunk(window_at(turn));
      }
      sync_block();
    }
    if (!helps) Body::finish(frame_);
  }

  // Says whether the chunk exists. All that follows the stages is held twice, and odd chunks use
  // the second copy.
  bool enter_chunk(i64 chunk) {
    char* const memory = static_cast<char*>(shared_memory());
    prepared_.shift = (chunk & 1) * ((Config::kSharedBytes - Config::kOutputsAt) / 2);
    frame_.inputs = memory + int(u64(chunk) % kStages) * Config::kStageBytes;
    frame_.outputs = memory + Config::kOutputsAt + prepared_.shift;
    return u64(chunk) < u64(chunks_);
  }

  void start() {
    frame_.fixed = Body::fix(frame_);
    frame_.state = Body::start(frame_);
  }

  // Chunks and spans start at multiples of their lengths, whichever way the loop travels.
  Window<Config::kRank> window_at(i64 turn) const {
    auto window = window_;
    const i64 chunk = kReverse ? chunks_ - 1 - turn : turn;
    window.first_step = chunk * kSteps;
    window.first_span = chunk * (kSteps / kEvery);
    window.steps = lesser<i64>(arguments_.steps - window.first_step, kSteps);
    window.spans = u32(window.steps + kEvery - 1) / kEvery;
    return window;
  }

  void take_chunk(const Window<Config::kRank>& window) {
#pragma unroll 1
    for (int done = 0; done < (kSteps <= kEvery ? 1 : window.spans); ++done) {
      frame_.span = kReverse ? window.spans - 1 - done : done;
      const int first = frame_.span * kEvery, steps = lesser(window.steps - first, kEvery);
      Body::save(frame_);
      if constexpr (Body::kReplays) replay(first, steps);
      walk<kReverse>(first, steps, [&](auto count, int lowest) { advance<count.value>(lowest); });
    }
  }

  // The members deal out the work on the inputs that each of them would otherwise repeat.
  void prepare(int steps) {
    constexpr int kTurns = (kSteps + kMembers - 1) / kMembers;
    constexpr int kAtOnce = lesser(kTurns, Config::kPreparedAtOnce);
#pragma unroll 1
    for (int first = frame_.member; first < steps; first += kAtOnce * kMembers) {
      typename Body::Prepared prepared[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        frame_.step = lesser(first + i * kMembers, steps - 1);
        prepared[i] = Body::prepare(frame_);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int step = first + i * kMembers;
        if (step < steps) prepared_.put(step, team(), prepared[i]);
      }
    }
    sync_warp();
  }

  void enter(int step) {
    frame_.step = step;
    if constexpr (Body::kPrepares) frame_.prepared = prepared_.get(step, team());
  }

  void replay(int first, int steps) {
    frame_.replayed = Body::restore(frame_);
    walk<!kReverse>(first, steps, [&](auto count, int lowest) {
      constexpr int kCount = count.value;
      typename Body::Replayed states[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int at = kReverse ? i : kCount - 1 - i;
        enter(lowest + at);
        states[at] = frame_.replayed;
        frame_.replayed = Body::replay(frame_);
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        Replayed{}.put(lowest - first + i, thread_index(), states[i]);
    });
  }

  // All reads come before all writes, so the compiler may merge them and overlap the steps.
  template <int kCount>
  void advance(int lowest) {
    typename Body::State states[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int at = kReverse ? kCount - 1 - i : i;
      enter(lowest + at);
      if constexpr (Body::kReplays) {
        frame_.replayed = Replayed{}.get(lowest % kEvery + at, thread_index());
      }
      states[at] = frame_.state = Body::step(frame_);
    }
#pragma unroll
    for (int at = 0; at < kCount; ++at) {
      frame_.step = lowest + at;
      frame_.state = states[at];
      Body::put(frame_);
    }
    frame_.state = states[kReverse ? 0 : kCount - 1];
  }

  // Covers the steps in aligned groups of kUnroll, and takes those left at the top one by one.
  template <bool kDownwards, class Take>
  static void walk(int first, int steps, Take take) {
    constexpr int kUnroll = Config::kUnroll;
    const int groups = u32(steps) / kUnroll, grouped = groups * kUnroll;
    const auto take_the_rest = [&] {
      if constexpr (kUnroll > 1) {
#pragma unroll 1
        for (int i = grouped; i < steps; ++i) {
          take(Constant<1>{}, first + (kDownwards ? grouped + steps - 1 - i : i));
        }
      }
    };
    if constexpr (kDownwards) take_the_rest();
#pragma unroll 1
    for (int i = 0; i < groups; ++i) {
      take(Constant<kUnroll>{}, first + (kDownwards ? groups - 1 - i : i) * kUnroll);
    }
    if constexpr (!kDownwards) take_the_rest();
  }

  const LoopArguments<Config>& arguments_;
  const i64 chunks_;
  Window<Config::kRank> window_;
  Frame<Config> frame_;
  Prepared prepared_;
};

}  // namespace jax_scan
