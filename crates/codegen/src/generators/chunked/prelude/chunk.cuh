// A chunk of 16 steps in shared memory, and the work on it that needs no state. One producer warp does all that.

template <class Form_, int KEYS_, int COLUMNS, int VALUE_TILES> struct Chunk {
  using Form = Form_;
  using Element = typename Form::Element;
  using KeyTile = StepTile<Element, 16, KEYS_>;
  using DecayTile = StepTile<typename Form::HeldDecay, 16, KEYS_>;
  using ValueTile = StepTile<Element, 16, COLUMNS>;
  using PairTile = StepTile<Element, 16, 16>;
  using Table = DecayTable::Tile;
  using Pairs = Square[Form::READERS][Form::WRITERS];
  static constexpr int KEYS = KEYS_;
  // With one decay for all keys the tiles stay as they are, so the delta rule needs no second one of its keys.
  static constexpr int READER_TILES = Form::IS_DELTA && !Form::DECAYS_PER_KEY ? 1 : Form::READERS;
  static constexpr int VALUES_AT = (READER_TILES + Form::WRITERS) * KeyTile::BYTES;
  static constexpr int PAIRS_AT = VALUES_AT + VALUE_TILES * ValueTile::BYTES;
  static constexpr int UNSOLVED_AT = PAIRS_AT + Form::READERS * Form::WRITERS * PairTile::BYTES;
  static constexpr int DECAYS_AT = UNSOLVED_AT + (Form::READERS - 1) * Table::BYTES;
  static constexpr int BYTES = DECAYS_AT + (Form::DECAYS_PER_KEY ? DecayTile::BYTES + 4 * KEYS : Table::BYTES);
  u32 address;

  WF KeyTile reader(int i) const { return {address + i * KeyTile::BYTES}; }
  WF KeyTile writer(int i) const { return reader(READER_TILES + i); }
  WF DecayTile decays() const { return {address + DECAYS_AT}; }
  // Results replace the first one's inputs.
  WF ValueTile value(int i) const { return {address + VALUES_AT + i * ValueTile::BYTES}; }
  // What each step's reader gets of each earlier step's write. For feedback into feedback, that is over all paths.
  WF PairTile pairs(int reader, int writer) const { return {address + PAIRS_AT + (reader * Form::WRITERS + writer) * PairTile::BYTES}; }

  WF DecayTable remains() const { return {{address + DECAYS_AT}}; }
  static WF constexpr bool follows_decay(int reader) { return reader == 0 ? !Form::READS_FIRST : Form::IS_DELTA; }
  // These scale a square whose columns are steps, unless the tiles hold the decay already.
  WF Square as_read(int reader, Square x) const {
    if (Form::DECAYS_PER_KEY) return x;
    if (Form::DECAYS) x = x * Square::by_column([&](int step) { return remains().of_state(step + follows_decay(reader)); });
    return reader == 1 && Form::IS_DELTA ? -x : x;
  }
  WF Square as_written(Square x) const {
    if (Form::DECAYS_PER_KEY || !(Form::DECAYS || Form::HAS_STRENGTH)) return x;
    return x * Square::by_column([&](int step) { return remains().of_write(step, 16); });
  }
  // Over the whole chunk, for a square whose columns are keys.
  WF float& whole_decay(int key) const {
    return Form::DECAYS_PER_KEY ? shared_at<float>(address + DECAYS_AT + DecayTile::BYTES + 4 * key) : remains().of_state(16);
  }

  // Lanes `step` and `step + 16` have that step's scalars. The tiles may still be on their way.
  WF void prepare(float decay, float strength) const {
    Pairs sums;
    WF_UNROLLED(r, Form::READERS) WF_UNROLLED(w, Form::WRITERS) sums[r][w] = Square(0);
    if constexpr (!Form::DECAYS_PER_KEY) remains().tabulate(Form::DECAYS ? Form::factor_of(decay) : 1, strength);
    await_own_fetches();
    __syncwarp();
    if constexpr (Form::DECAYS_PER_KEY) pair_by_levels(sums, strength);
    else pair_and_scale(sums);
    WF_UNROLLED(r, Form::READERS) WF_UNROLLED(w, Form::WRITERS) {
      if (r == 1 && w == Form::WRITERS - 1) solve_feedback(sums[r][w]);
      else pairs(r, w).write_square(0, 0, sums[r][w]);
    }
  }

  WF void pair_and_scale(Pairs& sums) const {
    WF_UNROLLED(k, KEYS / 16) {
      Rounded<Element> writes[Form::WRITERS];
      WF_UNROLLED(w, Form::WRITERS) writes[w] = writer(w).right_side(0, k);
      WF_UNROLLED(r, Form::READERS) {
        const auto reads = r < READER_TILES ? reader(r).left_side(0, k) : writes[0];
        WF_UNROLLED(w, Form::WRITERS) add_dots(sums[r][w], reads, writes[w]);
      }
    }
    WF_UNROLLED(r, Form::READERS) WF_UNROLLED(j, 8) {
      float left = remains().of_write(Square::column_of(j), Square::row_of(j) + follows_decay(r));
      if (r == 1 && Form::IS_DELTA) left = is_diagonal(j) ? 0 : -left;
      WF_UNROLLED(w, Form::WRITERS) sums[r][w][j] *= left;
    }
  }

  template <class Counts> static WF void add_dots_where(Square& sum, Square reads, Square writes, Counts counts) {
    Square more = sum;
    add_dots(more, Rounded<Element>(reads), Rounded<Element>(writes));
    WF_UNROLLED(j, 8) sum[j] = counts(j) ? more[j] : sum[j];
  }

  // Also leaves the readers decayed from the chunk's start, and the writers to its end.
  WF void pair_by_levels(Pairs& sums, float strength) const {
    using Tree = StepTree<true>;
    const Square strengths = Form::HAS_STRENGTH ? Square::by_row([&](int step) { return __shfl_sync(~0u, strength, step); }) : Square(1);
    WF_ROLLED(k, KEYS / 16) {
      Square reads[Form::READERS], writes[Form::WRITERS], whole = Form::factors_of(decays().read_square(0, k));
      WF_UNROLLED(w, Form::WRITERS) writes[w] = writer(w).read_square(0, k);
      WF_UNROLLED(r, Form::READERS) reads[r] = r == 1 && Form::IS_DELTA ? -writes[0] : reader(r).read_square(0, k);
      writes[0] = writes[0] * strengths;
      WF_UNROLLED(w, Form::READS_FIRST ? 0 : Form::WRITERS) add_dots_where(sums[0][w], reads[0], writes[w], [](int j) { return is_diagonal(j); });
      WF_UNROLLED(r, Form::READERS) if (follows_decay(r)) reads[r] = reads[r] * whole;
      WF_UNROLLED(level, Tree::LEVELS) {
        WF_UNROLLED(r, Form::READERS) WF_UNROLLED(w, Form::WRITERS) {
          add_dots_where(sums[r][w], reads[r], writes[w], [&](int j) { return meets_at(level, j); });
        }
        const Square sibling = Tree::of_siblings(level, whole);
        WF_UNROLLED(r, Form::READERS) reads[r] = Tree::either(level, reads[r], reads[r] * sibling);
        WF_UNROLLED(w, Form::WRITERS) writes[w] = Tree::either(level, writes[w] * sibling, writes[w]);
        whole = whole * sibling;
      }
      WF_UNROLLED(r, Form::READERS) reader(r).write_square(0, k, reads[r]);
      WF_UNROLLED(w, Form::WRITERS) writer(w).write_square(0, k, writes[w]);
      WF_UNROLLED(j, 8) if (j % 4 < 2 && lane() < 4) whole_decay(16 * k + Square::column_of(j)) = whole[j];
    }
  }

  // Inverts `1 - direct` by substitution in f32, a column in each lane. Sums of its powers cancel badly if keys are alike.
  WF void solve_feedback(Square direct) const {
    const Table unsolved{address + UNSOLVED_AT};
    unsolved.write_square(0, 0, direct);
    __syncwarp();
    float column[16];
    WF_UNROLLED(i, 16) {
      column[i] = i == lane() % 16;
      WF_UNROLLED(four, (i + 3) / 4) {
        const float4 row = shared_at<float4>(unsolved.address_of(i, 4 * four));
        const float weights[4] = {row.x, row.y, row.z, row.w};
        WF_UNROLLED(m, 4) if (4 * four + m < i) column[i] = fmaf(weights[m], column[4 * four + m], column[i]);
      }
    }
    WF_UNROLLED(i, 8) pairs(1, Form::WRITERS - 1).number_at(i + lane() / 16 * 8, lane() % 16) = lane() < 16 ? column[i] : column[i + 8];
  }
};

// A chunk's products spread a NaN or an infinity to its earlier steps, and carry it past a reset. It then stays in the
// state. So a block that ends with one starts again, with a single step in each chunk.
struct Pace {
  int steps = 16;
  bool is_spoilt = false;
  WF bool is_single() const { return steps == 1; }
  // The chunks that some steps take.
  WF int chunks_for(Index count) const { return is_single() ? count : (count + 15) / 16; }
};
#define WF_AT_EACH_PACE(pace) _Pragma("unroll 1") for (wf::Pace pace; pace.steps > 0; pace.steps = pace.is_spoilt && !pace.is_single())

// The chunks in flight. Each slot has a producer warp of its own, and the consumer warps visit the slots in turn.
template <class Chunk, int CONSUMERS, int SLOTS, int BYTES> struct ChunkRing {
  static_assert(SLOTS * (Chunk::BYTES + 16) == BYTES);
  u32 start = shared_address(shared);
  int slot, round = 0;
  WF ChunkRing() {
    if (threadIdx.x < SLOTS) is_ready(threadIdx.x).expect_threads(32), is_used(threadIdx.x).expect_threads(32 * CONSUMERS);
    __syncthreads();
    slot = is_consumer() ? 0 : warp_number() - CONSUMERS;
  }
  static WF int warp_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
  static WF bool is_consumer() { return warp_number() < CONSUMERS; }
  WF Barrier is_ready(int slot) const { return {start + SLOTS * Chunk::BYTES + 16 * slot}; }
  WF Barrier is_used(int slot) const { return {is_ready(slot).address + 8}; }

  WF Chunk await_ready() const { return is_ready(slot).wait(round), Chunk{start + slot * Chunk::BYTES}; }
  WF void mark_used() {
    is_used(slot).arrive();
    if (++slot == SLOTS) slot = 0, round++;
  }
  // The producer's chunk has the results of its last round.
  WF Chunk await_used() const { return is_used(slot).wait(round - 1), Chunk{start + slot * Chunk::BYTES}; }
  WF void mark_ready() { is_ready(slot).arrive(), round++; }
  // Waits for the whole block, and makes way for another ring.
  WF void close(Pace& pace) const {
    pace.is_spoilt = __syncthreads_or(pace.is_spoilt);
    if (threadIdx.x < SLOTS) is_ready(threadIdx.x).retire(), is_used(threadIdx.x).retire();
  }
};
