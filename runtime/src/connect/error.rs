//! Why the decider was not reached, in words that name the likely cause.

use std::io;

use rustls::{AlertDescription, CertificateError};
use tonic::{Code, Status};

use super::describe;
use crate::{text, tls::Security};

#[derive(Debug, thiserror::Error)]
#[error("cannot reach the decider at {causes}")]
pub struct Error {
    pub kind: Kind,
    pub(super) causes: String,
}

/// In the order of how much each tells: of several replicas' failures, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Nothing answered as a decider does.
    NoAnswer,
    /// A replica answered that it cannot serve now, as between two leaders.
    Unavailable,
    /// One side refuses the other's certificate, which lasts until a person acts.
    Certificate,
}

pub(super) fn likely_cause(
    error: &(dyn std::error::Error + 'static),
    security: &Security,
) -> (Kind, String) {
    let status = error.downcast_ref::<Status>();
    if let Some(answer) = status.filter(|status| std::error::Error::source(status).is_none()) {
        let kind = match answer.code() {
            Code::PermissionDenied | Code::Unauthenticated => Kind::Certificate,
            _ => Kind::Unavailable,
        };
        return (kind, describe(answer));
    }
    let io = error.downcast_ref::<io::Error>();
    let tls = io
        .and_then(io::Error::get_ref)
        .and_then(|inner| inner.downcast_ref());
    if let Some(cause) = tls.and_then(refused_certificate) {
        return (Kind::Certificate, text::line(cause));
    }
    let cause = match (tls, io.map(io::Error::kind)) {
        (Some(rustls::Error::InvalidMessage(_)), _) => {
            "it does not speak TLS; check the port, or use --plaintext if the decider does"
        }
        (_, Some(io::ErrorKind::ConnectionRefused)) => {
            "connection refused; check the address, and that the decider is running"
        }
        (None, Some(io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset)) => {
            "it closed the connection; check that a decider is running behind this address"
        }
        (_, None) if matches!(security, Security::Plaintext) => {
            "it does not answer plaintext gRPC; check the port, or use --tls-dir if the decider uses TLS"
        }
        _ => return (Kind::NoAnswer, text::chain(error)),
    };
    (Kind::NoAnswer, cause.to_owned())
}

fn refused_certificate(error: &rustls::Error) -> Option<&str> {
    use rustls::Error::{AlertReceived, General, InvalidCertificate};
    Some(match error {
        General(refusal) => refusal,
        InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
            "its certificate is not from a CA in ca.crt; check the address, or enrol again"
        }
        AlertReceived(AlertDescription::CertificateExpired) => {
            "our certificate has expired or is not valid yet; check the clocks, or enrol again"
        }
        AlertReceived(AlertDescription::UnknownCA | AlertDescription::DecryptError) => {
            "it does not trust the CA of our certificate; enrol again"
        }
        _ => return None,
    })
}
