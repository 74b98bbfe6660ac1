// How a tick's inputs reach a block: from memory or from the layer below, through loader warps, into its inbox.

// Tagged images of the inbox of the layer above. From one group to the next that is a ring of RING ticks.
// From the last group back to the first it holds all ticks of a pass, in each of two buffers.
template <class Block, int POSITIONS, int RING, int BYTES> struct Link {
  char* start;
  u32 first_tag, first_slot, slot_mask;
  // A tick can be written once the readers have received this many more ticks of the launch than its number.
  int needed, known_received = 0;
  const u32* received;

  // The link into a stage: the block's own, or with `above` the next one.
  WF Link(const Block& block, u32 own_stage, int above, char* rings, char* between_passes, Index ticks_between) {
    const u32 position = (block.position + above) % POSITIONS, pass = (own_stage + above) / POSITIONS;
    const bool is_ring = position != 0;
    const u32 before = block.passed + (above && !is_ring ? block.all_ticks : 0);
    start = is_ring ? rings + (Index)((position - 1) * block.tiles + block.tile) * RING * BYTES
                    : between_passes + (Index)(pass % 2 * block.tiles + block.tile) * ticks_between * BYTES;
    first_tag = block.epoch + before + 1, first_slot = is_ring ? before : 0, slot_mask = is_ring ? RING - 1 : ~0u;
    needed = before + 1 - (is_ring ? RING : 2 * block.all_ticks);
    received = block.counters + ((int)(position - block.position) * (int)(block.tiles * Block::BLOCKS) - (int)block.rank) * Block::COUNTERS + 1;
  }
  // The link as one thread writes to it, from this byte of each slot on.
  WF Link kept_from(int byte) const {
    Link own = *this;
    own.start = kept(start + byte), own.first_tag = kept(first_tag), own.first_slot = kept(first_slot), own.slot_mask = kept(slot_mask);
    return own;
  }
  WF char* slot(u32 tick) const { return start + (Index)((first_slot + tick) & slot_mask) * BYTES; }

  // Holds a tick back until every block above has received what that tick will overwrite.
  WF void wait_for_room(const Block& block, u32 tick) {
    if (block.warp % Block::TEAM != 0) return;
#pragma unroll 1
    for (u32 tries = 0; known_received < needed + (int)tick && block.patience.allows(++tries);) {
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
  using Image = Tile<Format, Block::ROWS>;
  Link link;
  u32 is_open;
  WF Outlet(const Block& block, Link into, bool is_wanted) : link(into.kept_from(2 * (START + block.chunk() * Image::SLICE + block.first_own_row() * 16 + 4 * Image::own_word()))),
        is_open(kept(is_wanted && block.is_owner() && block.chunk() * 8 < WIDTH)) {}
  WF void send(u32 tick, int unit, Lanes<Block::LANES> x) const {
    if (WIDTH < Block::BLOCKS * Block::CHUNKS * 8 && unit >= WIDTH) x = Lanes<Block::LANES>(0);
    char* const first = link.slot(tick);
    Image::encode(x, [&](int index, u32 word) { put_tagged(first, index, word, link.first_tag + tick, is_open); });
  }
};

// The same for a value that is only used elementwise, so that each block above needs just its own units: [block][row][unit].
template <class Block, int START, class Link> struct OwnOutlet {
  static constexpr int UNITS = Block::CHUNKS * 8;
  Link link;
  u32 is_open;
  WF OwnOutlet(const Block& block, Link into, bool is_wanted)
      : link(into.kept_from(2 * START + 8 * ((block.rank * Block::ROWS + block.own_row) * UNITS + block.own_chunk() * 8 + lane() / 4))),
        is_open(kept(is_wanted && block.is_owner() && (Block::ROWS > 1 || lane() % 4 == 0))) {}
  WF void send(u32 tick, int, Lanes<Block::LANES> x) const {
    char* const first = link.slot(tick);
    WF_UNROLLED(j, Block::LANES) put_tagged(first, Rows<Block::LANES>::offset(j) * UNITS, __float_as_uint(x.at[j]), link.first_tag + tick, is_open);
  }
};

// The inputs of the next few ticks, in slots of BYTES from byte START on. Teams of loaders take ticks in turn,
// and the members of a team take jobs in turn.
template <class Block, int START, int BYTES> struct Inbox {
  // The bytes between rows of the block's own columns. The padding spreads a warp's reads over all banks.
  template <int SIZE> static constexpr int PITCH = Block::CHUNKS * 8 * SIZE + 16;
  const Block& block;
  u32 jobs = 0;
  WF Inbox(const Block& block) : block(block) {}
  WF u32 slot(u32 tick) const { return block.memory + START + tick % Block::INBOX * BYTES; }
  WF Barrier full(u32 tick) const { return block.barrier(tick % Block::INBOX); }
  WF Barrier empty(u32 tick) const { return block.barrier(Block::INBOX + tick % Block::INBOX); }
  template <class Format, int OFFSET> WF Tile<Format, Block::ROWS> tile(u32 tick, bool is_from_memory) const {
    return block.template tile_at<Format>(START + tick % Block::INBOX * BYTES + OFFSET, is_from_memory);
  }

  // The thread's values of a column, from whole rows or from what `load_own` brought.
  template <int WIDTH, int OFFSET> WF Lanes<Block::LANES> read(u32 tick, int column) const {
    column = least(column, WIDTH - 1);
    return rows_apart<float, 16>(slot(tick) + OFFSET + column / 4 * Block::ROWS * 16 + column % 4 * 4);
  }
  template <class Number, int OFFSET> WF Lanes<Block::LANES> read_own(u32 tick) const {
    return rows_apart<Number, PITCH<sizeof(Number)>>(slot(tick) + OFFSET + (block.own_chunk() * 8 + lane() / 4) * sizeof(Number));
  }
  template <class Number, int APART> WF Lanes<Block::LANES> rows_apart(u32 first) const {
    Lanes<Block::LANES> x;
    WF_UNROLLED(j, Block::LANES) x.at[j] = shared_at<Number>(first + (block.own_row + Rows<Block::LANES>::offset(j)) * APART);
    return x;
  }

  WF void wait(u32 tick) const { full(tick).wait(tick / Block::INBOX); }
  WF void release(u32 tick) const { empty(tick).arrive(); }

  WF u32 first_tick() const { return (block.warp + LOADERS) / Block::TEAM; }
  WF void wait_for_slot(u32 tick) const { empty(tick).wait(tick / Block::INBOX - 1); }
  // A free slot shows that the tick it held has been received; the start of a pass, that all earlier ones have.
  WF void report(u32 tick) const { if (threadIdx.x == 0) post(block.counters + 1, block.tag(tick) - least<u32>(tick + 1, Block::INBOX)); }
  WF void deliver(u32 tick) const { full(tick).arrive(); }

  template <int JOBS, class Job> WF void take_turns(Job job) {
#pragma unroll 1
    for (int index = (block.warp - jobs) % Block::TEAM; index < JOBS; index += Block::TEAM) job(index);
    jobs += JOBS;
  }

  template <class Format, int WIDTH, int OFFSET, class At> WF void load(u32 tick, At at) {
    constexpr int COUNT = rows_per_job(Block::ROWS, WIDTH, 1);
    take_turns<Block::ROWS / COUNT>([&](int job) {
      tile<Format, OFFSET>(tick, true).template fill<COUNT, WIDTH, WIDTH % 4 == 0>(job * COUNT, [&](int row) { return at(block.row(tick, row)); });
    });
  }

  // Brings only the block's own units of the columns from FIRST on, and does not wait for them.
  template <int WIDTH, int FIRST, int OFFSET, class At> WF void load_own(u32 tick, At at) const {
    constexpr int SIZE = sizeof(*at(0)), MOST = 16 / SIZE;
    constexpr int EACH = WIDTH % MOST == 0 && FIRST % MOST == 0 ? MOST : 1, PER_ROW = Block::CHUNKS * 8 / EACH;
#pragma unroll 1
    for (int i = threadIdx.x % (32 * Block::TEAM); i < Block::ROWS * PER_ROW; i += 32 * Block::TEAM) {
      const int own = i % PER_ROW * EACH, column = least<int>(FIRST + block.rank * Block::CHUNKS * 8 + own, WIDTH - EACH);
      const u32 target = slot(tick) + OFFSET + i / PER_ROW * PITCH<SIZE> + own * SIZE;
      const auto* const source = at(block.row(tick, i / PER_ROW)) + column;
      // No asynchronous copy is as small as one 16-bit number.
      if constexpr (SIZE * EACH == 2) shared_at<unsigned short>(target) = source->bits;
      else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(target), "l"(source), "n"(SIZE * EACH) : "memory");
    }
  }
  WF void expect_own(u32 tick) const { full(tick).expect_own_copies(); }

  template <int OFFSET, class Image> WF void copy(u32 tick, Image image) const {
    if (threadIdx.x % (32 * Block::TEAM) != 0) return;
    full(tick).expect_bytes(Image::BYTES);
    bulk_copy(slot(tick) + OFFSET, image.tile(block.row(tick, 0)), Image::BYTES, full(tick));
  }

  static WF constexpr int jobs_for(int bytes) { return ((bytes - 1) / (1024 * Block::TEAM) + 1) * Block::TEAM; }

  template <int OFFSET, int LINKED, class Link> WF void receive_own(u32 tick, const Link& below) {
    constexpr int ROW = Block::CHUNKS * 32, PAYLOAD = Block::ROWS * ROW, JOBS = jobs_for(PAYLOAD);
    take_turns<JOBS>([&](int job) {
      const char* const source = below.slot(tick) + 2 * (LINKED + block.rank * PAYLOAD);
      TaggedCopy<PAYLOAD, JOBS, ROW, PITCH<4> - ROW>::run(slot(tick) + OFFSET, source, job, below.first_tag + tick, block.patience);
    });
  }

  template <class Format, int WIDTH, int OFFSET, int LINKED, class Link> WF void receive(u32 tick, const Link& below) {
    using Image = Tile<Format, Block::ROWS>;
    constexpr int PAYLOAD = (WIDTH + 7) / 8 * Image::SLICE, JOBS = jobs_for(PAYLOAD);
    take_turns<JOBS>([&](int job) {
      const u32 target = tile<Format, OFFSET>(tick, false).start + Image::HEADER;
      TaggedCopy<PAYLOAD, JOBS>::run(target, below.slot(tick) + 2 * LINKED, job, below.first_tag + tick, block.patience);
    });
  }
};
