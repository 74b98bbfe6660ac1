// How the warps of a group give each other the values that all of them need whole.

// A pair of 16-bit floats from -1 to 1 leaves the top bit of their exponents free, so it needs no tag beside it. One such
// bit flips whenever the word is rewritten, which is enough for a reader that sees every version.
constexpr u32 MARK = 1 << 14;
// A NaN needs the bit, so it moves to the other half. It spoils all matmuls of its row from there too.
WF u32 marked(u32 pair, u32 mark) { return (pair & MARK ? 0x7fff0000 : pair) | mark; }

// A warp copies a part of BYTES of marked data to shared memory, once it has arrived.
template <int BYTES, int PARTS> WF void copy_marked(u32 target, const char* source, int part, u32 mark, SpinLimit spin_limit) {
  constexpr int PIECES = BYTES / 16, ROUNDS = (PIECES + 32 * PARTS - 1) / (32 * PARTS);
  const auto offset = [&](int round) { return 16 * least((part * ROUNDS + round) * 32 + lane(), PIECES - 1); };
  uint4 got[ROUNDS];
#pragma unroll 1
  for (u32 tries = 0;;) {
    WF_UNROLLED(round, ROUNDS) {
      uint4& x = got[round];
      asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(source + offset(round)) : "memory");
    }
    u32 stale = 0;
    WF_UNROLLED(round, ROUNDS) {
      uint4& x = got[round];
      stale |= (x.x ^= mark) | (x.y ^= mark) | (x.z ^= mark) | (x.w ^= mark);
    }
    if (__all_sync(~0u, (stale & MARK) == 0) || !spin_limit.allows(++tries)) break;
  }
  WF_UNROLLED(round, ROUNDS) shared_at<uint4>(target + offset(round)) = got[round];
}

// The same place in the shared memory of another block of the cluster.
WF u32 in_peer(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}
// A barrier there counts the bytes as they land.
WF void store_in_peer(u32 address, u32 barrier, u32 x) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];" ::"r"(address), "r"(barrier), "r"(x) : "memory");
}
WF void store_in_peer(u32 address, u32 barrier, uint2 x) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%2, %3}, [%1];"
               ::"r"(address), "r"(barrier), "r"(x.x), "r"(x.y) : "memory");
}
WF void store_in_peer(u32 address, u32 barrier, uint4 x) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(address), "r"(barrier), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
}

// Gives every block of the group a SLICE of bytes for each of its octets. SLOTS rounds are alive at once, BYTES apart
// from byte START on. Blocks that exchange within themselves, as the heads of a block-diagonal matmul can, have no peers.
//
// A warp waits for round n - 1 before it sends round n, which frees the oldest slot. When rounds are copied, though,
// each sub-tile has one slot here and two in L2, and waits for its own rounds only.
template <class Block, Scope SCOPE, int SLICE, int HEADER, int SLOTS, int START, int BYTES, int FIRST_BARRIER, bool IS_MARKED = false> struct Exchange {
  static constexpr int PEERS = SCOPE == ONE_BLOCK ? 1 : Block::BLOCKS, PAYLOAD = SLICE * PEERS * Block::OCTETS;
  const Block& block;
  // The group's memory in L2 has flags before this address, and slots from it on.
  char* through_l2;
  // The lane's first word within a slot's payload, and the bytes that its arrival announces.
  u32 own, expected;
  // A bit for each slot: the mark of its first round.
  u32 marks = 0;
  WF Exchange(const Block& block, char* through_l2, int own)
      : block(block), through_l2(through_l2), own(own),
        expected(lane() == 0 && block.k_slice() == 0 ? SLICE * (Block::BLOCKS - 1) : 0) {
    // Every round rewrites a whole slot, so the block's own words show what the last launch left in all of it.
    if constexpr (IS_MARKED) marks = __ballot_sync(~0u, lane() < SLOTS && (peek((u32*)(in_l2(lane()) + block.rank * Block::OCTETS * SLICE)) & MARK) == 0);
  }
  WF u32 mark(u32 round) const { return (marks >> round % SLOTS ^ round / SLOTS) % 2 * MARK; }
  static WF int octet(const Block& block) { return PEERS == 1 ? block.own_octet() : block.octet(); }
  static WF u32 slot(u32 round) { return START + round % SLOTS * BYTES; }
  WF Barrier barrier(u32 round) const { return block.barrier(FIRST_BARRIER + round % SLOTS * (SCOPE == COPIED ? 2 : 1)); }
  WF Barrier landed(u32 round) const { return {barrier(round).address + 8}; }
  WF char* in_l2(u32 round) const { return through_l2 + 2 * START + (SCOPE == COPIED ? round % (2 * SLOTS) : round % SLOTS * 2) * BYTES; }

  WF void put(u32 round, int index, u32 word) const {
    if (!block.is_owner()) return;
    if constexpr (IS_MARKED) return post((u32*)(in_l2(round) + own) + index, marked(word, mark(round)));
    if constexpr (SCOPE == THROUGH_L2) return put_tagged(in_l2(round) + 2 * own, index, word, block.tag(round));
    if constexpr (SCOPE == COPIED) return void(((u32*)(in_l2(round) + own))[index] = word);
    put_in_shared(round, index, word);
  }
  template <class Words> WF void put_in_shared(u32 round, int index, Words words) const {
    const u32 first = block.memory + own + HEADER + slot(round);
    if constexpr (SCOPE == CLUSTER) {
      WF_UNROLLED(other, Block::BLOCKS - 1) {
        const u32 rank = (block.rank + 1 + other) % Block::BLOCKS;
        store_in_peer(in_peer(first, rank) + 4 * index, in_peer(barrier(round).address, rank), words);
      }
    }
    shared_at<Words>(first + 4 * index) = words;
  }

  // Follows the warp's last `put` of a round.
  WF void publish(u32 round) const {
    if constexpr (SCOPE == CLUSTER) barrier(round).arrive_expecting(expected);
    if constexpr (SCOPE == COPIED) barrier(round).arrive();
  }

  // An all-gather warp raises the block's flag once its warps have published, waits for all flags, and copies the round
  // in.
  WF void forward(u32 round) const {
    constexpr int APART = Block::COUNTERS, FLAGS = Block::BLOCKS * APART;
    u32* const flags = (u32*)through_l2 - (FIRST_BARRIER / 2 - Block::INBOX + round % SLOTS + 1) * FLAGS;
    barrier(round).wait(round / SLOTS);
    if (lane() == 0) release(flags + block.rank * APART, block.tag(round));
#pragma unroll 1
    for (u32 tries = 0;;) {
      bool are_raised = true;
      WF_UNROLLED(i, (Block::BLOCKS + 31) / 32) are_raised &= (int)(acquire(flags + (i * 32 + lane()) % Block::BLOCKS * APART) - block.tag(round)) >= 0;
      if (__all_sync(~0u, are_raised) || !block.spin_limit.allows(++tries)) break;
    }
    __syncwarp();
    if (lane() != 0) return;
    fence_global_tiles();
    landed(round).arrive_expecting(PAYLOAD);
    bulk_copy(block.memory + slot(round) + HEADER, in_l2(round), PAYLOAD, landed(round));
  }

  WF void wait(u32 round) const {
    if constexpr (SCOPE == THROUGH_L2) {
      constexpr int AT_ONCE = (IS_MARKED ? 4096 : 2048) * Block::WARPS, TURNS = (PAYLOAD + AT_ONCE - 1) / AT_ONCE, PARTS = TURNS * Block::WARPS;
#pragma unroll 1
      for (int turn = 0; turn < TURNS; turn++) {
        const u32 target = block.memory + slot(round) + HEADER, part = turn * Block::WARPS + block.warp;
        if constexpr (IS_MARKED) copy_marked<PAYLOAD, PARTS>(target, in_l2(round), part, mark(round), block.spin_limit);
        else TaggedCopy<PAYLOAD, PARTS>::run(target, in_l2(round), part, block.tag(round), block.spin_limit);
      }
    }
    if constexpr (SCOPE == CLUSTER) barrier(round).wait_for_cluster(round / SLOTS);
    else if constexpr (SCOPE == COPIED) landed(round).wait(round / SLOTS);
    else Block::meet();
  }

  WF void wait_for_previous(u32 round) const {
    if constexpr (SCOPE == COPIED) wait(round + SLOTS);
    else if constexpr (SCOPE != THROUGH_L2) wait(round + 2 * SLOTS - 1);
    else if (round > 0) wait(round - 1);
  }
};

// The columns of an operand, cut at some BOUNDS into parts. A thread has one column of each.
template <int... BOUNDS> struct Parts {
  static constexpr int COUNT = sizeof...(BOUNDS) - 1;
  static WF constexpr int start(int part) {
    int at = 0, found = 0;
    ((found = at++ == part ? BOUNDS : found), ...);
    return found;
  }
  static WF constexpr int columns(int part) { return start(part + 1) - start(part); }
};

// An octet sends its parts side by side. This is a column of weights in the same order, from some unit on.
template <class Parts> struct Woven {
  Column column = {};
  int first_unit = 0;
  WF Woven() {}
  WF Woven(Column column, int first_unit = 0) : column(column), first_unit(first_unit) {}
  WF float operator[](int at) const {
    const int unit = first_unit + at / (8 * Parts::COUNT) * 8 + at % 8, part = at / 8 % Parts::COUNT;
    return unit < Parts::columns(part) ? column[Parts::start(part) + unit] : 0;
  }
};

// An exchange of the operand of a matmul. A carried one is read a step after it was sent.
template <class Block, Scope SCOPE, class Format, class Parts, bool IS_MARKED, int SLOTS, int START, int BYTES, int FIRST_BARRIER, class Tile = Tile<Format, Block::ROWS>>
struct Operand : Exchange<Block, SCOPE, Parts::COUNT * Tile::SLICE, Tile::HEADER, SLOTS, START, BYTES, FIRST_BARRIER, IS_MARKED> {
  static constexpr int PARTS = Parts::COUNT, WIDTH = Parts::start(PARTS);
  WF Operand(const Block& block, char* through_l2)
      : Operand::Exchange(block, through_l2, Operand::octet(block) * PARTS * Tile::SLICE + block.first_own_row() * 16 + 4 * in_register(Tile::own_word())) {}
  WF void send(u32 iteration, int unit, const Lanes<Block::LANES> (&parts)[PARTS]) const {
    WF_UNROLLED(part, PARTS) {
      const bool is_padding = Parts::columns(part) < (Block::SCOPE == ONE_BLOCK ? 1 : Block::BLOCKS) * Block::OCTETS * 8 && unit >= Parts::columns(part);
      const auto x = is_padding ? Lanes<Block::LANES>(0) : parts[part];
      if constexpr (SCOPE == CLUSTER && !Format::PAIRED && Block::ROWS > 1) send_in_pairs(iteration, part * Tile::SLICE / 4, x);
      else Tile::encode(x, [&](int index, u32 word) { if (Tile::has_words()) this->put(iteration, part * Tile::SLICE / 4 + index, word); });
    }
    this->publish(iteration);
  }
  // Two neighbouring units swap a row each, so that a store to a peer has two words, and a warp's leaves no gaps.
  WF void send_in_pairs(u32 iteration, int first, Lanes<Block::LANES> x) const {
    const bool is_odd = lane() & 4;
    WF_UNROLLED(n, Block::LANES / 2) {
      const u32 upper = Format::word(x.at[2 * n]), lower = Format::word(x.at[2 * n + 1]), other = swapped(is_odd ? upper : lower, 4);
      if (this->block.is_owner()) this->put_in_shared(iteration, first + n * 32 + is_odd * 3, is_odd ? make_uint2(other, lower) : make_uint2(upper, other));
    }
  }
  WF Tile current(u32 iteration) const { return this->block.template tile_at<Format>(this->slot(iteration)); }
  WF Tile previous(u32 iteration) const {
    return this->block.template tile_at<Format>(this->slot(iteration + SLOTS - Block::SUBTILES), iteration < Block::SUBTILES);
  }

  // A warp holds the rows that it converts in its registers, if they are short and in one part.
  template <class At> WF void start_from(At at) const {
    constexpr bool IS_HELD = PARTS == 1 && WIDTH <= 1024;
    constexpr int COUNT = IS_HELD ? rows_per_job(Block::ROWS, WIDTH, Block::WARPS) : 1, JOBS = Block::ROWS / COUNT;
#pragma unroll 1
    for (int job = this->block.warp; job < Block::SUBTILES * JOBS; job += Block::WARPS) {
      const auto row_at = [&](int row) { return at(this->block.row(job / JOBS, row)) + this->block.rank / Operand::PEERS * WIDTH; };
      if constexpr (IS_HELD) previous(job / JOBS).template fill<COUNT, WIDTH, WIDTH % 4 == 0>(job % JOBS * COUNT, row_at);
      else weave_row(previous(job / JOBS), job % JOBS, row_at(job % JOBS));
    }
  }

  template <class Number> static WF void weave_row(Tile tile, int row, const Number* source) {
    float scale = 1;
    if constexpr (Format::SCALED) {
      Lanes<1> largest(0);
      for (int column = lane(); column < WIDTH; column += 32) largest.at[0] = fmaxf(largest.at[0], fabsf(source[column]));
      const float unscale = unscale_for(across_warp<Max, 1>(largest).at[0]);
      shared_at<float>(tile.start + 4 * row) = unscale;
      scale = inverse(unscale);
    }
#pragma unroll 1
    for (int octet = lane(); octet < Operand::PAYLOAD / Tile::SLICE; octet += 32) {
      const int part = octet % PARTS, first = octet / PARTS * 8;
      Octet x;
      WF_UNROLLED(i, 8) if (first + i < Parts::columns(part)) x.at[i] = source[Parts::start(part) + first + i];
      WF_UNROLLED(i, Format::PARTS) shared_at<uint4>(tile.start + Tile::HEADER + octet * Tile::SLICE + i * Tile::PLANE + row * 16) = x.piece<Format>(i, scale);
    }
  }
};

// An exchange of each warp's part of a row reduction. A thread's rows are padded to a power of two, N.
template <class Block, class How, int SLOTS, int START, int BYTES, int FIRST_BARRIER, int N = Block::LANES == 6 ? 8 : Block::LANES>
struct Reduction : Exchange<Block, Block::SCOPE, 16 * N * Block::OWNERS, 0, SLOTS, START, BYTES, FIRST_BARRIER> {
  // Each owner's rows have a section of the payload.
  static constexpr int SECTION = Reduction::PAYLOAD / Block::OWNERS;
  static WF int section(const Block& block) { return block.k_slice() % Block::OWNERS * SECTION; }
  WF Reduction(const Block& block, char* through_l2)
      : Reduction::Exchange(block, through_l2, section(block) + block.octet() * 16 * N + lane() / (32 / N) * 16 + lane() % 4 * 4) {}

  // Each shuffle halves the rows that a lane looks after, which takes far fewer than reducing every row in every lane.
  WF void send(u32 iteration, Lanes<Block::LANES> x) const {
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
    if (lane() % (32 / N) < 4) this->put(iteration, 0, __float_as_uint(part[0]));
    this->publish(iteration);
  }

  WF Lanes<Block::LANES> total(u32 iteration) const {
    constexpr int WORDS = SECTION / 4;
    Lanes<1> parts[2] = {Lanes<1>(How::nothing()), Lanes<1>(How::nothing())};
    WF_UNROLLED(round, (WORDS + 31) / 32) {
      if (round * 32 + lane() >= WORDS) continue;
      const float part = shared_at<float>(this->block.memory + section(this->block) + 4 * lane() + this->slot(iteration) + round * 128);
      parts[round % 2].at[0] = round < 2 ? part : How::of(parts[round % 2].at[0], part);
    }
    const float own = across_warp<How, 4 * N>(include<How>(parts[0], true, parts[1])).at[0];
    Lanes<Block::LANES> total(own);
    if constexpr (N > 1) {
      WF_UNROLLED(j, Block::LANES) total.at[j] = __shfl_sync(~0u, own, j * 4 + lane() % 4);
    }
    return total;
  }
};
