// How an iteration's inputs reach a block: from memory or from the layer below, through producer warps, into its inbox.

// Tagged copies of the inbox of the layer above. From one group to the next that is a ring of RING iterations.
// From the last group back to the first it holds all iterations of a pass, in each of two buffers.
template <class Block, int POSITIONS, int RING, int BYTES> struct Link {
  char* start;
  u32 first_tag, first_slot, slot_mask;
  // An iteration can be written once the readers have received this many more iterations of the launch than its number.
  int needed, known_received = 0;
  const u32* received;

  // The link into a layer: the block's own, or with `above` the next one.
  WF Link(const Block& block, u32 own_layer, int above, char* rings, char* between_passes, Index iterations_between) {
    const u32 position = (block.position + above) % POSITIONS, pass = (own_layer + above) / POSITIONS;
    const bool is_ring = position != 0;
    const u32 before = block.passed + (above && !is_ring ? block.all_iterations : 0);
    start = is_ring ? rings + (Index)((position - 1) * block.tiles + block.tile) * RING * BYTES
                    : between_passes + (Index)(pass % 2 * block.tiles + block.tile) * iterations_between * BYTES;
    first_tag = block.epoch + before + 1, first_slot = is_ring ? before : 0, slot_mask = is_ring ? RING - 1 : ~0u;
    needed = before + 1 - (is_ring ? RING : 2 * block.all_iterations);
    received = block.counters + ((int)(position - block.position) * (int)(block.tiles * Block::BLOCKS) - (int)block.rank) * Block::COUNTERS + 1;
  }
  // The link as one thread writes to it, from this byte of each slot on.
  WF Link for_writer_at(int byte) const {
    Link own = *this;
    own.start = in_register(start + byte), own.first_tag = in_register(first_tag), own.first_slot = in_register(first_slot), own.slot_mask = in_register(slot_mask);
    return own;
  }
  WF char* slot(u32 iteration) const { return start + (Index)((first_slot + iteration) & slot_mask) * BYTES; }

  // Holds an iteration back until every block above has received what that iteration will overwrite.
  WF void wait_for_room(const Block& block, u32 iteration) {
    if (block.warp % Block::PRODUCER_SET != 0) return;
#pragma unroll 1
    for (u32 tries = 0; known_received < needed + (int)iteration && block.spin_limit.allows(++tries);) {
      // A tag left by an earlier launch is at most the epoch.
      int slowest = 0x7fffffff;
      WF_UNROLLED(round, (Block::BLOCKS + 31) / 32) {
        slowest = least(slowest, (int)(peek(received + (round * 32 + lane()) % Block::BLOCKS * Block::COUNTERS) - block.epoch));
      }
      known_received = __reduce_min_sync(~0u, slowest);
    }
  }
};

// A compute warp's share of one value that goes over a link, from byte START of the inbox's slots on.
template <class Block, class Format, int WIDTH, int START, class Link> struct Outlet {
  using Slot = Tile<Format, Block::ROWS>;
  Link link;
  u32 is_open;
  WF Outlet(const Block& block, Link into, bool is_wanted) : link(into.for_writer_at(2 * (START + block.octet() * Slot::SLICE + block.first_own_row() * 16 + 4 * Slot::own_word()))),
        is_open(in_register(is_wanted && block.is_owner() && Slot::has_words() && block.octet() * 8 < WIDTH)) {}
  WF void send(u32 iteration, int unit, Lanes<Block::LANES> x) const {
    if (WIDTH < Block::BLOCKS * Block::OCTETS * 8 && unit >= WIDTH) x = Lanes<Block::LANES>(0);
    char* const first = link.slot(iteration);
    Slot::encode(x, [&](int index, u32 word) { put_tagged(first, index, word, link.first_tag + iteration, is_open); });
  }
};

// The same for a value that is only used elementwise, so that each block above needs just its own units:
// [block][row][unit].
template <class Block, int START, class Link> struct OwnOutlet {
  static constexpr int UNITS = Block::OCTETS * 8;
  Link link;
  u32 is_open;
  WF OwnOutlet(const Block& block, Link into, bool is_wanted)
      : link(into.for_writer_at(2 * START + 8 * ((block.rank * Block::ROWS + block.own_row) * UNITS + block.own_octet() * 8 + lane() / 4))),
        is_open(in_register(is_wanted && block.is_owner() && (Block::ROWS > 1 || lane() % 4 == 0))) {}
  WF void send(u32 iteration, int, Lanes<Block::LANES> x) const {
    char* const first = link.slot(iteration);
    WF_UNROLLED(j, Block::LANES) put_tagged(first, Rows<Block::LANES>::offset(j) * UNITS, __float_as_uint(x.at[j]), link.first_tag + iteration, is_open);
  }
};

// The inputs of the next few iterations, in slots of BYTES from byte START on. Sets of producers take iterations in turn,
// and the members of a set take jobs in turn.
template <class Block, int START, int BYTES> struct Inbox {
  // The bytes between rows of the block's own columns. The padding spreads a warp's reads over all banks.
  template <int SIZE> static constexpr int PITCH = Block::OCTETS * 8 * SIZE + 16;
  const Block& block;
  u32 jobs = 0;
  WF Inbox(const Block& block) : block(block) {}
  WF u32 slot(u32 iteration) const { return block.memory + START + iteration % Block::INBOX * BYTES; }
  WF Barrier full(u32 iteration) const { return block.barrier(iteration % Block::INBOX); }
  WF Barrier empty(u32 iteration) const { return block.barrier(Block::INBOX + iteration % Block::INBOX); }
  template <class Format, int OFFSET> WF Tile<Format, Block::ROWS> tile(u32 iteration, bool is_from_memory) const {
    return block.template tile_at<Format>(START + iteration % Block::INBOX * BYTES + OFFSET, is_from_memory);
  }

  // The thread's values of a column, from whole rows or from what `load_own` brought.
  template <class Number, int WIDTH, int OFFSET> WF auto read(u32 iteration, int column) const {
    const int word = least(column, WIDTH - 1) * int(sizeof(Number) / 4);
    return rows_apart<Number, 16>(slot(iteration) + OFFSET + word / 4 * Block::ROWS * 16 + word % 4 * 4);
  }
  template <class Number, int OFFSET> WF auto read_own(u32 iteration) const {
    return rows_apart<Number, PITCH<sizeof(Number)>>(slot(iteration) + OFFSET + (block.own_octet() * 8 + lane() / 4) * sizeof(Number));
  }
  template <class Number, int APART> WF auto rows_apart(u32 first) const {
    Lanes<Block::LANES, decltype(loaded(Number()))> x;
    WF_UNROLLED(j, Block::LANES) x.at[j] = shared_at<Number>(first + (block.own_row + Rows<Block::LANES>::offset(j)) * APART);
    return x;
  }

  WF void wait(u32 iteration) const { full(iteration).wait(iteration / Block::INBOX); }
  WF void release(u32 iteration) const { empty(iteration).arrive(); }

  WF u32 first_iteration() const { return (block.warp + PRODUCERS) / Block::PRODUCER_SET; }
  WF void wait_for_slot(u32 iteration) const { empty(iteration).wait(iteration / Block::INBOX - 1); }
  // A free slot shows that the iteration it held has been received; the start of a pass, that all earlier ones have.
  WF void report(u32 iteration) const { if (threadIdx.x == 0) post(block.counters + 1, block.tag(iteration) - least<u32>(iteration + 1, Block::INBOX)); }
  WF void deliver(u32 iteration) const { full(iteration).arrive(); }

  template <int JOBS, class Job> WF void take_turns(Job job) {
#pragma unroll 1
    for (int index = (block.warp - jobs) % Block::PRODUCER_SET; index < JOBS; index += Block::PRODUCER_SET) job(index);
    jobs += JOBS;
  }

  template <class Format, int WIDTH, int OFFSET, class At> WF void load(u32 iteration, At at) {
    constexpr int COUNT = rows_per_job(Block::ROWS, WIDTH, 1);
    take_turns<Block::ROWS / COUNT>([&](int job) {
      tile<Format, OFFSET>(iteration, true).template fill<COUNT, WIDTH, WIDTH % 4 == 0>(job * COUNT, [&](int row) { return at(block.row(iteration, row)); });
    });
  }

  // Brings whole rows bit for bit, and does not wait for them.
  template <int WIDTH, bool ALIGNED, int OFFSET, class At> WF void load_rows(u32 iteration, At at) const {
    constexpr int EACH = ALIGNED ? 16 : 4, PER_ROW = WIDTH * sizeof(*at(0)) / EACH;
#pragma unroll 1
    for (int i = threadIdx.x % (32 * Block::PRODUCER_SET); i < Block::ROWS * PER_ROW; i += 32 * Block::PRODUCER_SET) {
      const int row = i / PER_ROW, byte = i % PER_ROW * EACH;
      const u32 target = slot(iteration) + OFFSET + (byte / 16 * Block::ROWS + row) * 16 + byte % 16;
      const char* const source = (const char*)at(block.row(iteration, row)) + byte;
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(target), "l"(source), "n"(EACH) : "memory");
    }
  }

  // The same for only the block's own units of the columns from FIRST on.
  template <int WIDTH, int FIRST, bool ALIGNED, int OFFSET, class At> WF void load_own(u32 iteration, At at) const {
    constexpr int SIZE = sizeof(*at(0)), EACH = ALIGNED ? 16 / SIZE : 1, PER_ROW = Block::OCTETS * 8 / EACH, THREADS = 32 * Block::PRODUCER_SET;
    // Finding a row takes far longer than a copy, so a thread takes several pieces of a long one.
    constexpr int SHARING = Block::ROWS == 1 ? THREADS : PER_ROW <= 2 ? 2 : PER_ROW <= 4 ? 4 : PER_ROW <= 8 || THREADS < 128 ? 8 : 16;
    const int first = threadIdx.x % SHARING * EACH;
#pragma unroll 1
    for (int row = threadIdx.x % THREADS / SHARING; row < Block::ROWS; row += THREADS / SHARING) {
      const auto* const start = at(block.row(iteration, row));
      WF_UNROLLED(piece, (PER_ROW + SHARING - 1) / SHARING) {
        const int own = first + piece * SHARING * EACH;
        if (PER_ROW % SHARING != 0 && own >= PER_ROW * EACH) break;
        const u32 target = slot(iteration) + OFFSET + row * PITCH<SIZE> + own * SIZE;
        const auto* const source = start + least<int>(FIRST + block.rank * Block::OCTETS * 8 + own, WIDTH - EACH);
        // No asynchronous copy is as small as one 16-bit number.
        if constexpr (SIZE * EACH == 2) shared_at<unsigned short>(target) = source->bits;
        else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(target), "l"(source), "n"(SIZE * EACH) : "memory");
      }
    }
  }
  WF void expect_own(u32 iteration) const { full(iteration).expect_own_copies(); }

  template <int OFFSET, class PreTiled> WF void copy(u32 iteration, PreTiled pre_tiled) const {
    if (threadIdx.x % (32 * Block::PRODUCER_SET) != 0) return;
    full(iteration).expect_bytes(PreTiled::BYTES);
    bulk_copy(slot(iteration) + OFFSET, pre_tiled.tile(block.row(iteration, 0)), PreTiled::BYTES, full(iteration));
  }

  static WF constexpr int jobs_for(int bytes) { return ((bytes - 1) / (1024 * Block::PRODUCER_SET) + 1) * Block::PRODUCER_SET; }

  template <int OFFSET, int LINKED, class Link> WF void receive_own(u32 iteration, const Link& below) {
    constexpr int ROW = Block::OCTETS * 32, PAYLOAD = Block::ROWS * ROW, JOBS = jobs_for(PAYLOAD);
    take_turns<JOBS>([&](int job) {
      const char* const source = below.slot(iteration) + 2 * (LINKED + block.rank * PAYLOAD);
      TaggedCopy<PAYLOAD, JOBS, ROW, PITCH<4> - ROW>::run(slot(iteration) + OFFSET, source, job, below.first_tag + iteration, block.spin_limit);
    });
  }

  template <class Format, int WIDTH, int OFFSET, int LINKED, class Link> WF void receive(u32 iteration, const Link& below) {
    using Slot = Tile<Format, Block::ROWS>;
    constexpr int PAYLOAD = (WIDTH + 7) / 8 * Slot::SLICE, JOBS = jobs_for(PAYLOAD);
    take_turns<JOBS>([&](int job) {
      const u32 target = tile<Format, OFFSET>(iteration, false).start + Slot::HEADER;
      TaggedCopy<PAYLOAD, JOBS>::run(target, below.slot(iteration) + 2 * LINKED, job, below.first_tag + iteration, block.spin_limit);
    });
  }
};
