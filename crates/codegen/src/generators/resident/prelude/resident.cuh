// The resident kernel: a group of blocks owns one layer and one tile of the batch for all steps.
// A block has four producer warps, then its compute warps. An iteration is one step of one sub-tile of ROWS rows.

enum Scope { ONE_BLOCK, CLUSTER, THROUGH_L2, COPIED };
constexpr int PRODUCERS = 4;

template <int REGISTERS> WF void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }
template <int REGISTERS> WF void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

// A block's place in the launch. It runs one layer after another, each in a pass, if they are more than the groups.
// Shared memory starts with the barriers: the inbox's full, its empty, and those of the exchanges.
// It has OCTETS octets of 8 units, and K_SLICES warps for each. Those of them that are owners divide its rows.
// Neighbouring tiles are the HEADS of the same rows.
template <int BLOCKS_, int OCTETS_, int K_SLICES_, int ROWS_, int SUBTILES_, int INBOX_, int PRODUCER_SET_, Scope SCOPE_, bool TENSOR_CORES, int HEADS_> struct Block {
  static constexpr int BLOCKS = BLOCKS_, OCTETS = OCTETS_, K_SLICES = K_SLICES_, ROWS = ROWS_, SUBTILES = SUBTILES_, INBOX = INBOX_, PRODUCER_SET = PRODUCER_SET_;
  static constexpr int WARPS = OCTETS * K_SLICES, OWNERS = least(K_SLICES, (ROWS + 7) / 8);
  static constexpr int LANES = ROWS == 1 ? 1 : ROWS / OWNERS / 4, COUNTERS = 32, HEADS = HEADS_;
  static constexpr Scope SCOPE = SCOPE_;
  u32 rank, tile, tiles, position, all_iterations, memory, own_piece, own_split_piece;
  // The iterations that have work, after some that have none.
  u32 iterations = all_iterations, idle_iterations = 0;
  int warp, own_row, own_stored;
  Index first_row, rows;
  int head;
  // Tags count from the iterations of all earlier launches, then from those of this launch's earlier passes.
  u32 epoch, passed = 0;
  // A cache line per block: the epoch, and the tag of the last iteration received.
  u32* counters;
  SpinLimit spin_limit;

  WF Block(u32 tiles, Index first_tile, Index rows, u32 steps, u32* all_counters, SpinLimit spin_limit)
      : rank(blockIdx.x % BLOCKS), tile(blockIdx.x / BLOCKS % tiles), tiles(tiles), position(blockIdx.x / BLOCKS / tiles),
        all_iterations(steps * SUBTILES), memory(in_register(shared_address(shared))),
        own_piece(in_register(memory + (TENSOR_CORES ? Tile<Whole, ROWS>::piece_offset() : Tile<Fma, ROWS>::piece_offset()))),
        own_split_piece(in_register(memory + Tile<SplitF16, ROWS>::piece_offset())),
        warp(__shfl_sync(~0u, threadIdx.x / 32, 0) - PRODUCERS), own_row(in_register(first_own_row() + Tile<Whole, ROWS>::row(0))),
        first_row((first_tile + tile) / HEADS * (ROWS * SUBTILES)), rows(rows), head((first_tile + tile) % HEADS),
        counters(all_counters + blockIdx.x * COUNTERS), spin_limit(spin_limit) {
    own_stored = in_register(is_owner() && (ROWS > 1 || lane() % 4 == 0) ? least<Index>(rows - first_row, ROWS * SUBTILES) - own_row : 0);
    epoch = peek(counters);
  }

  WF Barrier barrier(u32 index) const { return {memory + 8 * index}; }
  template <class Format> WF Tile<Format, ROWS> tile_at(u32 offset, bool has_row_scales = false) const {
    return {memory + offset, (Tile<Format, ROWS>::IS_SPLIT ? own_split_piece : own_piece) + offset, has_row_scales};
  }

  // Zeroes the tiles, whose padding is never written, and sets up the barriers.
  template <int BARRIERS, int FIRST_TILE, int END> WF void begin_pass() const {
    constexpr int THREADS = 32 * (PRODUCERS + WARPS);
    if (passed) asm volatile("barrier.sync 0, %0;" ::"n"(THREADS) : "memory");
#pragma unroll 1
    for (int i = threadIdx.x; i < BARRIERS; i += THREADS) {
      if (passed) barrier(i).retire();
      const bool awaits_copy = SCOPE == COPIED && i >= 2 * INBOX && i % 2 == 1;
      barrier(i).expect_threads(awaits_copy ? 1 : 32 * (i < INBOX ? PRODUCER_SET : WARPS));
    }
#pragma unroll 1
    for (int i = FIRST_TILE + threadIdx.x * 16; i < END; i += THREADS * 16) shared_at<uint4>(memory + i) = make_uint4(0, 0, 0, 0);
    fence_shared_tiles();
    asm volatile("barrier.sync 0, %0;" ::"n"(THREADS) : "memory");
    if constexpr (SCOPE == CLUSTER) asm volatile("barrier.cluster.arrive;" ::: "memory");
  }

  // Weights that all blocks load at once arrive late for all. A layer has time to spare while those below it start,
  // since a hand-over takes more clocks than these.
  WF void let_lower_layers_load() const {
    constexpr u32 CLOCKS_PER_LAYER = 400;
    if (!passed) for (const u32 from = clock(); u32(clock()) - from < position * CLOCKS_PER_LAYER;) {}
  }

  // Waits for the block's other compute warps.
  static WF void meet() { asm volatile("bar.sync 1, %0;" ::"n"(32 * WARPS) : "memory"); }

  // Waits until every compute warp has its weights and its share of the initial state in shared memory,
  // and until the group's other blocks can be sent to.
  WF void start() const {
    asm volatile("cp.async.wait_all;" ::: "memory");
    fence_shared_tiles();
    meet();
    if constexpr (SCOPE == CLUSTER) asm volatile("barrier.cluster.wait;" ::: "memory");
  }

  WF void end_pass() {
    if constexpr (SCOPE == CLUSTER) if (loads()) asm volatile("barrier.cluster.wait;" ::: "memory");
    passed += all_iterations;
  }
  WF void end_launch(u32 passes) const { if (threadIdx.x == 0) post(counters, epoch + passes * all_iterations); }

  // A row has work while its position, which counts up or down from `first`, is below its length.
  template <class At> WF void skip_idle_steps(Index first, bool rises, At length_at) {
    Lanes<1, Index> longest(0);
#pragma unroll 1
    for (int i = lane(); i < ROWS * SUBTILES; i += 32) longest.at[0] = max(longest.at[0], *length_at(least(first_row + i, rows - 1)));
    const Index length = least(across_warp<Max, 1>(longest).at[0], 1ll << 40);
    const Index until_change = rises ? length - first : first - length + 1;
    const u32 change = until_change < 0 ? 0 : least<Index>(until_change * SUBTILES, all_iterations);
    idle_iterations = rises ? 0 : change, iterations = rises ? change : all_iterations - change;
  }

  WF bool loads() const { return warp < 0; }
  WF int all_gather_warp() const { return warp + PRODUCERS / 2; }
  WF int k_slice() const { return K_SLICES == 1 ? 0 : (u32)warp / OCTETS; }
  WF bool is_owner() const { return OWNERS == K_SLICES || k_slice() < OWNERS; }
  WF int first_own_row() const { return k_slice() % OWNERS * (ROWS / OWNERS); }
  WF int own_octet() const { return K_SLICES == 1 ? warp : (u32)warp % OCTETS; }
  WF int octet() const { return rank * OCTETS + own_octet(); }
  WF int unit() const { return in_register(octet() * 8 + lane() / 4); }
  WF u32 tag(u32 iteration) const { return epoch + passed + iteration + 1; }
  WF Index row(u32 iteration, int in_tile) const { return least(first_row + iteration % SUBTILES * ROWS + in_tile, rows - 1); }
  WF Rows<LANES> own_rows(u32 iteration) const {
    const int before = iteration % SUBTILES * ROWS;
    return {first_row + own_row + before, rows, own_stored - before};
  }
};

// The rows that one warp converts at once: as many as fit 16 registers and leave a job for each of some warps.
WF constexpr int rows_per_job(int rows, int width, int warps) {
  int count = least(rows, 8);
  while (count > 1 && (count * width > 512 || count * warps > rows)) count /= 2;
  return count;
}

// Where a thread stores a result in each iteration. Moving this on takes far fewer instructions than finding each address.
// A layer that does not store the result has no rows, which spares the others a branch.
template <class Block, class T> struct Cursor {
  T* at;
  Index row_pitch, step_pitch;
  int stored;
  template <class Number> WF void store(u32 iteration, int column, bool in_row, Lanes<Block::LANES, Number> x) const {
    const int wanted = in_row ? stored - int(iteration % Block::SUBTILES * Block::ROWS) : 0;
    __builtin_assume(__isGlobal(at));
    WF_UNROLLED(j, Block::LANES) if (Rows<Block::LANES>::offset(j) < wanted) at[Rows<Block::LANES>::offset(j) * row_pitch + column] = x.at[j];
  }
  WF void move_on(u32 iteration) {
    const Index to_next_subtile = Block::ROWS * row_pitch;
    at += (iteration + 1) % Block::SUBTILES != 0 ? to_next_subtile : step_pitch - (Block::SUBTILES - 1) * to_next_subtile;
  }
};
template <class Block, class T> WF Cursor<Block, T> cursor(const Block& block, bool is_wanted, T* first, Index row_pitch, Index step_pitch) {
  return {in_register(first), row_pitch, step_pitch, is_wanted ? block.own_stored : 0};
}

// A value kept in registers from one step to the next, for each sub-tile in turn.
template <class Block, int WIDTH, class T = float> struct Carry {
  Lanes<Block::LANES, T> queue[Block::SUBTILES];
  template <class At> WF Carry(const Block& block, At at, int column) {
    WF_UNROLLED(s, Block::SUBTILES) queue[s] = block.own_rows(s).template load<WIDTH>(at, column);
  }
  WF Lanes<Block::LANES, T> previous() const { return queue[0]; }
  WF void keep(Lanes<Block::LANES, T> next) {
    WF_UNROLLED(s, Block::SUBTILES - 1) queue[s] = queue[s + 1];
    queue[Block::SUBTILES - 1] = next;
  }
};

// The same for the lengths of ragged rows. Clamping them to 32 bits halves their registers, and no position can tell.
template <class Block> struct RowLengths {
  using Wide = Lanes<Block::LANES, i64>;
  Lanes<Block::LANES, i32> queue[Block::SUBTILES];
  template <class At> WF RowLengths(const Block& block, At at, int) {
    WF_UNROLLED(s, Block::SUBTILES) queue[s] = cast<i32>(max(min(block.own_rows(s).template load<1>(at, 0), Wide(0x7fffffff)), Wide(0)));
  }
  WF Wide previous() const { return cast<i64>(queue[0]); }
  WF void keep(Wide next) {
    WF_UNROLLED(s, Block::SUBTILES - 1) queue[s] = queue[s + 1];
    queue[Block::SUBTILES - 1] = cast<i32>(next);
  }
};
