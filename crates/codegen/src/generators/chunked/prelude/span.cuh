// A span: the four chunks that follow a checkpoint, as the kernel for the gradients along the keys has them.

// In shared memory. Gradients replace the tiles along the keys.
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
  static constexpr int BYTES = DECAYS_AT + (Form::DECAYS_PER_KEY ? DecayTile::BYTES : Form::SUMS_DECAY_GRADIENTS ? 4 * DecayTable::Tile::BYTES : 0);
  u32 address;

  WF KeyTile reader(int i) const { return {address + i * KeyTile::BYTES}; }
  WF KeyTile writer(int i) const { return reader(READER_TILES + i); }
  WF DecayTile decays() const { return {address + DECAYS_AT}; }
  WF DecayTable remains(int chunk) const { return {{address + DECAYS_AT + chunk * DecayTable::Tile::BYTES}}; }
  // What each writer wrote, and the gradient of what each reader read.
  WF ValueTile value(int i) const { return {address + VALUES_AT + i * ValueTile::BYTES}; }
  WF ValueTile seed(int i) const { return value(Form::WRITERS + i); }
  WF float& scalar(int which, int step) const { return shared_at<float>(address + SCALARS_AT + 256 * which + 4 * step); }
  // Each of the first 64 threads has a step's.
  WF void put_scalars(float decay, float strength) const {
    if (threadIdx.x >= 64) return;
    scalar(0, threadIdx.x) = Form::factor_of(decay), scalar(1, threadIdx.x) = strength;
    if constexpr (Form::SUMS_DECAY_GRADIENTS) remains(threadIdx.x / 16).tabulate(Form::factor_of(decay), 1);
  }

  // Of each step, as far as the tree of steps is to apply them.
  WF Square factors(int chunk, int keys) const {
    if constexpr (Form::DECAYS_PER_KEY) return Form::factors_of(decays().template read_square<true>(chunk, keys));
    else return Form::DECAYS && !Form::SUMS_DECAY_GRADIENTS ? Square::by_column([&](int step) { return scalar(0, 16 * chunk + step); }) : Square(1);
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
};

// The decay of a chunk: from its start to each step's readers, from each step's writers to its end, and over all of it.
struct ChunkDecays {
  Square to_readers, from_writers, whole;
  WF explicit ChunkDecays(DecayLevels levels)
      : to_readers(levels.before[levels.TOP]), from_writers(levels.after[levels.TOP]), whole(Square::filled([&](int j) { return levels.whole[j & 2]; })) {}
  WF explicit ChunkDecays(DecayTable table)
      : to_readers(Square::by_column([&](int step) { return table.of_state(step + 1); })),
        from_writers(Square::by_column([&](int step) { return table.of_write(step, 16); })), whole(table.of_state(16)) {}
};
