// How the warps of a group give each other the values that all of them need whole.

// Gives every block of the group a SLICE of bytes for each of its chunks. SLOTS rounds are alive at once, BYTES apart
// from byte AT on. Blocks that exchange within themselves, as the heads of a block-diagonal product can, have no peers.
//
// A warp waits for round n - 1 before it sends round n, which frees the oldest slot. When rounds are copied, though,
// each sub-tile has one slot here and two in L2, and waits for its own rounds only.
template <class Block, int SLICE, int HEADER, int SLOTS, int AT, int BYTES, int FIRST_BARRIER> struct Exchange {
  static constexpr int PEERS = Block::SPAN == ONE_BLOCK ? 1 : Block::BLOCKS, PAYLOAD = SLICE * PEERS * Block::CHUNKS;
  const Block& block;
  // The group's memory in L2 has flags before this address, and slots from it on.
  char* through_l2;
  // The lane's first word within a slot's payload, and the bytes that its arrival announces.
  u32 own, expected;
  WF Exchange(const Block& block, char* through_l2, int own)
      : block(block), through_l2(through_l2), own(own),
        expected(lane() == 0 && block.share() == 0 ? SLICE * (Block::BLOCKS - 1) : 0) {}
  static WF int chunk(const Block& block) { return PEERS == 1 ? block.own_chunk() : block.chunk(); }
  static WF u32 slot(u32 round) { return AT + round % SLOTS * BYTES; }
  WF Barrier barrier(u32 round) const { return block.barrier(FIRST_BARRIER + round % SLOTS * (Block::SPAN == COPIED ? 2 : 1)); }
  WF Barrier landed(u32 round) const { return {barrier(round).address + 8}; }
  WF char* in_l2(u32 round) const { return through_l2 + 2 * AT + (Block::SPAN == COPIED ? round % (2 * SLOTS) : round % SLOTS * 2) * BYTES; }

  WF void put(u32 round, int index, u32 word) const {
    if (!block.is_owner()) return;
    if constexpr (Block::SPAN == THROUGH_L2) return put_tagged(in_l2(round) + 2 * own, index, word, block.tag(round));
    if constexpr (Block::SPAN == COPIED) return void(((u32*)(in_l2(round) + own))[index] = word);
    const u32 first = block.memory + own + HEADER + slot(round);
    if constexpr (Block::SPAN == CLUSTER) WF_UNROLLED(other, Block::BLOCKS - 1) {
      asm volatile("{.reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
                   " add.u32 to, to, %4; st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %3, [barrier];}"
                   ::"r"(first), "r"(barrier(round).address), "r"((block.rank + 1 + other) % Block::BLOCKS), "r"(word), "r"(4 * index) : "memory");
    }
    shared_at<u32>(first + 4 * index) = word;
  }

  // Follows the warp's last `put` of a round.
  WF void publish(u32 round) const {
    if constexpr (Block::SPAN == CLUSTER) barrier(round).arrive_expecting(expected);
    if constexpr (Block::SPAN == COPIED) barrier(round).arrive();
  }

  // A courier raises the block's flag once its warps have published, waits for all flags, and copies the round in.
  WF void forward(u32 round) const {
    constexpr int APART = Block::COUNTERS, FLAGS = Block::BLOCKS * APART;
    u32* const flags = (u32*)through_l2 - (FIRST_BARRIER / 2 - Block::INBOX + round % SLOTS + 1) * FLAGS;
    barrier(round).wait(round / SLOTS);
    if (lane() == 0) release(flags + block.rank * APART, block.tag(round));
#pragma unroll 1
    for (u32 tries = 0;;) {
      bool are_raised = true;
      WF_UNROLLED(i, (Block::BLOCKS + 31) / 32) are_raised &= (int)(acquire(flags + (i * 32 + lane()) % Block::BLOCKS * APART) - block.tag(round)) >= 0;
      if (__all_sync(~0u, are_raised) || !block.patience.allows(++tries)) break;
    }
    __syncwarp();
    if (lane() != 0) return;
    fence_global_tiles();
    landed(round).arrive_expecting(PAYLOAD);
    bulk_copy(block.memory + slot(round) + HEADER, in_l2(round), PAYLOAD, landed(round));
  }

  WF void wait(u32 round) const {
    if constexpr (Block::SPAN == THROUGH_L2) {
      constexpr int TURNS = (PAYLOAD + 2048 * Block::WARPS - 1) / (2048 * Block::WARPS);
#pragma unroll 1
      for (int turn = 0; turn < TURNS; turn++) {
        TaggedCopy<PAYLOAD, TURNS * Block::WARPS>::run(block.memory + slot(round) + HEADER, in_l2(round), turn * Block::WARPS + block.warp, block.tag(round), block.patience);
      }
    }
    if constexpr (Block::SPAN == CLUSTER) barrier(round).wait(round / SLOTS);
    else if constexpr (Block::SPAN == COPIED) landed(round).wait(round / SLOTS);
    else Block::meet();
  }

  WF void wait_for_previous(u32 round) const {
    if constexpr (Block::SPAN == COPIED) wait(round + SLOTS);
    else if constexpr (Block::SPAN != THROUGH_L2) wait(round + 2 * SLOTS - 1);
    else if (round > 0) wait(round - 1);
  }
};

// An exchange of the operand of a product. A carried one is read a step after it was sent.
template <class Block, class Format, int WIDTH, int SLOTS, int AT, int BYTES, int FIRST_BARRIER, class Tile = Tile<Format, Block::ROWS>>
struct Operand : Exchange<Block, Tile::SLICE, Tile::HEADER, SLOTS, AT, BYTES, FIRST_BARRIER> {
  WF Operand(const Block& block, char* through_l2)
      : Operand::Exchange(block, through_l2, Operand::chunk(block) * Tile::SLICE + block.first_own_row() * 16 + 4 * kept(Tile::own_word())) {}
  WF void send(u32 tick, int unit, Lanes<Block::LANES> x) const {
    if (WIDTH < Operand::PEERS * Block::CHUNKS * 8 && unit >= WIDTH) x = Lanes<Block::LANES>(0);
    Tile::encode(x, [&](int index, u32 word) { this->put(tick, index, word); });
    this->publish(tick);
  }
  WF Tile current(u32 tick) const { return this->block.template tile_at<Format>(this->slot(tick)); }
  WF Tile previous(u32 tick) const {
    return this->block.template tile_at<Format>(this->slot(tick + SLOTS - Block::SUBTILES), tick < Block::SUBTILES);
  }

  template <class At> WF void start_from(At at) const {
    constexpr int COUNT = rows_per_job(Block::ROWS, WIDTH, Block::WARPS), JOBS = Block::ROWS / COUNT;
#pragma unroll 1
    for (int job = this->block.warp; job < Block::SUBTILES * JOBS; job += Block::WARPS) {
      const auto row_at = [&](int row) { return at(this->block.row(job / JOBS, row)) + this->block.rank / Operand::PEERS * WIDTH; };
      previous(job / JOBS).template fill<COUNT, WIDTH, WIDTH % 4 == 0>(job % JOBS * COUNT, row_at);
    }
  }
};

// An exchange of each warp's part of a row reduction. A thread's rows are padded to a power of two, N.
template <class Block, class How, int SLOTS, int AT, int BYTES, int FIRST_BARRIER, int N = Block::LANES == 6 ? 8 : Block::LANES>
struct Reduction : Exchange<Block, 16 * N * Block::OWNERS, 0, SLOTS, AT, BYTES, FIRST_BARRIER> {
  // Each owner's rows have a section of the payload.
  static constexpr int SECTION = Reduction::PAYLOAD / Block::OWNERS;
  static WF int section(const Block& block) { return block.share() % Block::OWNERS * SECTION; }
  WF Reduction(const Block& block, char* through_l2)
      : Reduction::Exchange(block, through_l2, section(block) + block.chunk() * 16 * N + lane() / (32 / N) * 16 + lane() % 4 * 4) {}

  // Each shuffle halves the rows that a lane looks after, which takes far fewer than reducing every row in every lane.
  WF void send(u32 tick, Lanes<Block::LANES> x) const {
    float part[N];
    WF_UNROLLED(j, N) part[j] = x.at[j % Block::LANES];
    WF_UNROLLED(level, 3) {
      const int lanes = 16 >> level, half = N >> (level + 1);
      if (half == 0) part[0] = How::of(part[0], swapped(part[0], lanes));
      WF_UNROLLED(j, half) {
        const bool is_upper = lane() & lanes;
        part[j] = How::of(is_upper ? part[j + half] : part[j], swapped(is_upper ? part[j] : part[j + half], lanes));
      }
    }
    if (lane() % (32 / N) < 4) this->put(tick, 0, __float_as_uint(part[0]));
    this->publish(tick);
  }

  WF Lanes<Block::LANES> total(u32 tick) const {
    constexpr int WORDS = SECTION / 4;
    Lanes<1> parts[2] = {Lanes<1>(How::nothing()), Lanes<1>(How::nothing())};
    WF_UNROLLED(round, (WORDS + 31) / 32) {
      if (round * 32 + lane() >= WORDS) continue;
      const float part = shared_at<float>(this->block.memory + section(this->block) + 4 * lane() + this->slot(tick) + round * 128);
      parts[round % 2].at[0] = round < 2 ? part : How::of(parts[round % 2].at[0], part);
    }
    const float own = across_warp<How, 4 * N>(include<How>(parts[0], true, parts[1])).at[0];
    Lanes<Block::LANES> total(own);
    if constexpr (N > 1) WF_UNROLLED(j, Block::LANES) total.at[j] = __shfl_sync(~0u, own, j * 4 + lane() % 4);
    return total;
  }
};
