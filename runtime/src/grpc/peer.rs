//! Who is calling.

use std::{fmt, sync::Arc};

use tonic::{Request, Status};

use crate::{identity::Identity, pki::Certificate};

#[derive(Clone, Debug)]
pub enum Peer {
    /// Over `--plaintext`, where everything is allowed.
    Plaintext,
    Certified(Arc<Certificate>),
    /// A trusted certificate that names no identity, and why. Handlers never see one.
    Unknown(Arc<str>),
}

impl Peer {
    pub fn of<T>(request: &Request<T>) -> Result<Self, Status> {
        let peer = request.extensions().get().cloned();
        peer.ok_or_else(|| Status::unauthenticated("the caller is unknown"))
    }

    pub fn identity(&self) -> Option<&Identity> {
        match self {
            Self::Certified(certificate) => Some(&certificate.identity),
            Self::Plaintext | Self::Unknown(_) => None,
        }
    }

    pub fn check_infra(&self, infra: &str) -> Result<(), Status> {
        self.check(
            |identity| identity.speaks_for_infra(infra),
            || format!("speak for the infra cluster {infra}"),
        )
    }

    /// `guest` is `NAMESPACE/NAME`.
    pub fn check_guest(&self, guest: &str) -> Result<(), Status> {
        let speaks = |identity: &Identity| {
            guest
                .split_once('/')
                .is_some_and(|(namespace, name)| identity.speaks_for_guest(namespace, name))
        };
        self.check(speaks, || format!("speak for the guest {guest}"))
    }

    pub(super) fn check(
        &self,
        allowed: impl FnOnce(&Identity) -> bool,
        deed: impl FnOnce() -> String,
    ) -> Result<(), Status> {
        if matches!(self, Self::Plaintext) || self.identity().is_some_and(allowed) {
            return Ok(());
        }
        Err(Status::permission_denied(crate::text::line(&format!(
            "{self} may not {}",
            deed()
        ))))
    }
}

/// The identity, for recording who did something.
impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plaintext => f.write_str("plaintext"),
            Self::Certified(certificate) => certificate.identity.fmt(f),
            Self::Unknown(_) => f.write_str("unknown"),
        }
    }
}
