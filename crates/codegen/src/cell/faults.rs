//! How a kernel tells the host that an index was out of range or a check failed: through the word that also reports a timeout.

use wavefold_ir::Id;
use wavefold_ir::nests::Lookup;
use wavefold_ir::program::FaultId;

use crate::cuda::{Expr, exprs, wf};
use crate::emit::KernelBuilder;

/// Below this, the error flag means all is well or a wait gave up.
const FIRST_FAULT: usize = 2;

/// The fault that a value of the error flag stands for, if it stands for one.
pub fn fault_of_flag(error_flag: u32) -> Option<FaultId> {
    (error_flag as usize).checked_sub(FIRST_FAULT).map(FaultId::new)
}

/// A look-up's index, from the number that the cell computed. If that is out of range: 0, and the error flag.
pub(crate) fn checked_index(code: &mut KernelBuilder, lookup: &Lookup, number: Expr) -> Expr {
    wf("checked_index").call([vec![number], limits(code, lookup)].concat())
}

/// A function from the indices that a cell computes to the elements that `element` points to, checked likewise.
pub(crate) fn table(code: &mut KernelBuilder, lookup: &Lookup, element: Expr) -> Expr {
    wf("table").call([vec![element], limits(code, lookup)].concat())
}

/// Raises the error flag if a value is 0 in one of the thread's `rows`, unless its column is not `in_row`.
pub(crate) fn check(code: &mut KernelBuilder, fault: FaultId, rows: &Expr, in_row: Expr, holds: Expr) {
    let args = exprs![in_row, holds, code.error_flag(), FIRST_FAULT + fault.index()];
    code.run(rows.dot("check").call(args));
}

/// Raises the error flag.
pub(crate) fn raise(code: &mut KernelBuilder, fault: FaultId) {
    let args = exprs![code.error_flag(), FIRST_FAULT + fault.index()];
    code.run(wf("raise_fault").call(args));
}

fn limits(code: &mut KernelBuilder, lookup: &Lookup) -> Vec<Expr> {
    exprs![code.extent(lookup.length), code.error_flag(), FIRST_FAULT + lookup.fault.index()]
}
