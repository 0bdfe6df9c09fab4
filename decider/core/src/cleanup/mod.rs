//! Undoing follows from what is seen, not from a to-do list: a cordon, VMIM or annotation of ours
//! that no record asks for is removed (invariant 6), whatever crash or edit left it there.

mod cordon;
mod machine;
mod migration;

pub(crate) use self::{
    cordon::may_uncordon,
    machine::{reattach, remediation},
    migration::{stray_migration, wrong_mark},
};
