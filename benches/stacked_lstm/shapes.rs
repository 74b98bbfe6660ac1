//! The tables, and the shapes in each.

use std::fmt;

use wavefold::models::Kind;

pub const DEEPEST: usize = 20;
/// [`Entry::suits_the_cpu`] in words.
pub const CPU_LIMITS: &str = "depths 1, 2, 5, 10 and 20 of the depth tables, and shapes of up to 45 GFLOP";

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub batch: usize,
    pub hidden: usize,
    pub length: usize,
    pub depth: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Table {
    Cell,
    SingleLayer,
    Irregular,
    LayerNorm,
    /// Every depth at this batch, hidden size and length.
    Depth([usize; 3]),
}

/// One shape of one table. It prints as the name that the filter sees.
#[derive(Clone, Copy)]
pub struct Entry {
    pub table: Table,
    pub shape: Shape,
}

pub fn all() -> Vec<Entry> {
    let mut entries = Vec::new();
    let mut add = |table, [batch, hidden, length, depth]: [usize; 4]| {
        entries.push(Entry { table, shape: Shape { batch, hidden, length, depth } });
    };
    let small_cells = [(16, 16), (32, 32), (64, 64), (64, 128), (128, 128), (64, 256)];
    for (batch, hidden) in small_cells.into_iter().chain([256, 512, 1024, 2048].map(|size| (size, size))) {
        add(Table::Cell, [batch, hidden, 1, 1]);
    }
    for (batch, hidden) in [(16, 16), (32, 32), (64, 64), (128, 128), (256, 256), (256, 512)] {
        add(Table::SingleLayer, [batch, hidden, 100, 1]);
    }
    for shape in
        [[24, 96, 200, 3], [48, 200, 80, 6], [100, 150, 64, 2], [320, 448, 100, 3], [200, 600, 50, 2]]
    {
        add(Table::Irregular, shape);
    }
    for shape in [[64, 128, 50, 20], [64, 256, 100, 4]] {
        add(Table::LayerNorm, shape);
    }
    for sizes @ [batch, hidden, length] in [[64, 64, 50], [64, 128, 50], [128, 128, 30], [64, 256, 30]] {
        (1..=DEEPEST).for_each(|depth| add(Table::Depth(sizes), [batch, hidden, length, depth]));
    }
    entries
}

impl Shape {
    /// The arithmetic of the products: two matrices of `hidden` by `4 * hidden` in each cell.
    pub fn flops(self) -> f64 {
        (16 * self.hidden * self.hidden) as f64 * (self.batch * self.length * self.depth) as f64
    }
}

impl Table {
    pub fn is_depth(self) -> bool {
        matches!(self, Self::Depth(_))
    }

    pub fn kind(self) -> Kind {
        if self == Self::LayerNorm { Kind::LayerNormLstm } else { Kind::Lstm }
    }

    /// Its name in files and filters.
    pub fn name(self) -> String {
        match self {
            Self::Cell => "cell".into(),
            Self::SingleLayer => "single-layer".into(),
            Self::Irregular => "off-table".into(),
            Self::LayerNorm => "layer-norm".into(),
            Self::Depth([batch, hidden, length]) => format!("depth-{batch}-{hidden}-{length}"),
        }
    }

    pub fn title(self) -> String {
        match self {
            Self::Cell => "One LSTM cell".into(),
            Self::SingleLayer => "One LSTM layer".into(),
            Self::Irregular => "Stacked LSTM at irregular sizes".into(),
            Self::LayerNorm => "LayerNorm LSTM, against cuDNN's plain LSTM".into(),
            Self::Depth([batch, hidden, length]) => {
                format!("Stacked LSTM at batch {batch}, hidden size {hidden}, length {length}")
            }
        }
    }
}

impl Entry {
    /// Whether it is among the shapes that two cores can time in a few minutes.
    pub fn suits_the_cpu(&self) -> bool {
        (!self.table.is_depth() || [1, 2, 5, 10, DEEPEST].contains(&self.shape.depth))
            && self.shape.flops() <= 45e9
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}x{}", self.batch, self.hidden, self.length, self.depth)
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.table.name(), self.shape)
    }
}
