//! The meaning of KubeVirt's answer when it does not create a VMIM.

use crate::api::Failure;

#[derive(Debug, PartialEq, Eq)]
pub enum CreateError {
    Exists,
    /// Some VMIM is unfinished. It may be ours, from a create whose answer was lost.
    InFlight,
    ForGood,
    Passing,
}

impl CreateError {
    /// KubeVirt's 400s have no reason, and also carry its webhook's own passing errors.
    pub fn of(failure: &Failure) -> Self {
        let says = |text| failure.message().contains(text);
        match failure.code() {
            Some(409) => Self::Exists,
            Some(400) if says("in-flight migration detected") => Self::InFlight,
            Some(400) if says("Cannot migrate VMI") => Self::ForGood,
            Some(422) => Self::ForGood,
            _ => Self::Passing,
        }
    }
}
