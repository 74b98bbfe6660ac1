//! A resident kernel's synchronisation as plain data, so that it can be checked without a GPU.

pub use super::layout::Scope;

/// The waits, signals and slots of one launch, for one tile of the batch.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Protocol {
    pub blocks: usize,
    /// The compute warps of a block are `k_slices` for each of these.
    pub octets: usize,
    pub k_slices: usize,
    /// The K slices that send and hand over. The others only add to their sums.
    pub owners: usize,
    /// Those that fill the inbox.
    pub producers: usize,
    pub all_gather_warps: usize,
    /// The producers that share an iteration.
    pub producer_set: usize,
    pub subtiles: usize,
    pub inbox: usize,
    pub ring: usize,
    pub scope: Scope,
    /// The layers that run at once. If there are more, the groups take them in passes.
    pub groups: usize,
    pub layers: Vec<Layer>,
}

/// What the warps of one layer do in each iteration.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Layer {
    pub producer: Vec<ProducerAction>,
    pub compute: Vec<Action>,
    /// The slots of each exchange, and how many iterations after it was sent it is used.
    pub exchanges: Vec<(usize, usize)>,
    /// The exchanges that stay within each block, whatever the scope of the others.
    pub scattered: Vec<usize>,
    /// Whether it gets values from the layer below.
    pub is_fed: bool,
    /// Whether some of its inputs land after the producers have moved on.
    pub copies_inputs: bool,
}

/// One thing that a warp does in each iteration. Kernels are written from these, and their protocol is checked on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Waits until the producers have delivered the iteration.
    AwaitInbox,
    /// Reads the iteration's inputs that are used element by element.
    ReadInbox,
    /// Reads the others, for their matmuls.
    MultiplyInputs,
    /// Gives the inbox slot back.
    ReleaseInbox,
    /// Tells the block's other warps the largest number of each row, in what it is about to send to just them.
    Measure(usize),
    /// Contributes to an exchange. If that was measured, it first reads what all warps found.
    Send(usize),
    /// Waits for everyone's contribution of this iteration.
    Await(usize),
    /// Waits for everyone's contribution of the previous iteration or, if they are copied, of the sub-tile's previous
    /// step.
    AwaitPrevious(usize),
    /// Tells the block's other warps the largest number of each row, in its share of an exchange that has arrived.
    FindLargest(usize),
    /// Reads what they all found, and rewrites its share in place.
    Rescale(usize),
    /// Waits for the block's other compute warps.
    Meet,
    /// Reads an exchange: of this iteration, or if it is carried, of the sub-tile's previous step.
    Use(usize),
    /// Sends each block of the group its partial sums of the operands that have stayed in this one. The first of those
    /// lends its barriers.
    ScatterSums(usize),
    /// Waits for everyone's. Through L2, adding them up does that.
    AwaitSums(usize),
    /// Adds up those of the warp's own units.
    AddSums(usize),
    /// Adds up the K slices of this matmul.
    ReduceKSlices(usize),
    /// Sends values to the layer above.
    HandOver,
}

/// One thing that a producer does in each iteration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProducerAction {
    /// Waits until the compute warps have released the slot.
    AwaitSlot,
    /// Tells the layer below which iterations have been received.
    Report,
    /// Waits until the ring to the layer above has room for the iteration.
    AwaitRoom,
    /// Fills its share of the slot, once that has arrived.
    Fetch,
    /// Tells the compute warps.
    Deliver,
}

impl ProducerAction {
    pub(crate) const ALL: [Self; 5] =
        [Self::AwaitSlot, Self::Report, Self::AwaitRoom, Self::Fetch, Self::Deliver];
}
