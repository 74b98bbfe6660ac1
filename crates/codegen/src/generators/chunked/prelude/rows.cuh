// The gradients of all that lies along the keys: readers, writers, decays and strengths.
//
// They are sums over a state's columns, so here a warp holds 16 of its rows. What was fed back is known by now, in
// both passes, and so the rows are independent. The squares' rows are keys, and their columns are steps or values.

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
    WF_UNROLLED(v, SQUARES) copy_later<16>(checkpoint_at(v), saved + (own * SQUARES + v) * 32 + lane(), exists);
  }
  // The gradient of a step's decay (0) or strength (1), over the block's keys. The first two warps have a step in each lane.
  WF float scalar_gradient(int which) const {
    float sum = 0;
    WF_UNROLLED(warp, WARPS) sum += partial_sum(which, warp, threadIdx.x % 64);
    if (which == 0 && Form::SUMS_DECAY_GRADIENTS) WF_UNROLLED(bit, 4) {
      const float later = __shfl_sync(~0u, sum, lane() + (1 << bit));
      sum += lane() % 16 + (1 << bit) < 16 ? later : 0;
    }
    return sum;
  }

  static WF ChunkDecays decays_of(Span span, int chunk, const DecayLevels& levels) {
    if constexpr (Form::SUMS_DECAY_GRADIENTS) return ChunkDecays(span.remains(chunk));
    else return ChunkDecays(levels);
  }

  // The caller then waits for the whole block.
  WF void begin_span(Span span) {
    pair_values(span);
    WF_UNROLLED(chunk, 3) {
      const ChunkDecays decays = decays_of(span, chunk, DecayLevels(span.factors(chunk, own)));
      const Square scale = Form::DECAYS ? decays.from_writers * span.strengths(chunk) : span.strengths(chunk);
      WF_UNROLLED(w, WRITERS) replay.writers[chunk][w] = Operand(span.writer(w).template read_square<true>(chunk, own) * scale);
      replay.decays[chunk] = decays.whole;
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
      if constexpr (Form::SUMS_DECAY_GRADIENTS) {
        WF_UNROLLED(j, 8) sum[j] *= span.remains(chunk).of_write(Square::column_of(j), Square::row_of(j) + 1);
      }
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

  WF void add_all_pairs(Gradients& gradients, int chunk, Square (&reads)[READERS], Square (&writes)[WRITERS]) const {
    add_pairs(gradients, chunk, reads, writes, [](int j) { return is_below_diagonal(j); }, [](int j) { return is_below_diagonal<true>(j); });
  }

  // For pairs that hold their decay already. A step's decay lies between the readers from that step on and the writers
  // before it, so its gradient is the sum from there on of what is read less what is written. Each pair within that range
  // cancels, which it does exactly because both its ends have the same rounded operands.
  WF void add_decayed_pairs(Gradients& gradients, int chunk, ChunkDecays decays, Square (&reads)[READERS], Square (&writes)[WRITERS]) const {
    const Square written = Operand(writes[0]).widened();
    WF_UNROLLED(r, READERS) gradients.reads[r] = gradients.reads[r] * decays.to_readers;
    gradients.writes[0] = gradients.writes[0] * decays.from_writers;
    // What the next chunks read counts as read in the last step.
    Square passed_on = written * gradients.writes[0];
    float beyond = 0;
    WF_UNROLLED(j, 8) beyond += passed_on[j];
    beyond = among_lanes<Sum, 4, 1>(beyond) + decays.whole[0] * (gradients.decay[0] + gradients.decay[2]);
    add_all_pairs(gradients, chunk, reads, writes);
    Square balance = -written * gradients.writes[0];
    WF_UNROLLED(r, READERS) balance = balance + reads[r] * gradients.reads[r];
    balance[7] += Square::column_of(7) == 15 ? beyond : 0;
    sum_over_keys(0, chunk, balance);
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
    DecayLevels levels(factors);
    const ChunkDecays decays = decays_of(span, chunk, levels);
    Operand from_start[READERS];
    WF_UNROLLED(r, READERS) from_start[r] = Operand(Form::DECAYS ? reads[r] * decays.to_readers : reads[r]);
    WF_UNROLLED(v, SQUARES) {
      if constexpr (Form::DECAYS) adjoint[v] = adjoint[v] * decays.whole;
      WF_UNROLLED(r, READERS) add_dots(adjoint[v], from_start[r], span.seed(r).flipped_right(chunk, v));
    }
    if constexpr (Form::SUMS_DECAY_GRADIENTS) {
      add_decayed_pairs(gradients, chunk, decays, reads, writes);
    } else if constexpr (Form::DECAYS) {
      WF_UNROLLED(down, levels.TOP) descend(gradients, chunk, levels.TOP - 1 - down, levels, reads, writes);
    } else {
      add_all_pairs(gradients, chunk, reads, writes);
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
    else if constexpr (Form::DECAYS && !Form::SUMS_DECAY_GRADIENTS) sum_over_keys(0, chunk, gradients.decay);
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
