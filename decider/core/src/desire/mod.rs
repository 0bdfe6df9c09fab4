//! From records and the view to commands.
//!
//! A command stands only while the stored record and the next one both ask for it, so nothing is
//! commanded that is not stored (invariant 2), and nothing goes on that is about to be called off.
//! Undoing follows from what is seen, not from a to-do list: a cordon, VMIM or remediation mark of
//! ours that no record asks for is removed (invariant 6), whatever crash or edit left it there.

mod machine;
mod node;
mod notice;
mod vm;

use crate::{ledger::Entry, record::Record};

/// What both versions of a record ask for.
fn agreed<T: PartialEq>(entry: &Entry, wish: impl Fn(&Record) -> Option<T>) -> Option<T> {
    wish(&entry.base).filter(|stored| {
        entry
            .next
            .as_deref()
            .is_none_or(|next| wish(next).as_ref() == Some(stored))
    })
}
