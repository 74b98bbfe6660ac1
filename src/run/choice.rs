//! A device as the command line and the benchmarks name it.

use std::str::FromStr;

use crate::{Device, Result};

/// The value of `--device`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The first GPU if it is usable, and otherwise the CPU.
    Auto,
    /// The CPU.
    Cpu,
    /// The GPU of this number.
    Cuda(usize),
}

impl DeviceChoice {
    /// Opens the device.
    pub fn open(self) -> Result<Device> {
        match self {
            Self::Auto => Ok(Device::best()),
            Self::Cpu => Ok(Device::cpu()),
            Self::Cuda(index) => Device::cuda_at(index),
        }
    }
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => (name.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(Self::Cuda))
                .ok_or("expected auto, cpu, cuda, or cuda:N with a GPU's number from 0"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_is_named_by_its_number() {
        for (name, index) in [("cuda", 0), ("cuda:0", 0), ("cuda:12", 12)] {
            assert_eq!(name.parse(), Ok(DeviceChoice::Cuda(index)));
        }
        for wrong in
            ["", "gpu", "cuda:", "cuda:-1", "cuda:1.0", "cuda1", "cpu:0", "cuda:99999999999999999999"]
        {
            assert!(wrong.parse::<DeviceChoice>().unwrap_err().contains("cuda:N"), "{wrong}");
        }
    }
}
