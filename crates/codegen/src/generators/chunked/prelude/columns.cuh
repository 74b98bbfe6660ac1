// Sixteen columns of a matrix state, or of its gradient, which a consumer warp holds for all steps.
//
// Its squares are transposed: their rows are those columns, and their columns are keys or steps. The sums of one
// product are then the operand of the next as they lie, and no warp needs another.

template <class Chunk> struct StateColumns {
  using Form = typename Chunk::Form;
  using Operand = Rounded<typename Form::Element>;
  static constexpr int SQUARES = Chunk::KEYS / 16;
  // Among the squares across a chunk's values.
  int own;
  Square state[SQUARES];
  WF explicit StateColumns(int own) : own(own) {}

  // `visit` gets each number that lies within KEYS by VALUES, and its position there. The warp's columns start at `first`.
  template <int KEYS, int VALUES, bool IS_TRANSPOSED, class Visit> WF void each_number(int first, Visit visit) {
    WF_UNROLLED(k, SQUARES) WF_UNROLLED(j, 8) {
      const int key = 16 * k + Square::column_of(j), column = first + Square::row_of(j);
      if (key < KEYS && column < VALUES) visit(state[k][j], IS_TRANSPOSED ? column * KEYS + key : key * VALUES + column);
    }
  }
  template <int KEYS, int VALUES, bool IS_TRANSPOSED, class T> WF void start_from(int first, const T* head) {
    WF_UNROLLED(k, SQUARES) state[k] = Square(0);
    each_number<KEYS, VALUES, IS_TRANSPOSED>(first, [&](float& number, int position) { number = head[position]; });
  }
  template <int KEYS, int VALUES, bool IS_TRANSPOSED, class T> WF void end_in(int first, T* head) {
    each_number<KEYS, VALUES, IS_TRANSPOSED>(first, [&](float& number, int position) { head[position] = number; });
  }
  // The warp's first column has its 1 at this key.
  WF void start_as_identity(int first) {
    WF_UNROLLED(k, SQUARES) state[k] = Square::filled([&](int j) { return float(first + Square::row_of(j) == 16 * k + Square::column_of(j)); });
  }
  // As the warps that hold rows will want it: squares of keys by columns, ACROSS to a row of them.
  template <int ACROSS> WF void save_checkpoint(uint4* first_square) const {
    WF_UNROLLED(k, SQUARES) first_square[k * ACROSS * 32 + lane()] = Operand(state[k]).flipped().words;
  }

  // A summary is the checkpoint of what a piece makes of zeros, and from square IDENTITY_AT on, of the identity.
  template <int ACROSS, int IDENTITY_AT> WF void skip_piece(const uint4* summary, int own_square) {
    const auto square = [&](int down, int across) { return Operand(summary[(down * ACROSS + across) * 32 + lane()]); };
    Operand before[SQUARES];
    WF_UNROLLED(k, SQUARES) before[k] = Operand(state[k]);
    WF_UNROLLED(k, SQUARES) {
      state[k] = square(k, own_square).flipped().widened();
      WF_UNROLLED(from, SQUARES) add_dots(state[k], before[from], square(k, IDENTITY_AT + from));
    }
  }

  WF bool is_spoilt() {
    float zero = 0;
    WF_UNROLLED(k, SQUARES) WF_UNROLLED(j, 8) zero = fmaf(state[k][j], 0, zero);
    return zero != 0;
  }

  WF Square decayed(Chunk chunk, int k) const {
    if (!Form::DECAYS) return state[k];
    return state[k] * Square::by_column([&](int key) { return chunk.whole_decay(16 * k + key); });
  }
  // With zeros at the keys that `clears` picks, whatever they held.
  template <class Clears> WF Square cleared(int k, Clears clears) {
    return Square::filled([&](int j) { return clears(16 * k + Square::column_of(j)) ? 0 : state[k][j]; });
  }
  // For a chunk of one step. A reset may have been folded into the reader, or come before it.
  WF Operand as_seen_by(int reader, Chunk chunk, int k) {
    return Operand(cleared(k, [&](int key) {
      return float(chunk.reader(reader).number_at(0, key)) == 0 || Chunk::follows_decay(reader) && chunk.whole_decay(key) == 0;
    }));
  }

  // Takes a chunk's steps. Their results replace their values, and the second tile may get what was fed back.
  template <bool READS, bool KEEPS_FEEDBACK> WF void advance(Chunk chunk, Pace pace = Pace()) {
    constexpr bool SINGLE_STEPS_DIFFER = Form::HAS_RESETS || Form::READS_FIRST;
    if (SINGLE_STEPS_DIFFER && pace.is_single()) take_steps<READS, KEEPS_FEEDBACK, SINGLE_STEPS_DIFFER>(chunk);
    else take_steps<READS, KEEPS_FEEDBACK, false>(chunk);
  }

  template <bool READS, bool KEEPS_FEEDBACK, bool IS_SINGLE> WF void take_steps(Chunk chunk) {
    constexpr bool CLEARS = IS_SINGLE && Form::HAS_RESETS;
    Square results(0), readings(0);
    WF_UNROLLED(k, SQUARES) {
      const Operand rounded(state[k]);
      if constexpr (READS) add_dots(results, CLEARS ? as_seen_by(0, chunk, k) : rounded, chunk.reader(0).right_side(0, k));
      if constexpr (Form::READERS == 2) add_dots(readings, CLEARS ? as_seen_by(1, chunk, k) : rounded, chunk.reader(1).right_side(0, k));
      if constexpr (CLEARS) state[k] = cleared(k, [&](int key) { return chunk.whole_decay(key) == 0; });
    }
    Square values[Form::WRITERS] = {chunk.value(0).flipped_left(0, own).widened()};
    if constexpr (Form::READERS == 2) {
      readings = chunk.as_read(1, readings);
      if constexpr (Form::IS_DELTA) readings = readings + values[0];
      else add_dots(readings, Operand(values[0]), chunk.pairs(1, 0).right_side(0, 0));
      Square& feedback = values[Form::WRITERS - 1] = Square(0);
      add_dots(feedback, Operand(readings), chunk.pairs(1, Form::WRITERS - 1).right_side(0, 0));
    }
    Operand written[Form::WRITERS];
    WF_UNROLLED(w, Form::WRITERS) written[w] = Operand(chunk.as_written(values[w]));
    WF_UNROLLED(k, SQUARES) {
      state[k] = decayed(chunk, k);
      WF_UNROLLED(w, Form::WRITERS) add_dots(state[k], written[w], chunk.writer(w).flipped_right(0, k));
    }
    if constexpr (!READS) return;
    results = chunk.as_read(0, results);
    WF_UNROLLED(w, IS_SINGLE && Form::READS_FIRST ? 0 : Form::WRITERS) add_dots(results, Operand(values[w]), chunk.pairs(0, w).right_side(0, 0));
    chunk.value(0).template write_square<true>(0, own, results);
    if constexpr (KEEPS_FEEDBACK) chunk.value(1).template write_square<true>(0, own, values[Form::WRITERS - 1]);
  }

  // The adjoint of that. The gradients of the values replace those of the results, and the second tile gets those of
  // the probe's readings. For the delta rule the two are the same.
  WF void retreat(Chunk chunk) {
    Square values[Form::WRITERS];
    WF_UNROLLED(w, Form::WRITERS) values[w] = Square(0);
    WF_UNROLLED(k, SQUARES) WF_UNROLLED(w, Form::WRITERS) add_dots(values[w], Operand(state[k]), chunk.writer(w).right_side(0, k));
    const Operand seeds = chunk.value(0).flipped_left(0, own);
    Operand read[Form::READERS] = {Operand(chunk.as_read(0, seeds.widened()))};
    WF_UNROLLED(w, Form::WRITERS) {
      values[w] = chunk.as_written(values[w]);
      add_dots(values[w], seeds, chunk.pairs(0, w).flipped_right(0, 0));
    }
    if constexpr (Form::READERS == 2) {
      Square readings(0);
      add_dots(readings, Operand(values[Form::WRITERS - 1]), chunk.pairs(1, Form::WRITERS - 1).flipped_right(0, 0));
      read[1] = Operand(chunk.as_read(1, readings));
      values[Form::WRITERS - 1] = readings;
      if constexpr (Form::IS_LOW_RANK) add_dots(values[0], Operand(readings), chunk.pairs(1, 0).flipped_right(0, 0));
    }
    WF_UNROLLED(k, SQUARES) {
      state[k] = decayed(chunk, k);
      WF_UNROLLED(r, Form::READERS) add_dots(state[k], read[r], chunk.reader(r).flipped_right(0, k));
    }
    WF_UNROLLED(w, Form::WRITERS) chunk.value(w).template write_square<true>(0, own, values[w]);
  }
};
