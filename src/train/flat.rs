//! All trained weights side by side in one array, so that an update takes the same few launches for any model.

use wavefold_ir::nests::BufferKind;

use crate::array::element_count;
use crate::model::GRADIENT_SUFFIX;
use crate::{Array, Arrays, DType, DeviceArray, DeviceArrays, Error, Model, Result};

/// Each weight starts at a multiple of this, as aligned as an allocation of its own.
const ALIGNMENT: usize = 64;
/// The norm is that of one tensor.
const MAX_ELEMENTS: usize = 1 << 28;

/// Where each weight lies in such an array. The gaps hold zeros.
pub(super) struct Flat {
    pub slots: Vec<Slot>,
    /// About square, which suits a sum by rows and then of the rows.
    pub shape: [usize; 2],
}

pub(super) struct Slot {
    pub name: String,
    pub gradient_name: String,
    pub shape: Vec<usize>,
    pub dtype: DType,
    pub start: usize,
}

impl Flat {
    /// For these weights of a model, or all. Those that it stacks become neighbours, which are copied as one.
    pub fn new(model: &Model, trained: Option<&[String]>) -> Result<Self> {
        let (inputs, buffers) = (&model.program().inputs, &model.schedule().nests.buffers);
        let stacks = buffers.values().filter_map(|buffer| match &buffer.kind {
            BufferKind::Weights(parts) if parts.len() > 1 => Some(parts),
            _ => None,
        });
        let (mut slots, mut end) = (Vec::<Slot>::new(), 0_usize);
        for id in stacks.flatten().copied().chain(inputs.ids()) {
            let name = &inputs[id].name;
            let is_wanted = trained.is_none_or(|names| names.contains(name))
                && slots.iter().all(|slot| slot.name != *name);
            let Some(weight) = model.parameter(id).filter(|_| is_wanted) else { continue };
            let gradient_name = format!("{name}{GRADIENT_SUFFIX}");
            slots.push(Slot {
                name: name.clone(),
                gradient_name,
                shape: weight.shape().into(),
                dtype: weight.dtype(),
                start: end,
            });
            end += element_count(weight.shape()).next_multiple_of(ALIGNMENT);
        }
        if end > MAX_ELEMENTS {
            let limit = MAX_ELEMENTS.ilog2();
            return Err(Error::argument(format!("{end} numbers to train are beyond the limit of 2^{limit}")));
        }
        let width = end.isqrt().next_power_of_two().max(ALIGNMENT);
        Ok(Self { slots, shape: [end.div_ceil(width), width] })
    }

    /// From arrays that are like the weights.
    pub fn join(&self, arrays: &Arrays) -> Result<Array> {
        let mut flat = Array::try_zeros(self.shape.into())?;
        for slot in &self.slots {
            let data = arrays[&slot.name].data();
            flat.data_mut()[slot.start..][..element_count(&slot.shape)].copy_from_slice(data);
        }
        Ok(flat)
    }

    /// Each weight's part, under its name.
    pub fn split(&self, flat: &DeviceArray) -> Result<DeviceArrays> {
        let mut parts = DeviceArrays::new();
        for slot in &self.slots {
            parts.insert(&slot.name, flat.part(slot.start, &slot.shape)?);
        }
        Ok(parts)
    }
}
