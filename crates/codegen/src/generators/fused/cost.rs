//! Roughly how long a fused kernel takes.

use super::fusion::{Fusion, SharedTile};
use super::shape::Shape;
use crate::context::{Context, points};
use crate::hardware::costs::fused::{
    COLUMN_CLOCKS, EXPOSED_BLOCK_PART, EXPOSED_LOADING_PART, LATENCY_CLOCKS, LOADED_BYTES_PER_CLOCK,
    MATMUL_FACTOR, STEP_CLOCKS,
};
use crate::hardware::costs::{CLOCKS_PER_US, instruction_clocks};

pub(super) fn estimate_us(context: &Context, fusion: &Fusion, shape: Shape) -> f64 {
    let (nest, (places, _)) = (&fusion.nest, fusion.places(shape));
    let matmuls = nest.matmuls().map(|(matmul, left, _)| {
        let steps = nest.cell[left].shape.width().div_ceil(16) as f64;
        steps * instruction_clocks(fusion.width(matmul, shape), !fusion.is_left_shared_tile(left))
    });
    let columns = fusion.values().into_iter().map(|id| fusion.width(id, shape)).sum::<usize>() as f64;
    let of_warpgroup = MATMUL_FACTOR * matmuls.sum::<f64>() + COLUMN_CLOCKS * columns;
    let computing = (shape.fragments * shape.bands) as f64 * of_warpgroup + STEP_CLOCKS;
    let loading = |wanted: fn(&SharedTile) -> bool| {
        let bytes = fusion
            .shared_tiles
            .iter()
            .filter(|(_, shared_tile)| wanted(shared_tile))
            .map(|(id, _)| 2 * places[id].bytes);
        LATENCY_CLOCKS + bytes.sum::<usize>() as f64 / LOADED_BYTES_PER_CLOCK
    };
    let each = loading(|shared_tile| !shared_tile.is_steady);
    let step =
        if shape.prefetches { each.max(computing + EXPOSED_LOADING_PART * each) } else { each + computing };
    let steps = points(&fusion.extents(fusion.time.as_slice()), &context.sizes) as f64;
    let later_turns = (shape.turns - 1) as f64 * (computing + 2.0 * LATENCY_CLOCKS);
    let alone = 2.0 * loading(|shared_tile| shared_tile.is_steady) + steps * step + later_turns;

    let together = fusion.together(context, shape);
    let waves = fusion.blocks(shape).at(&context.sizes).div_ceil(together * context.request.target.sm_count);
    waves as f64 * alone * (1.0 + EXPOSED_BLOCK_PART * (together - 1) as f64) / CLOCKS_PER_US
}
