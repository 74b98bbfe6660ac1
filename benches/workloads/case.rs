//! Our rows of one workload: each plan is compiled, then checked, then timed.

use anyhow::Result;
use wavefold::{Arrays, Strategy};

use crate::calls::{self, Calls};
use crate::catalogue::{Network, Pace, Workload};
use crate::common::machine::Machine;
use crate::common::plans::{self, Loaded};
use crate::common::reference::Reference;
use crate::models::{Built, decoder};
use crate::row::Row;

pub struct Case {
    workload: Workload,
    inputs: Arrays,
    /// `None` for the decoder, whose outputs are choices and have a check of their own.
    pub reference: Option<Reference>,
}

impl Case {
    /// Does all the host's work, and gives the case with its plans.
    pub fn prepare(
        machine: &Machine,
        workload: Workload,
        built: &Built,
    ) -> Result<(Self, Vec<Result<Loaded>>)> {
        let Built { model, inputs, batch_axis, .. } = built;
        let has_equal_peer = machine.gpu.is_some() && workload.cudnn_is_equivalent();
        let interpret = || {
            Reference::new(model, inputs, [*batch_axis, workload.batch], has_equal_peer, machine.precision)
        };
        let (reference, plans) = rayon::join(
            || (workload.network != Network::Decoder).then(interpret).transpose(),
            || match workload.pace {
                Pace::Whole => plans::load(machine, model, inputs, Strategy::Auto),
                Pace::LoopOrder => plans::load(machine, model, inputs, Strategy::Stepped),
                Pace::StepPerCall => plans::load(machine, model, &calls::part(inputs, 0..1), Strategy::Auto),
            },
        );
        Ok((Self { workload, inputs: inputs.clone(), reference: reference? }, plans))
    }

    pub fn inputs_of_a_call(&self) -> Arrays {
        match self.workload.pace {
            Pace::StepPerCall => calls::part(&self.inputs, 0..1),
            Pace::Whole | Pace::LoopOrder => self.inputs.clone(),
        }
    }

    /// The rows of a plan, if its values are right. `equal_peer` holds cuDNN's outputs for the same function.
    pub fn measure(
        &self,
        machine: &Machine,
        plan: &mut Loaded,
        equal_peer: Option<&Arrays>,
    ) -> Result<Vec<Row>> {
        let (Loaded { variant, runner }, Self { workload, inputs, .. }) = (plan, self);
        let (device, is_chosen) = (&machine.device, variant.is_headline());
        if workload.pace != Pace::StepPerCall {
            let checked = self.check(machine, &runner.run(inputs)?, equal_peer)?;
            let ms = runner.median_ms(&device.upload(inputs)?)?;
            return Ok(vec![Row { label: variant.label(), ms, is_chosen, ..checked }]);
        }
        let mut calls = Calls { device, runner, inputs, steps: workload.length };
        let checked = self.check(machine, &calls.outputs()?, equal_peer)?;
        Ok(vec![
            Row { label: variant.label(), ms: calls.median_ms(false)?, is_chosen, ..checked },
            Row {
                label: format!("{} with read-back", variant.label()),
                ms: calls.median_ms(true)?,
                ..checked
            },
        ])
    }

    /// A row that holds only the errors.
    fn check(&self, machine: &Machine, outputs: &Arrays, equal_peer: Option<&Arrays>) -> Result<Row> {
        let Some(reference) = &self.reference else {
            let error = decoder::check(self.workload.hidden, &self.inputs, outputs, machine.precision)?;
            return Ok(Row { error_against_f64: Some(error), ..Row::default() });
        };
        Ok(Row {
            error_against_f64: Some(reference.check(outputs)?),
            error_against_cudnn: equal_peer
                .map(|equal_peer| reference.check_against_cudnn(outputs, equal_peer))
                .transpose()?,
            ..Row::default()
        })
    }
}
