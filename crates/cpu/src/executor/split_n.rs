//! Shares one product among threads, by panels. A thread gets the same panels at each step, so they stay in its cache.

use crate::kernels::{Product, Vectors};
use crate::pool::Helper;

/// A product of fewer rows waits for its matrix, and so takes as long as this many.
pub(crate) const LEAST_ROWS: usize = 4;

/// What a worker computes its products with.
pub(crate) struct Multiplier<'a> {
    pub vectors: &'a Vectors,
    pub assistants: &'a mut [Helper],
    /// As in [`Tuning`](super::Tuning).
    pub handover_work: usize,
}

impl Multiplier<'_> {
    /// # Safety
    /// As [`Product`] says.
    #[inline(always)]
    pub unsafe fn multiply(&mut self, product: &Product) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.assistants.is_empty() { (self.vectors.multiply)(product) } else { self.share(product) }
        }
    }

    unsafe fn share(&mut self, product: &Product) {
        let Self { vectors, handover_work, .. } = *self;
        let (columns, across) = (&product.columns, vectors.panel / vectors.lanes);
        let (panels, k) =
            (columns.len().div_ceil(across), product.terms.iter().map(|term| term.k).sum::<usize>());
        let panel_work = k.max(1) * vectors.panel * product.rows.max(LEAST_ROWS);
        // This thread works on while the others' shares are under way, so it keeps that much more.
        let spare = (panels * panel_work).saturating_sub(handover_work);
        let threads = 1 + (spare / handover_work).min(self.assistants.len());
        let given = (spare / threads + panel_work / 2) / panel_work;
        let Some((helper, others)) = self.assistants.split_first_mut().filter(|_| threads > 1 && given > 0)
        else {
            // SAFETY: the caller's promise.
            return unsafe { (vectors.multiply)(product) };
        };
        let (middle, multiply) = (columns.start + (panels - given) * across, vectors.multiply);
        let theirs = Product { columns: middle..columns.end, ..product.clone() };
        let ours = Product { columns: columns.start..middle, ..product.clone() };
        let mut rest = Multiplier { vectors, assistants: others, handover_work };
        // SAFETY: the same, and the two write different columns.
        unsafe { helper.join(move || multiply(&theirs), || rest.multiply(&ours)) };
    }
}
