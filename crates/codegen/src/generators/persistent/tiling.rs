//! How a product is spread over blocks and warps.
//!
//! A block takes some rows, some columns and a *K slice* of the sums. It converts its part of the operand into tiles in
//! shared memory. Each warp multiplies one tile by a *panel* of packed weights. The K slices of a block's warps are
//! added there, and those of different blocks by whoever reads the result.

use super::products::Product;
use super::threads::{THREADS, WARP, WARPS};
use crate::cuda::Format;

/// The rows of the tensor cores' narrow operand, and the columns of their wide one.
const GROUP: usize = 8;
const PAIR: usize = 16;
/// Of a warp's pairs times its groups. More sums would not stay in registers.
const MOST_SUMS: usize = 8;
/// The numbers of an operand that a lane loads at once.
const MOST_LOADED: usize = 32;
/// What a warp takes of one step's weights for one pair.
const PAIR_BYTES: usize = 2 * WARP * 16;
/// The registers for streamed weights together with the sums, or with the operand while that is converted.
const SPARE_REGISTERS: usize = 88;
/// Those that one span of streamed weights may take.
const MOST_SPAN_REGISTERS: usize = 32;
const BLOCK_COUNTS: [usize; 14] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128];

/// How one dimension is divided: among blocks, each block's share into passes, and each pass among warps.
#[derive(Clone, Copy, Debug)]
pub(super) struct Division {
    pub blocks: usize,
    pub passes: usize,
    pub warps: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub format: Format,
    pub heads: usize,
    pub rows: Division,
    pub columns: Division,
    pub depth: Division,
    /// What one warp multiplies: groups of 8 rows, pairs of 8 columns, and steps along the sum.
    pub groups: usize,
    pub pairs: usize,
    pub steps: usize,
}

/// The first steps of each panel stay in shared memory. The others stream from L2, a *span* of steps at a time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Streaming {
    pub held_steps: usize,
    pub span: usize,
}

impl Division {
    pub fn shares(self) -> usize {
        self.blocks * self.passes * self.warps
    }

    /// Of some units among at most so many blocks and warps. Returns also the units of a warp, at most `most`.
    fn of(units: usize, blocks: usize, warps: usize, most: usize) -> (Self, usize) {
        let own = units.div_ceil(blocks);
        let passes = own.div_ceil(warps * most);
        let each = own.div_ceil(warps * passes);
        let warps = own.div_ceil(each * passes);
        (Self { blocks: units.div_ceil(each * warps * passes), passes, warps }, each)
    }
}

impl Tiling {
    /// The ways to multiply `rows` rows on at most so many blocks, with so much room for what passes.
    pub fn all(
        product: &Product,
        format: Format,
        rows: usize,
        blocks: usize,
        room_bytes: usize,
    ) -> Vec<Self> {
        let (groups, steps, mut found) = (rows.div_ceil(GROUP), format.steps(product.depth()), Vec::new());
        let counts = |most: usize| BLOCK_COUNTS.into_iter().filter(move |&count| count <= most);
        let most_steps = format.steps(MOST_LOADED * WARP);
        for row_blocks in counts(groups.min(blocks / product.heads)) {
            for k_blocks in counts(steps.min(blocks / product.heads / row_blocks)) {
                let column_blocks = blocks / product.heads / row_blocks / k_blocks;
                for (k_warps, most_pairs) in [1, 2, 4, 8, 16].into_iter().flat_map(|it| [(it, 1), (it, 2)]) {
                    let (depth, steps) = Division::of(steps, k_blocks, k_warps, most_steps);
                    for row_warps in [1, 2, 4, 8, 16].into_iter().filter(|it| it * depth.warps <= WARPS) {
                        let group_bytes =
                            row_warps * depth.warps * format.tile_bytes(GROUP, format.padded(1, 1) * steps);
                        let most_groups = (MOST_SUMS / most_pairs).min(room_bytes / group_bytes).max(1);
                        let (rows, groups) = Division::of(groups, row_blocks, row_warps, most_groups);
                        let column_warps = WARPS / depth.warps / rows.warps;
                        let (columns, pairs) = Division::of(
                            product.columns.div_ceil(PAIR),
                            column_blocks,
                            column_warps,
                            most_pairs,
                        );
                        if depth.passes == 1 && pairs == most_pairs && rows.warps * 2 > row_warps {
                            found.push(Self {
                                format,
                                heads: product.heads,
                                rows,
                                columns,
                                depth,
                                groups,
                                pairs,
                                steps,
                            });
                        }
                    }
                }
            }
        }
        found.retain(|it| it.passing_bytes() <= room_bytes);
        found
    }

    pub fn blocks(&self) -> usize {
        self.heads * self.rows.blocks * self.columns.blocks * self.depth.blocks
    }

    pub fn warps(&self) -> usize {
        self.rows.warps * self.columns.warps * self.depth.warps
    }

    pub fn tile_rows(&self) -> usize {
        self.groups * GROUP
    }

    /// The length of a warp's sums.
    pub fn tile_depth(&self) -> usize {
        self.format.padded(1, 1) * self.steps
    }

    pub fn padded_rows(&self) -> usize {
        self.rows.shares() * self.tile_rows()
    }

    /// Of one head.
    pub fn padded_columns(&self) -> usize {
        self.columns.shares() * self.pairs * PAIR
    }

    pub fn panels(&self) -> usize {
        self.heads * self.columns.shares() * self.depth.shares()
    }

    /// With the scales of its columns.
    pub fn panel_bytes(&self) -> usize {
        self.pairs * (self.steps * PAIR_BYTES + PAIR_BYTES / 2)
    }

    /// One step of all of a block's panels.
    pub fn step_bytes(&self) -> usize {
        self.columns.passes * self.columns.warps * self.depth.warps * self.pairs * PAIR_BYTES
    }

    /// The numbers that each lane loads, if a warp converts so many rows of a tile together.
    fn loaded(&self, rows: usize) -> usize {
        (rows * self.tile_depth()).div_ceil(4 * WARP) * 4
    }

    /// The rows that a warp converts together: as many as keep all warps busy for as few round trips as can be.
    pub fn filled_rows(&self) -> usize {
        let fitting = [8, 4, 2, 1].into_iter().filter(|&count| self.loaded(count) <= MOST_LOADED);
        let round_trips =
            |count: usize| (self.rows.warps * self.depth.warps * self.tile_rows()).div_ceil(count * WARPS);
        fitting.min_by_key(|&count| (round_trips(count), self.loaded(count))).expect("one row fits")
    }

    /// The bytes after each plane of a tile, with which the stores of those rows fill the banks.
    pub fn plane_padding(&self) -> usize {
        (16 * self.filled_rows() / self.format.parts()).max(16) % 128
    }

    /// With at most so many steps held.
    pub fn streaming(&self, most_held: usize) -> Streaming {
        let converting = self.loaded(self.filled_rows());
        let registers = (SPARE_REGISTERS - converting.max(8 * self.groups * self.pairs)) / 2;
        let (longest, least) =
            (registers.min(MOST_SPAN_REGISTERS) / (8 * self.pairs), self.steps.saturating_sub(most_held));
        let suits = |&span: &usize| least.next_multiple_of(span) <= self.steps.min(least + 1);
        let span = (2..=longest).rfind(suits).unwrap_or(1);
        Streaming { held_steps: self.steps - least.next_multiple_of(span), span }
    }

    /// The shared memory that a block needs while it multiplies: for the tiles, and for its warps' sums.
    pub fn passing_bytes(&self) -> usize {
        let planes = self.rows.warps * self.depth.warps * self.steps * 4;
        let padding = planes * self.plane_padding();
        let sums = if self.depth.warps > 1 { THREADS * self.groups * self.pairs * 16 } else { 0 };
        self.rows.warps * self.depth.warps * self.format.tile_bytes(self.tile_rows(), self.tile_depth())
            + padding
            + sums
    }
}
