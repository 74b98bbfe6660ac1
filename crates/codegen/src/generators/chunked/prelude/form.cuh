// The step of a matrix state, and the decay between the steps of a chunk.
//
// Readers are the vectors that the state is multiplied by: the query, and then the probe whose reading is fed back.
// Writers are those by which it grows: the key, and then the one that writes the feedback. The delta rule probes
// with its key, and writes value and feedback together.

enum class Decay { NONE, PER_HEAD, PER_KEY };
enum class Feedback { NONE, DELTA, LOW_RANK };

template <class Element_, class HeldDecay_, Decay DECAY_, bool IS_LOGARITHM_, Feedback FEEDBACK_, bool HAS_STRENGTH_, bool READS_FIRST_, bool HAS_RESETS_>
struct MatrixForm {
  using Element = Element_;
  using HeldDecay = HeldDecay_;
  static constexpr bool DECAYS = DECAY_ != Decay::NONE, DECAYS_PER_KEY = DECAY_ == Decay::PER_KEY;
  static constexpr bool IS_LOGARITHM = IS_LOGARITHM_, HAS_STRENGTH = HAS_STRENGTH_, READS_FIRST = READS_FIRST_, HAS_RESETS = HAS_RESETS_;
  static constexpr bool IS_DELTA = FEEDBACK_ == Feedback::DELTA, IS_LOW_RANK = FEEDBACK_ == Feedback::LOW_RANK;
  static constexpr int READERS = IS_DELTA || IS_LOW_RANK ? 2 : 1, WRITERS = IS_LOW_RANK ? 2 : 1;
  // The gradient of one logarithm for all keys is a running sum, if every reader comes after its step's decay.
  static constexpr bool SUMS_DECAY_GRADIENTS = DECAY_ == Decay::PER_HEAD && IS_LOGARITHM && !READS_FIRST && !IS_LOW_RANK;
  static WF float factor_of(float decay) { return IS_LOGARITHM ? fast_exp(decay) : decay; }
  static WF Square factors_of(Square decays) { return Square::filled([&](int j) { return factor_of(decays[j]); }); }
};

// A chunk's 16 steps as a binary tree. At level L they form blocks of 2^L, and each block has a sibling.
//
// A writer meets a later reader at the one level at which their blocks are siblings. The decay between them is the
// writer's to the end of its block, times the reader's from the start of its own. So each level is one product on the
// tensor cores, and no decay is ever divided by: it may be tiny, zero or negative.
template <bool STEPS_ARE_ROWS> struct StepTree {
  static constexpr int LEVELS = 4;
  // The bit of `j` that tells siblings apart at a level, or 0 if a bit of the lane does.
  static WF constexpr int own_bit(int level) { return STEPS_ARE_ROWS ? (level == 3 ? 2 : 0) : level == 3 ? 4 : level == 0; }
  static WF constexpr int lane_bit(int level) { return STEPS_ARE_ROWS ? 4 << level : (1 << level) / 2; }
  static WF bool is_later(int level, int j) { return own_bit(level) ? j & own_bit(level) : lane() & lane_bit(level); }
  static WF Square either(int level, Square earlier, Square later) {
    return Square::filled([&](int j) { return is_later(level, j) ? later[j] : earlier[j]; });
  }

  // `x` is the same throughout each block.
  static WF Square of_siblings(int level, Square x) {
    Square result;
    WF_UNROLLED(j, 8) {
      if (own_bit(level)) result[j] = x[j ^ own_bit(level)];
      else result[j] = !STEPS_ARE_ROWS && j % 2 ? result[j - 1] : swapped(x[j], lane_bit(level));
    }
    return result;
  }
  static WF Square block_sums(int level, Square x) {
    WF_UNROLLED(below, LEVELS) if (below < level) x = x + of_siblings(below, x);
    return x;
  }
};

// Whether number `j` of a square of readers by writers, or of its transpose, is a pair that meets at a level.
template <bool IS_FLIPPED = false> WF bool meets_at(int level, int j) {
  if (level == 3) return j / 2 == (IS_FLIPPED ? 2 : 1);
  const int row = Square::row_of(j % 2), column = Square::column_of(j % 2);
  return (j < 2 || j >= 6) && (row ^ column) >> level == 1 && (row > column) != IS_FLIPPED;
}
WF bool is_diagonal(int j) { return (j < 2 || j >= 6) && Square::row_of(j % 2) == Square::column_of(j % 2); }
template <bool IS_FLIPPED = false> WF bool is_below_diagonal(int j) {
  return IS_FLIPPED ? Square::row_of(j) < Square::column_of(j) : Square::row_of(j) > Square::column_of(j);
}

// With one decay for all keys: what is left of each step's write after each later step, and of the chunk's first state.
struct DecayTable {
  using Tile = StepTile<float, 17, 16>;
  Tile tile;
  // After this many of the chunk's steps.
  WF float& of_write(int written_at, int steps) const { return tile.number_at(steps, written_at); }
  WF float& of_state(int steps) const { return tile.number_at(steps, 16); }

  // Each of 16 neighbouring lanes has a step.
  WF void tabulate(float factor, float strength) const {
    const int own = lane() % 16;
    float write = 0, state = 1;
    WF_UNROLLED(step, 17) {
      of_write(own, step) = write;
      if (own == 0) of_state(step) = state;
      const float next = __shfl_sync(~0u, factor, lane() / 16 * 16 + step % 16);
      write = step == own ? strength : write * next, state *= next;
    }
  }
};
