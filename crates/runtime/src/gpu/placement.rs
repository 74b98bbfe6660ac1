//! Finds room for all that one pass of a foreign call addresses, and lists the transfers that fill and empty it.

use std::collections::BTreeMap;

use wavefold_codegen::{Plan, Storage};
use wavefold_ir::nests::{BufferId, BufferKind, Nests};
use wavefold_ir::program::{InputId, OutputId};
use wavefold_ir::{DType, Precision};

use super::transfer::Move;
use crate::foreign::{End, Lent, Signature, Strided, Transfer};

/// What all lent memory must be aligned to, and each piece that is said to be.
pub const FOREIGN_ALIGNMENT: usize = 256;

/// An offset into lent memory, or a position among a call's pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Workspace(usize),
    Saved(usize),
    Input(usize),
    Output(usize),
}

impl Place {
    pub fn address(self, lent: &Lent) -> u64 {
        match self {
            Self::Workspace(offset) => lent.workspace + offset as u64,
            Self::Saved(offset) => lent.saved + offset as u64,
            Self::Input(index) => lent.inputs[index],
            Self::Output(index) => lent.outputs[index],
        }
    }
}

/// What a forward pass leaves for its backward pass. It starts with the forward pass's error flag.
#[derive(Default)]
pub(super) struct Saved {
    offsets: BTreeMap<Storage, usize>,
    pub bytes: usize,
}

impl Saved {
    /// From each storage, with its size.
    pub fn new(storage: impl Iterator<Item = (Storage, usize)>) -> Self {
        let mut bytes = FOREIGN_ALIGNMENT;
        Self { offsets: storage.map(|(storage, size)| (storage, allot(&mut bytes, size))).collect(), bytes }
    }
}

fn allot(used: &mut usize, bytes: usize) -> usize {
    let rounded = bytes.div_ceil(FOREIGN_ALIGNMENT).saturating_mul(FOREIGN_ALIGNMENT);
    std::mem::replace(used, used.saturating_add(rounded))
}

/// The 16-bit dtype that a plan of this precision can hold arrays in.
pub(super) fn narrow_dtype(precision: Precision) -> Option<DType> {
    match precision {
        Precision::F16 => Some(DType::F16),
        Precision::Bf16 => Some(DType::Bf16),
        Precision::F32 | Precision::Tf32 => None,
    }
}

pub(super) struct Placement<'a> {
    plan: &'a Plan,
    nests: &'a Nests,
    signature: &'a Signature,
    /// Those of the queue's storage, and then of the other ends of transfers.
    pub places: Vec<Place>,
    /// What precedes the pass's kernels, and what follows them.
    pub imports: Vec<Move>,
    pub exports: Vec<Move>,
    pub workspace_bytes: usize,
}

impl<'a> Placement<'a> {
    pub fn new(
        plan: &'a Plan,
        nests: &'a Nests,
        signature: &'a Signature,
        storage: &[Storage],
        saved: &Saved,
    ) -> Self {
        let (places, imports, exports) = (vec![Place::Workspace(0); storage.len()], Vec::new(), Vec::new());
        let mut placement = Self { plan, nests, signature, places, imports, exports, workspace_bytes: 0 };
        for (position, &storage) in storage.iter().enumerate() {
            placement.places[position] = match saved.offsets.get(&storage) {
                Some(&offset) => Place::Saved(offset),
                None => placement.place(storage, position),
            };
        }
        placement
    }

    /// The position of a flag that starts as 0, or as a copy of another. It lies in the workspace unless it has a place.
    pub fn error_flag(&mut self, place: Option<Place>, copied: Option<Place>) -> usize {
        let place = place.unwrap_or_else(|| self.allot(size_of::<u32>()));
        let (target, word) = (self.position(place), End { address: 0, dtype: DType::U32 });
        let transfer = Transfer { source: word, target: word, via: word.dtype, layout: Strided::dense(1) };
        let start = match copied {
            Some(source) => Move::Copy { transfer, source: self.position(source), target },
            None => Move::Zero { target, start: word, elements: 1 },
        };
        self.imports.push(start);
        target
    }

    fn place(&mut self, storage: Storage, position: usize) -> Place {
        let bytes = self.plan.bytes(storage, &self.signature.sizes);
        let Storage::Buffer(buffer) = storage else {
            if self.plan.starts_as_zeros(storage) {
                let start = End { address: 0, dtype: DType::U64 };
                self.imports.push(Move::Zero {
                    target: position,
                    start,
                    elements: bytes.div_ceil(size_of::<u64>()),
                });
            }
            return self.allot(bytes);
        };
        match self.nests.buffers.get(buffer).map(|buffer| &buffer.kind) {
            Some(&BufferKind::Input(input)) => match self.signature.of_input(input)[..] {
                [(index, piece)] if piece.is_all_of(bytes, self.held(buffer)) => Place::Input(index),
                _ => self.import(&[input], self.held(buffer), bytes, position),
            },
            Some(BufferKind::Weights(parts)) => self.import(parts, self.held(buffer), bytes, position),
            Some(&BufferKind::Output(output)) => self.export(output, self.held(buffer), bytes, position),
            _ => self.allot(bytes),
        }
    }

    fn held(&self, buffer: BufferId) -> DType {
        let narrow = narrow_dtype(self.plan.request.precision);
        let narrow = narrow.filter(|dtype| dtype.bytes() == self.plan.element_bytes(buffer));
        narrow.unwrap_or(self.nests.buffers[buffer].ty.dtype.held_as())
    }

    /// Room for some inputs of one size, side by side.
    fn import(&mut self, parts: &[InputId], held: DType, bytes: usize, target: usize) -> Place {
        let elements = bytes / held.bytes() / parts.len();
        for (part, &input) in parts.iter().enumerate() {
            let array = End { address: 0, dtype: held }.skip(part * elements);
            let zero = |from, to| {
                (from < to).then(|| Move::Zero { target, start: array.skip(from), elements: to - from })
            };
            let (mut pieces, mut filled) = (self.signature.of_input(input), 0);
            pieces.sort_by_key(|(_, piece)| piece.start);
            for (index, piece) in pieces {
                let (transfer, source) =
                    (Transfer::importing(&piece, 0, array), self.position(Place::Input(index)));
                self.imports.extend(zero(filled, piece.start));
                self.imports.push(Move::Copy { transfer, source, target });
                filled = piece.start + piece.elements();
            }
            self.imports.extend(zero(filled, elements));
        }
        self.allot(bytes)
    }

    fn export(&mut self, output: OutputId, held: DType, bytes: usize, source: usize) -> Place {
        let pieces = self.signature.of_output(output);
        if let [(index, piece)] = pieces[..]
            && piece.is_all_of(bytes, held)
        {
            self.exports.push(Move::Guard { target: source, dtype: held, elements: piece.elements() });
            return Place::Output(index);
        }
        for (index, piece) in pieces {
            let transfer = Transfer::exporting(&piece, 0, End { address: 0, dtype: held });
            let target = self.position(Place::Output(index));
            self.exports.push(Move::Copy { transfer, source, target });
        }
        self.allot(bytes)
    }

    fn position(&mut self, place: Place) -> usize {
        self.places.push(place);
        self.places.len() - 1
    }

    fn allot(&mut self, bytes: usize) -> Place {
        Place::Workspace(allot(&mut self.workspace_bytes, bytes))
    }
}
