// Matmuls in which each block multiplies only its own columns of the operand, for the units of all blocks.

// Brings each thread its GATES partial sums from every block. A warp's target number t is the block that lies
// t * K_SLICES + k_slice + 1 after its own, so that the blocks do not all send to the same one at once.
//
// A slot is [distance][octet][owner][piece][lane]. There are two, from byte START on in a cluster, and otherwise for each
// block in L2. A block meets between its rounds, so it has read one round before any block can send the next but one.
template <class Block, int GATES, int START, int FIRST_BARRIER> struct PartialSums {
  static constexpr bool IS_POLLED = Block::SCOPE == THROUGH_L2;
  static constexpr int WORDS = GATES * Block::LANES, EACH = WORDS % 4 == 0 && !IS_POLLED ? 4 : 2, PIECES = WORDS / EACH;
  static constexpr int PIECE = 128 * EACH, SHARE = PIECES * PIECE, SOURCE = Block::OCTETS * Block::OWNERS * SHARE, BYTES = Block::BLOCKS * SOURCE;
  const Block& block;
  char* through_l2;
  // Where the lane's first piece lies within the part of a slot that one block fills.
  u32 own;
  WF PartialSums(const Block& block, char* through_l2)
      : block(block), through_l2(through_l2), own(in_register(block.own_octet() * Block::OWNERS * SHARE + lane() * EACH * 4)) {}
  WF Barrier barrier(u32 round) const { return block.barrier(FIRST_BARRIER + round % 2); }
  WF u32 in_shared(u32 round) const { return block.memory + START + round % 2 * BYTES + own; }
  WF char* in_l2(u32 round, u32 rank) const { return through_l2 + 2 * (START * Block::BLOCKS + (2 * rank + round % 2) * BYTES + own); }

  WF void send(u32 round, int target, Gates<GATES, Block::LANES * Block::OWNERS> sums) const {
    const u32 distance = target * Block::K_SLICES + block.k_slice();
    if ((target + 1) * Block::K_SLICES > Block::BLOCKS && distance >= Block::BLOCKS) return;
    const u32 ahead = block.rank + 1 + distance, rank = ahead < Block::BLOCKS ? ahead : ahead - Block::BLOCKS;
    [[maybe_unused]] u32 address, counter;
    if constexpr (!IS_POLLED) address = in_peer(in_shared(round), rank), counter = in_peer(barrier(round).address, rank);
    WF_UNROLLED(owner, Block::OWNERS) WF_UNROLLED(piece, PIECES) {
      u32 x[4] = {};
      WF_UNROLLED(i, EACH) x[i] = __float_as_uint(sums[(piece * EACH + i) / Block::LANES].at[owner * Block::LANES + (piece * EACH + i) % Block::LANES]);
      const u32 offset = distance * SOURCE + owner * SHARE + piece * PIECE;
      if constexpr (IS_POLLED) put_two_tagged(in_l2(round, rank) + 2 * offset, x[0], x[1], block.tag(round));
      else if constexpr (EACH == 2) store_in_peer(address + offset, counter, make_uint2(x[0], x[1]));
      else store_in_peer(address + offset, counter, make_uint4(x[0], x[1], x[2], x[3]));
    }
  }

  // Follows the warp's last `send` of a round.
  WF void publish(u32 round) const {
    if constexpr (!IS_POLLED) barrier(round).arrive_expecting(block.warp == 0 && lane() == 0 ? BYTES : 0);
  }
  WF void wait(u32 round) const {
    if constexpr (!IS_POLLED) barrier(round).wait_for_cluster(round / 2);
  }

  // As they would be tagged, if there are only two.
  static WF uint4 load_sums(u32 address) {
    if (EACH == 4) return shared_at<uint4>(address);
    const uint2 two = shared_at<uint2>(address);
    return make_uint4(two.x, 0, two.y, 0);
  }

  // In the order of the blocks' distances. K slices that own no rows get zeros.
  WF Gates<GATES, Block::LANES> totals(u32 round) const {
    constexpr int ALL = Block::BLOCKS * PIECES, AT_ONCE = 8;
    const auto offset = [&](int i) { return i / PIECES * SOURCE + block.k_slice() * SHARE + i % PIECES * PIECE; };
    float total[WORDS] = {};
    if (block.is_owner()) WF_UNROLLED(turn, (ALL + AT_ONCE - 1) / AT_ONCE) {
      uint4 got[AT_ONCE];
      const int count = least(AT_ONCE, ALL - turn * AT_ONCE);
      if constexpr (IS_POLLED) {
#pragma unroll 1
        for (u32 tries = 0;;) {
          bool all_fresh = true;
          WF_UNROLLED(i, count) got[i] = get_two_tagged(in_l2(round, block.rank) + 2 * offset(turn * AT_ONCE + i));
          WF_UNROLLED(i, count) all_fresh &= got[i].y == block.tag(round) && got[i].w == block.tag(round);
          if (__all_sync(~0u, all_fresh) || !block.spin_limit.allows(++tries)) break;
        }
      } else {
        WF_UNROLLED(i, count) got[i] = load_sums(in_shared(round) + offset(turn * AT_ONCE + i));
      }
      WF_UNROLLED(i, count) {
        const u32 x[4] = {got[i].x, EACH == 2 ? got[i].z : got[i].y, got[i].z, got[i].w};
        WF_UNROLLED(j, EACH) total[(turn * AT_ONCE + i) % PIECES * EACH + j] += __uint_as_float(x[j]);
      }
    }
    Gates<GATES, Block::LANES> result;
    WF_UNROLLED(i, WORDS) result.gate[i / Block::LANES].at[i % Block::LANES] = total[i];
    return result;
  }
};
