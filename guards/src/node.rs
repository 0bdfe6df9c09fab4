//! Which write a node's cordon needs. Decant signs its cordons with an annotation, and changes an
//! unsigned one only when told to adopt it, since that one is the tenant's.

use crate::fault;

/// What a command asks of the cordon. `S` is the caller's type for the signature.
#[derive(Clone, Copy, Debug)]
pub enum Intent<'a, S> {
    Leave,
    Cordon(&'a S),
    /// Sign the cordon that is there, whoever set it.
    Adopt(&'a S),
    Release,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CordonChange<'a, S> {
    /// Cordon and sign.
    Cordon(&'a S),
    /// Sign a cordon that is already there.
    Sign(&'a S),
    /// Uncordon and remove the signature.
    Release,
}

pub fn cordon_change<'a, S: PartialEq>(
    intent: Intent<'a, S>,
    cordoned: bool,
    signature: Option<&S>,
) -> Option<CordonChange<'a, S>> {
    let signed = signature.is_some();
    match intent {
        Intent::Release if signed || (cordoned && fault!("lift-tenants-cordon")) => {
            Some(CordonChange::Release)
        }
        Intent::Cordon(wanted) if !cordoned => Some(CordonChange::Cordon(wanted)),
        Intent::Cordon(_) if !signed && !fault!("sign-tenants-cordon") => None,
        Intent::Cordon(wanted) | Intent::Adopt(wanted) if cordoned && signature != Some(wanted) => {
            Some(CordonChange::Sign(wanted))
        }
        Intent::Leave | Intent::Release | Intent::Cordon(_) | Intent::Adopt(_) => None,
    }
}
