//! Decant's gRPC API, generated from `decant/v1/*.proto`.

mod codec;

use std::fmt;

/// The package `decant.v1`.
#[allow(
    clippy::allow_attributes_without_reason,
    clippy::large_enum_variant,
    reason = "generated code"
)]
pub mod v1 {
    tonic::include_proto!("decant.v1");
}

/// The encoded descriptors with their comments, for reflection and JSON output.
pub const DESCRIPTOR: &[u8] = tonic::include_file_descriptor_set!("descriptor");

/// Converts a time for the wire.
pub fn timestamp(time: jiff::Timestamp) -> prost_types::Timestamp {
    prost_types::Timestamp {
        seconds: time.as_second(),
        nanos: time.subsec_nanosecond(),
    }
    .normalized()
}

/// Converts a time from the wire; `None` if it is out of range.
pub fn time(stamp: prost_types::Timestamp) -> Option<jiff::Timestamp> {
    jiff::Timestamp::new(stamp.seconds, stamp.nanos).ok()
}

impl fmt::Display for v1::VmName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}
