//! A resident kernel's synchronisation as plain data, so that it can be checked without a GPU.

pub use super::layout::Span;

/// The waits, signals and slots of one launch, for one tile of the batch.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Protocol {
    pub blocks: usize,
    /// The compute warps of a block are `shares` for each of these.
    pub chunks: usize,
    pub shares: usize,
    /// The shares that send and hand over. The others only add to their sums.
    pub owners: usize,
    /// Those that fill the inbox.
    pub loaders: usize,
    pub couriers: usize,
    /// The loaders that share a tick.
    pub team: usize,
    pub subtiles: usize,
    pub inbox: usize,
    pub ring: usize,
    pub span: Span,
    /// The stages that run at once. If there are more, the groups take them in passes.
    pub groups: usize,
    pub stages: Vec<Stage>,
}

/// What the warps of one stage do in each tick.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Stage {
    pub loader: Vec<LoaderAction>,
    pub compute: Vec<Action>,
    /// The slots of each exchange, and how many ticks after it was sent it is used.
    pub exchanges: Vec<(usize, usize)>,
    /// Whether it gets values from the stage below.
    pub is_fed: bool,
    /// Whether some of its inputs land after the loaders have moved on.
    pub copies_inputs: bool,
}

/// One thing that a warp does in each tick. Kernels are written from these, and their protocol is checked on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Waits until the loaders have delivered the tick.
    AwaitInbox,
    /// Reads the tick's inputs.
    ReadInbox,
    /// Gives the inbox slot back.
    ReleaseInbox,
    /// Contributes to an exchange.
    Send(usize),
    /// Waits for everyone's contribution of this tick.
    Await(usize),
    /// Waits for everyone's contribution of the previous tick or, if they are copied, of the sub-tile's previous step.
    AwaitPrevious(usize),
    /// Reads an exchange: of this tick, or if it is carried, of the sub-tile's previous step.
    Use(usize),
    /// Adds up the shares of this product.
    Pool(usize),
    /// Sends values to the stage above.
    HandOver,
}

/// One thing that a loader does in each tick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoaderAction {
    /// Waits until the compute warps have released the slot.
    AwaitSlot,
    /// Tells the stage below which ticks have been received.
    Report,
    /// Waits until the ring to the stage above has room for the tick.
    AwaitRoom,
    /// Fills its share of the slot, once that has arrived.
    Fetch,
    /// Tells the compute warps.
    Deliver,
}

impl LoaderAction {
    pub(crate) const ALL: [Self; 5] =
        [Self::AwaitSlot, Self::Report, Self::AwaitRoom, Self::Fetch, Self::Deliver];
}
