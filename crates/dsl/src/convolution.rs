//! Convolutions and pooling, as windows and then one matmul or reduction. Layouts are PyTorch's.
//!
//! A convolution and its transpose are each other's gradient. That of the windows themselves would have to be stored,
//! and then added up where they overlap.

use wavefold_ir::Layout;

use crate::composite::{composite, demand};
use crate::gradient::custom_gradient;
use crate::limits::{MAX_TENSOR_ELEMENTS, MAX_VIEW_NUMBER, element_count};
use crate::tensor::Tensor;

const REMEDY: &str =
    "an input is [..., channels, length...], and a weight [outputs, channels / groups, size...]";

/// How the window of a convolution or a pooling moves, as in `Window::new().stride([2]).padding([1, 0])`.
///
/// Each setting has one number for each dimension that the window moves along, or one for all of them.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Window {
    stride: Vec<usize>,
    dilation: Vec<usize>,
    before: Vec<usize>,
    after: Vec<usize>,
    output_padding: Vec<usize>,
    groups: Option<usize>,
}

/// The same along one dimension.
#[derive(Clone, Copy)]
struct Sweep {
    size: usize,
    stride: usize,
    dilation: usize,
    before: usize,
    after: usize,
    output_padding: usize,
}

impl Sweep {
    /// How far a window's last element lies from its first.
    fn reach(self) -> usize {
        (self.size - 1) * self.dilation
    }
}

impl Window {
    /// No padding, no dilation and one group. A convolution moves by 1, and a pooling by its size.
    pub fn new() -> Self {
        Self::default()
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl Into<Vec<usize>>) -> Self {
        Self { stride: stride.into(), ..self }
    }

    /// The distance between the elements of a window.
    pub fn dilation(self, dilation: impl Into<Vec<usize>>) -> Self {
        Self { dilation: dilation.into(), ..self }
    }

    /// How many elements are added at each end. A transposed convolution removes as many from its result.
    pub fn padding(self, padding: impl Into<Vec<usize>>) -> Self {
        let padding = padding.into();
        self.uneven_padding(padding.clone(), padding)
    }

    /// The same with other numbers at the start than at the end, as for a causal convolution.
    pub fn uneven_padding(self, before: impl Into<Vec<usize>>, after: impl Into<Vec<usize>>) -> Self {
        Self { before: before.into(), after: after.into(), ..self }
    }

    /// How many elements a transposed convolution adds at the end of its result.
    pub fn output_padding(self, padding: impl Into<Vec<usize>>) -> Self {
        Self { output_padding: padding.into(), ..self }
    }

    /// Into how many parts a convolution cuts the channels, each with its own outputs.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups: Some(groups), ..self }
    }

    /// One for each of these sizes, which belong to the last dimensions of `input`.
    fn sweeps(
        &self,
        operation: &str,
        input: Tensor,
        sizes: &[usize],
        is_pooling: bool,
    ) -> Option<Vec<Sweep>> {
        let sweep = |(at, &size): (usize, &usize)| {
            let get = |numbers: &[usize], usual: usize, least: usize| {
                let number = match numbers {
                    [] => usual,
                    [all] => *all,
                    each => *each.get(at).filter(|_| each.len() == sizes.len())?,
                };
                (least..=MAX_VIEW_NUMBER).contains(&number).then_some(number)
            };
            Some(Sweep {
                size: get(&[], size, 1)?,
                stride: get(&self.stride, if is_pooling { size } else { 1 }, 1)?,
                dilation: get(&self.dilation, 1, 1)?,
                before: get(&self.before, 0, 0)?,
                after: get(&self.after, 0, 0)?,
                output_padding: get(&self.output_padding, 0, 0)?,
            })
        };
        let sweeps: Option<Vec<_>> = sizes.iter().enumerate().map(sweep).collect();
        let rule =
            format!("`{operation}` needs a `Window` that suits {} dimensions, not {self:?}", sizes.len());
        let remedy =
            "give one number, or one for each dimension; sizes, strides and dilations are at least 1";
        demand(sweeps.is_some() && sizes.len() <= input.dims()?.len(), &rule, &[input], remedy)?;
        sweeps
    }
}

impl Tensor {
    /// The convolution of `[..., channels, length...]` with a weight of `[outputs, channels / groups, size...]`, in as
    /// many dimensions as that has sizes. It gives `[..., outputs, length...]`.
    #[track_caller]
    pub fn conv(self, weight: Self, window: &Window) -> Self {
        composite(|| {
            let (shape, groups) = (weight.dims()?, window.groups.unwrap_or(1));
            let channels = self.channels("conv", weight)?;
            let fits = shape[1].checked_mul(groups) == Some(channels) && shape[0].is_multiple_of(groups);
            demand(
                fits,
                &format!("`conv` needs channels that suit {groups} groups"),
                &[self, weight],
                REMEDY,
            )?;
            let sweeps = window.sweeps("conv", self, &shape[2..], false)?;
            // The transpose multiplies by the zeros between strides, so with many of those the windows cost less.
            let is_sparse = element_count(&Vec::from_iter(sweeps.iter().map(|sweep| sweep.stride))) > 4;
            // At a single position it is a plain product, which a gradient of its own would hide from the normal form.
            if is_sparse || element_count(&self.lengths(&sweeps)?) == 1 {
                return self.convolved("conv", weight, groups, &sweeps);
            }
            let back = sweeps.iter().zip(self.lengths(&sweeps)?).map(|(sweep, length)| {
                let starts = (sweep.before + length + sweep.after).saturating_sub(sweep.reach()).max(1);
                let stride = sweep.stride.min(starts);
                Sweep { stride, output_padding: (starts - 1) % stride, ..*sweep }
            });
            let back = Vec::from_iter(back);
            self.with_transpose(
                weight,
                groups,
                |x| x.convolved("conv", weight, groups, &sweeps),
                |d| d.spread_and_convolved("conv", weight, groups, &back),
            )
        })
    }

    /// The transpose of [`conv`](Self::conv), whose weight is `[channels, outputs / groups, size...]`.
    #[track_caller]
    pub fn conv_transpose(self, weight: Self, window: &Window) -> Self {
        const NAME: &str = "conv_transpose";
        composite(|| {
            let (shape, groups) = (weight.dims()?, window.groups.unwrap_or(1));
            let channels = self.channels(NAME, weight)?;
            let fits = shape[0] == channels && channels.is_multiple_of(groups);
            let remedy =
                "an input is [..., channels, length...], and a weight [channels, outputs / groups, size...]";
            demand(
                fits,
                &format!("`{NAME}` needs channels that suit {groups} groups"),
                &[self, weight],
                remedy,
            )?;
            let sweeps = window.sweeps(NAME, self, &shape[2..], false)?;
            self.with_transpose(
                weight,
                groups,
                |x| x.spread_and_convolved(NAME, weight, groups, &sweeps),
                |d| {
                    // An output padding of a whole stride makes room for windows that no input has.
                    let (all, wanted) = (d.convolved(NAME, weight, groups, &sweeps)?, self.dims()?);
                    Some((0..wanted.len()).fold(all, |x, axis| x.narrow(axis, 0..wanted[axis])))
                },
            )
        })
    }

    /// The largest element of each window of these sizes in the last dimensions. Padding never counts.
    #[track_caller]
    pub fn max_pool(self, sizes: impl Into<Vec<usize>>, window: &Window) -> Self {
        composite(|| {
            let rows = self.windows(
                "max_pool",
                &window.sweeps("max_pool", self, &sizes.into(), true)?,
                self.lowest(),
            )?;
            // As in PyTorch, the first of equal elements gets the whole gradient.
            Some(rows.columns_at(Self(rows.argmax().0)).squeeze(-1))
        })
    }

    /// The mean of each window of these sizes in the last dimensions. Padding counts as zeros.
    #[track_caller]
    pub fn avg_pool(self, sizes: impl Into<Vec<usize>>, window: &Window) -> Self {
        composite(|| {
            let sweeps = window.sweeps("avg_pool", self, &sizes.into(), true)?;
            Some(self.windows("avg_pool", &sweeps, self.like(0.0))?.mean(-1))
        })
    }

    fn channels(self, operation: &str, weight: Self) -> Option<usize> {
        let (shape, rank) = (self.dims()?, weight.dims()?.len());
        let rule = format!(
            "`{operation}` needs a weight with at least one size, and an input with a length for each"
        );
        demand(rank >= 3 && shape.len() + 1 >= rank, &rule, &[self, weight], REMEDY)?;
        Some(shape[shape.len() + 1 - rank])
    }

    /// The padded tensor, and the layout in it of `[..., position..., size...]`.
    fn swept(self, operation: &str, sweeps: &[Sweep], fill: Self) -> Option<(Self, Layout)> {
        let first = self.dims()?.len() - sweeps.len();
        let padded = (first..).zip(sweeps).fold(self, |x, (axis, it)| x.pad(axis, it.before, it.after, fill));
        let mut layout = padded.layout()?;
        for (axis, sweep) in (first..).zip(sweeps) {
            let (length, stride) = layout.dimensions[axis];
            let rule = format!("`{operation}` needs room for a window that spans {}", sweep.reach() + 1);
            demand(sweep.reach() < length, &rule, &[padded], "add padding, or make the window smaller")?;
            layout.dimensions[axis] =
                ((length - sweep.reach()).div_ceil(sweep.stride), stride * sweep.stride);
            layout.dimensions.push((sweep.size, stride * sweep.dilation));
        }
        Some((padded, layout))
    }

    /// Each window as a row.
    fn windows(self, operation: &str, sweeps: &[Sweep], fill: Self) -> Option<Self> {
        let (padded, layout) = self.swept(operation, sweeps, fill)?;
        padded.laid_out(layout).merged_from(self.dims()?.len())
    }

    /// Those of the dimensions that the windows move along.
    fn lengths(self, sweeps: &[Sweep]) -> Option<Vec<usize>> {
        let mut shape = self.dims()?;
        Some(shape.split_off(shape.len() - sweeps.len()))
    }

    /// What `forward` makes of this input, whose gradient `backward` gives. That of the weight passes through `forward`.
    fn with_transpose(
        self,
        weight: Self,
        groups: usize,
        forward: impl FnOnce(Self) -> Option<Self>,
        backward: impl FnOnce(Self) -> Option<Self>,
    ) -> Option<Self> {
        // The transpose has a window for each of the input's positions, which may be more than a tensor can hold.
        let channels = self.channels("conv", weight)?;
        let window = element_count(&weight.dims()?) / channels * groups;
        let windows = (element_count(&self.dims()?) / channels).saturating_mul(window);
        if !self.dtype().is_float() || windows > MAX_TENSOR_ELEMENTS / 2 {
            return forward(self);
        }
        let result = forward(self.detach())?;
        Some(custom_gradient(result, &[result, self], |d| vec![d, backward(d).unwrap_or(Self::invalid())]))
    }

    fn convolved(self, operation: &str, weight: Self, groups: usize, sweeps: &[Sweep]) -> Option<Self> {
        let shape = weight.dims()?;
        let matrix = weight.reshape([groups, shape[0] / groups, element_count(&shape[1..])]).t();
        self.windows_times(operation, matrix, sweeps)
    }

    /// The transposed convolution.
    fn spread_and_convolved(
        self,
        operation: &str,
        weight: Self,
        groups: usize,
        sweeps: &[Sweep],
    ) -> Option<Self> {
        let (shape, first) = (weight.dims()?, self.dims()?.len() - sweeps.len());
        let spread = (first..).zip(sweeps).try_fold(self, |x, (axis, sweep)| x.spread_out(axis, *sweep))?;
        let plain = Vec::from_iter(sweeps.iter().map(|it| Sweep { stride: 1, before: 0, after: 0, ..*it }));
        let size = element_count(&shape[2..]);
        let mirrored = weight.reshape([shape[0], shape[1], size]).flip(-1).t();
        spread.windows_times(
            operation,
            mirrored.reshape([groups, shape[0] / groups * size, shape[1]]),
            &plain,
        )
    }

    /// The windows of all channels times `[groups, channels / groups * size, outputs / groups]`.
    fn windows_times(self, operation: &str, matrix: Self, sweeps: &[Sweep]) -> Option<Self> {
        let (padded, mut layout) = self.swept(operation, sweeps, self.like(0.0))?;
        let last = self.dims()?.len() - 1;
        let channels = layout.dimensions.remove(last - sweeps.len());
        layout.dimensions.insert(last, channels);
        let matrix = if matrix.dims()?[0] == 1 { matrix.squeeze(0) } else { matrix };
        Some(padded.laid_out(layout).merged_from(last)?.matmul(matrix).move_axis(-1, last - sweeps.len()))
    }

    /// All dimensions from this one on as one.
    fn merged_from(self, axis: usize) -> Option<Self> {
        let shape = self.dims()?;
        Some(self.reshape([&shape[..axis], &[element_count(&shape[axis..])]].concat()))
    }

    /// With zeros between and around the elements along one dimension, so that a plain convolution is the transposed one.
    fn spread_out(self, axis: usize, sweep: Sweep) -> Option<Self> {
        let (mut shape, zero) = (self.dims()?, self.like(0.0));
        let length = (shape[axis] - 1) * sweep.stride + 1;
        let end = (length + 2 * sweep.reach() + sweep.output_padding).saturating_sub(sweep.after);
        let rule = "`conv_transpose` needs padding that leaves some of its result";
        demand(
            sweep.before + sweep.reach() < end,
            rule,
            &[self],
            "the padding is cut from the result, so give less",
        )?;
        shape[axis] *= sweep.stride;
        let spaced = self.unsqueeze(axis + 1).pad(axis + 1, 0, sweep.stride - 1, zero).reshape(shape);
        let (reach, beyond) = (sweep.reach(), sweep.reach() + sweep.output_padding);
        let margins = [reach.saturating_sub(sweep.before), beyond.saturating_sub(sweep.after)];
        let padded = spaced.narrow(axis, 0..length).pad(axis, margins[0], margins[1], zero);
        let first = sweep.before.saturating_sub(reach);
        Some(padded.narrow(axis, first..first + end - sweep.before))
    }
}
