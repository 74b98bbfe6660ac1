//! Splits one matmul among threads along N, by panels. A thread gets the same panels at each step, so they
//! stay in its cache.

use crate::kernels::{LEAST_ROWS, MatMul, MatMulKernel, Vectors};
use crate::threads::HelperThread;

/// What a worker computes its matmuls with.
pub(crate) struct MatMulThreads<'a> {
    pub vectors: &'a Vectors,
    pub split_threads: &'a mut [HelperThread],
    /// As in [`Tuning`](crate::Tuning).
    pub handover_work: usize,
}

impl MatMulThreads<'_> {
    /// # Safety
    /// As [`MatMul`] says.
    #[inline(always)]
    pub unsafe fn multiply(&mut self, kernel: MatMulKernel, matmul: &MatMul) {
        // SAFETY: the caller's promise.
        unsafe { if self.split_threads.is_empty() { kernel(matmul) } else { self.split(kernel, matmul) } }
    }

    unsafe fn split(&mut self, kernel: MatMulKernel, matmul: &MatMul) {
        let Self { vectors, handover_work, .. } = *self;
        let (columns, across) = (&matmul.columns, vectors.panel / vectors.lanes);
        let (panels, k) =
            (columns.len().div_ceil(across), matmul.terms.iter().map(|term| term.k).sum::<usize>());
        let panel_work = k.max(1) * vectors.panel * matmul.rows.max(LEAST_ROWS);
        // This thread works on while the others' parts are under way, so it keeps that much more.
        let spare = (panels * panel_work).saturating_sub(handover_work);
        let threads = 1 + (spare / handover_work).min(self.split_threads.len());
        let given = (spare / threads + panel_work / 2) / panel_work;
        let Some((helper, others)) =
            self.split_threads.split_first_mut().filter(|_| threads > 1 && given > 0)
        else {
            // SAFETY: the caller's promise.
            return unsafe { kernel(matmul) };
        };
        let middle = columns.start + (panels - given) * across;
        let theirs = MatMul { columns: middle..columns.end, ..matmul.clone() };
        let ours = MatMul { columns: columns.start..middle, ..matmul.clone() };
        let mut rest = MatMulThreads { vectors, split_threads: others, handover_work };
        // SAFETY: the same, and the two write different columns.
        unsafe { helper.join(move || kernel(&theirs), || rest.multiply(kernel, &ours)) };
    }
}
