// The gradients of all that lies along the keys: readers, writers, decays and strengths.
//
// They are sums over a state's columns, so here a warp holds 16 of its rows. What was fed back is known by now, in
// both passes, and so the rows are independent. The squares' rows are keys, and their columns are steps or values.

// The four chunks that follow a checkpoint, in shared memory. Gradients replace the tiles along the keys.
template <class Form_, int KEYS_, int VALUES_> struct Span {
  using Form = Form_;
  using KeyTile = StepTile<typename Form::Element, 64, KEYS_>;
  using DecayTile = StepTile<typename Form::HeldDecay, 64, KEYS_>;
  using ValueTile = StepTile<typename Form::Element, 64, VALUES_>;
  // The parts of those that one chunk has.
  using KeyPart = StepTile<typename Form::Element, 16, KEYS_>;
  using ValuePart = StepTile<typename Form::Element, 16, VALUES_>;
  static constexpr int KEYS = KEYS_, VALUES = VALUES_, READER_TILES = Form::IS_DELTA ? 1 : Form::READERS;
  static constexpr int VALUES_AT = (READER_TILES + Form::WRITERS) * KeyTile::BYTES;
  static constexpr int SCALARS_AT = VALUES_AT + (Form::READERS + Form::WRITERS) * ValueTile::BYTES, DECAYS_AT = SCALARS_AT + 512;
  static constexpr int BYTES = DECAYS_AT + (Form::DECAYS_PER_KEY ? DecayTile::BYTES : 0);
  u32 address;

  WF KeyTile reader(int i) const { return {address + i * KeyTile::BYTES}; }
  WF KeyTile writer(int i) const { return reader(READER_TILES + i); }
  WF DecayTile decays() const { return {address + DECAYS_AT}; }
  // What each writer wrote, and the gradient of what each reader read.
  WF ValueTile value(int i) const { return {address + VALUES_AT + i * ValueTile::BYTES}; }
  WF ValueTile seed(int i) const { return value(Form::WRITERS + i); }
  WF float& scalar(int which, int step) const { return shared_at<float>(address + SCALARS_AT + 256 * which + 4 * step); }
  // Each of the first 64 threads has a step's.
  WF void put_scalars(float decay, float strength) const {
    if (threadIdx.x < 64) scalar(0, threadIdx.x) = Form::factor_of(decay), scalar(1, threadIdx.x) = strength;
  }

  WF Square factors(int chunk, int keys) const {
    if constexpr (Form::DECAYS_PER_KEY) return Form::factors_of(decays().template read_square<true>(chunk, keys));
    else return Form::DECAYS ? Square::by_column([&](int step) { return scalar(0, 16 * chunk + step); }) : Square(1);
  }
  WF Square strengths(int chunk) const {
    return Form::HAS_STRENGTH ? Square::by_column([&](int step) { return scalar(1, 16 * chunk + step); }) : Square(1);
  }
};

// The decay of each step within its block, at each level of the tree and for the whole chunk.
struct DecayLevels {
  using Tree = StepTree<false>;
  static constexpr int TOP = Tree::LEVELS;
  // Of the steps before it, of those after it, and of the sibling block.
  Square before[TOP + 1], after[TOP + 1], sibling[TOP], whole;
  WF explicit DecayLevels(Square factors) : whole(factors) {
    before[0] = after[0] = Square(1);
    WF_UNROLLED(level, TOP) {
      sibling[level] = Tree::of_siblings(level, whole);
      before[level + 1] = before[level] * Tree::either(level, Square(1), sibling[level]);
      after[level + 1] = after[level] * Tree::either(level, sibling[level], Square(1));
      whole = whole * sibling[level];
    }
  }
  WF Square whole_by_row() { return Square::filled([&](int j) { return whole[j & 2]; }); }
};

template <class Span, int SIDES, int BYTES> struct StateRows {
  using Form = typename Span::Form;
  using Operand = Rounded<typename Form::Element>;
  using PairTile = StepTile<typename Form::Element, 64, 16>;
  using Tree = StepTree<false>;
  static constexpr int READERS = Form::READERS, WRITERS = Form::WRITERS, WARPS = Span::KEYS / 16, SQUARES = Span::VALUES / 16;
  static constexpr int CHECKPOINT_AT = SIDES * Span::BYTES, PAIRS_AT = CHECKPOINT_AT + WARPS * SQUARES * 512;
  static constexpr int SUMS_AT = PAIRS_AT + READERS * WRITERS * PairTile::BYTES;
  static_assert(SUMS_AT + WARPS * 512 == BYTES);
  // For the chunks before the last: their writers as they are at the chunk's end, and their whole decays.
  struct Replay {
    Operand writers[3][WRITERS];
    Square decays[3];
  };
  // Of the readers, of the writers, and of the decay of each step's block.
  struct Gradients {
    Square reads[READERS], writes[WRITERS], decay;
  };
  u32 start = shared_address(shared);
  int own = __shfl_sync(~0u, threadIdx.x / 32, 0);
  // The gradient of the state.
  Square adjoint[SQUARES];
  Replay replay;

  WF Span side_of(int span) const { return {start + span % SIDES * Span::BYTES}; }
  WF PairTile pairs(int reader, int writer) const { return {start + PAIRS_AT + (reader * WRITERS + writer) * PairTile::BYTES}; }
  WF u32 checkpoint_at(int square) const { return start + CHECKPOINT_AT + ((own * SQUARES + square) * 32 + lane()) * 16; }
  WF float& partial_sum(int which, int warp, int step) const { return shared_at<float>(start + SUMS_AT + 512 * warp + 256 * which + 4 * step); }

  // Both take the block's first square of a checkpoint.
  WF void start_from(const uint4* saved) {
    WF_UNROLLED(v, SQUARES) adjoint[v] = Operand(saved[(own * SQUARES + v) * 32 + lane()]).widened();
  }
  WF void fetch_checkpoint(const uint4* saved, bool exists) const {
    WF_UNROLLED(v, SQUARES) fetch_or_clear(checkpoint_at(v), saved + (own * SQUARES + v) * 32 + lane(), exists);
  }
  // The gradient of a step's decay (0) or strength (1), over the block's keys. Each of the first 64 threads has a step.
  WF float scalar_gradient(int which) const {
    float sum = 0;
    WF_UNROLLED(warp, WARPS) sum += partial_sum(which, warp, threadIdx.x % 64);
    return sum;
  }

  // The caller then waits for the whole block.
  WF void begin_span(Span span) {
    pair_values(span);
    WF_UNROLLED(chunk, 3) {
      DecayLevels decays(span.factors(chunk, own));
      const Square scale = Form::DECAYS ? decays.after[decays.TOP] * span.strengths(chunk) : span.strengths(chunk);
      WF_UNROLLED(w, WRITERS) replay.writers[chunk][w] = Operand(span.writer(w).template read_square<true>(chunk, own) * scale);
      replay.decays[chunk] = decays.whole_by_row();
    }
  }

  // Goes back over one chunk. During a span's first, it starts to fetch the checkpoint of the span before.
  WF void retreat(Span span, int chunk, const uint4* earlier, bool has_earlier) {
    Gradients gradients = across_chunks(span, chunk);
    if (chunk == 0) fetch_checkpoint(earlier, has_earlier);
    within_chunk(span, chunk, gradients);
  }

  // The gradients of the pairs of readers and writers, which all warps need.
  WF void pair_values(Span span) const {
#pragma unroll 1
    for (int job = own; job < 4 * READERS * WRITERS; job += WARPS) {
      const int chunk = job % 4, r = job / 4 / WRITERS, w = job / 4 % WRITERS;
      Square sum(0);
      WF_UNROLLED(v, SQUARES) add_dots(sum, span.seed(r).left_side(chunk, v), span.value(w).right_side(chunk, v));
      pairs(r, w).write_square(chunk, 0, sum);
    }
  }

  // What the state before a chunk, and the gradient of the one after it, contribute. That state is made again from the
  // checkpoint, a few squares at a time.
  WF Gradients across_chunks(Span span, int chunk) {
    constexpr int GROUP = SQUARES % 4 == 0 ? 4 : SQUARES % 2 == 0 ? 2 : 1;
    Gradients gradients;
    WF_UNROLLED(r, READERS) gradients.reads[r] = Square(0);
    WF_UNROLLED(w, WRITERS) gradients.writes[w] = Square(0);
    float overlap[4] = {};
    WF_UNROLLED(group, SQUARES / GROUP) {
      Square state[GROUP];
      WF_UNROLLED(i, GROUP) state[i] = Operand(load_piece(checkpoint_at(group * GROUP + i))).widened();
      WF_UNROLLED(earlier, 3) if (earlier < chunk) WF_UNROLLED(i, GROUP) {
        if constexpr (Form::DECAYS) state[i] = state[i] * replay.decays[earlier];
        WF_UNROLLED(w, WRITERS) add_dots(state[i], replay.writers[earlier][w], span.value(w).flipped_right(earlier, group * GROUP + i));
      }
      WF_UNROLLED(i, GROUP) {
        const int v = group * GROUP + i;
        WF_UNROLLED(w, WRITERS) add_dots(gradients.writes[w], Operand(adjoint[v]), span.value(w).right_side(chunk, v));
        WF_UNROLLED(r, READERS) add_dots(gradients.reads[r], Operand(state[i]), span.seed(r).right_side(chunk, v));
        WF_UNROLLED(j, 8) overlap[j % 4] = fmaf(state[i][j], adjoint[v][j], overlap[j % 4]);
      }
    }
    if constexpr (Form::DECAYS) {
      Lanes<2> rows;
      WF_UNROLLED(half, 2) rows.at[half] = overlap[2 * half] + overlap[2 * half + 1];
      WF_UNROLLED(bit, 2) WF_UNROLLED(half, 2) rows.at[half] += swapped(rows.at[half], 1 << bit);
      gradients.decay = Square::filled([&](int j) { return rows.at[j / 2 % 2]; });
    }
    return gradients;
  }

  // Adds what the pairs that `keeps` picks contribute to each other.
  template <class Keeps, class KeepsFlipped>
  WF void add_pairs(Gradients& gradients, int chunk, Square (&reads)[READERS], Square (&writes)[WRITERS], Keeps keeps, KeepsFlipped keeps_flipped) const {
    WF_UNROLLED(r, READERS) WF_UNROLLED(w, WRITERS) {
      add_dots(gradients.reads[r], Operand(writes[w]), pairs(r, w).right_side(chunk, 0).only(keeps));
      add_dots(gradients.writes[w], Operand(reads[r]), pairs(r, w).flipped_right(chunk, 0).only(keeps_flipped));
    }
  }

  // Takes the gradients one level down the tree: the adjoint of a turn of `Chunk::pair_by_levels`.
  WF void descend(Gradients& gradients, int chunk, int level, DecayLevels& decays, Square (&all_reads)[READERS], Square (&all_writes)[WRITERS]) const {
    Square reads[READERS], writes[WRITERS], of_reads(0), of_writes(0);
    const Square sibling = decays.sibling[level];
    WF_UNROLLED(r, READERS) {
      reads[r] = all_reads[r] * decays.before[level];
      of_reads = r == 0 ? reads[r] * gradients.reads[r] : of_reads + reads[r] * gradients.reads[r];
      gradients.reads[r] = gradients.reads[r] * Tree::either(level, Square(1), sibling);
    }
    WF_UNROLLED(w, WRITERS) {
      writes[w] = all_writes[w] * decays.after[level];
      of_writes = w == 0 ? writes[w] * gradients.writes[w] : of_writes + writes[w] * gradients.writes[w];
      gradients.writes[w] = gradients.writes[w] * Tree::either(level, sibling, Square(1));
    }
    gradients.decay = gradients.decay * sibling + Tree::of_siblings(level, Tree::block_sums(level, Tree::either(level, of_writes, of_reads)));
    add_pairs(gradients, chunk, reads, writes, [&](int j) { return meets_at(level, j); }, [&](int j) { return meets_at<true>(level, j); });
  }

  // Steps the adjoint back over a chunk, finishes the chunk's gradients, and leaves them in its tiles.
  WF void within_chunk(Span span, int chunk, Gradients& gradients) {
    const Square factors = span.factors(chunk, own), strengths = span.strengths(chunk);
    const Square queries = span.reader(0).template read_square<true>(chunk, own), keys = span.writer(0).template read_square<true>(chunk, own);
    Square reads[READERS] = {Form::READS_FIRST ? queries : queries * factors}, writes[WRITERS] = {keys * strengths};
    if constexpr (Form::IS_DELTA) reads[1] = -keys * factors;
    if constexpr (Form::IS_LOW_RANK) {
      reads[1] = span.reader(1).template read_square<true>(chunk, own);
      writes[1] = span.writer(1).template read_square<true>(chunk, own);
    }
    DecayLevels decays(factors);
    Operand from_start[READERS];
    WF_UNROLLED(r, READERS) from_start[r] = Operand(Form::DECAYS ? reads[r] * decays.before[decays.TOP] : reads[r]);
    WF_UNROLLED(v, SQUARES) {
      if constexpr (Form::DECAYS) adjoint[v] = adjoint[v] * decays.whole_by_row();
      WF_UNROLLED(r, READERS) add_dots(adjoint[v], from_start[r], span.seed(r).flipped_right(chunk, v));
    }
    if constexpr (Form::DECAYS) {
      WF_UNROLLED(down, decays.TOP) descend(gradients, chunk, decays.TOP - 1 - down, decays, reads, writes);
    } else {
      add_pairs(gradients, chunk, reads, writes, [](int j) { return is_below_diagonal(j); }, [](int j) { return is_below_diagonal<true>(j); });
    }

    if constexpr (!Form::READS_FIRST) {
      gradients.decay = gradients.decay + queries * gradients.reads[0];
      gradients.reads[0] = gradients.reads[0] * factors;
      // A query also reads its own step's writes, which have not decayed.
      WF_UNROLLED(w, WRITERS) {
        const Square own_step = Square::by_column([&](int step) { return float(pairs(0, w).number_at(16 * chunk + step, step)); });
        gradients.reads[0] = gradients.reads[0] + own_step * writes[w];
        gradients.writes[w] = gradients.writes[w] + own_step * queries;
      }
    }
    if constexpr (Form::HAS_STRENGTH) sum_over_keys(1, chunk, keys * gradients.writes[0]);
    gradients.writes[0] = gradients.writes[0] * strengths;
    if constexpr (Form::IS_DELTA) {
      gradients.decay = gradients.decay - keys * gradients.reads[1];
      gradients.writes[0] = gradients.writes[0] - factors * gradients.reads[1];
    }
    if constexpr (Form::IS_LOGARITHM) gradients.decay = gradients.decay * factors;
    if constexpr (Form::DECAYS_PER_KEY) span.decays().template write_square<true>(chunk, own, gradients.decay);
    else if constexpr (Form::DECAYS) sum_over_keys(0, chunk, gradients.decay);
    WF_UNROLLED(r, Span::READER_TILES) span.reader(r).template write_square<true>(chunk, own, gradients.reads[r]);
    WF_UNROLLED(w, WRITERS) span.writer(w).template write_square<true>(chunk, own, gradients.writes[w]);
  }

  // Each exchange halves the steps that a lane still sums.
  WF void sum_over_keys(int which, int chunk, Square x) const {
    const auto halved = [](float low, float high, int bit) { return (lane() & bit ? high : low) + swapped(lane() & bit ? low : high, bit); };
    const float even = halved(x[0] + x[2], x[4] + x[6], 4), odd = halved(x[1] + x[3], x[5] + x[7], 4), part = halved(even, odd, 8);
    const float sum = part + swapped(part, 16);
    if (lane() < 16) partial_sum(which, own, 16 * chunk + (lane() & 4) * 2 + lane() % 4 * 2 + lane() / 8) = sum;
  }
};
