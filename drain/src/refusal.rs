//! Reads the API server's answer to an eviction or a delete, by code and by cause.

use std::time::Duration;

use decant_guards::BlockerCause as Cause;
use decant_runtime::text;
use kube::core::Status;

/// Ten of these go into an Evacuation's status.
const MESSAGE_LIMIT: usize = 256;
/// A tenant's webhook may ask for any delay, and a drain has minutes.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub cause: Cause,
    pub message: String,
    pub retry_after: Duration,
}

impl Refusal {
    pub fn new(cause: Cause, message: &str) -> Self {
        Self {
            cause,
            message: text::clean(message, MESSAGE_LIMIT),
            retry_after: Duration::ZERO,
        }
    }

    /// Reads an answer other than a success. Priority and fairness answers in plain text, with
    /// the delay in the header alone.
    pub fn read(code: u16, retry_after: Option<&str>, body: &[u8]) -> Self {
        let status = serde_json::from_slice::<Status>(body)
            .unwrap_or_else(|_| Status::failure(String::from_utf8_lossy(body).trim(), ""));
        let details = status.details.as_ref();
        let detail = |reason| details?.causes.iter().find(|cause| cause.reason == reason);
        let says = |words| status.message.contains(words);
        let cause = match code {
            // Admission may answer with any code, 404 and 429 included.
            _ if says("admission webhook") || says("failed calling webhook") => Cause::Webhook,
            _ if says("ValidatingAdmissionPolicy") => Cause::Webhook,
            _ if detail("DisruptionBudget").is_some() => Cause::DisruptionBudget,
            _ if detail("NamespaceTerminating").is_some() => Cause::NamespaceTerminating,
            500 if says("more than one PodDisruptionBudget") => Cause::MultipleBudgets,
            // An overdrawn budget, which older servers refuse without a cause.
            403 if says("pdb disruptions allowed") || says("DisruptedPods") => {
                Cause::DisruptionBudget
            }
            401 | 403 => Cause::Forbidden,
            404 => Cause::Gone,
            409 if says("UID") => Cause::Gone,
            429 => Cause::Throttled,
            _ => Cause::Error,
        };
        let message = match detail("DisruptionBudget") {
            Some(detail) if !detail.message.is_empty() => &detail.message,
            _ if status.message.is_empty() => &format!("HTTP {code}"),
            _ => &status.message,
        };
        let header = retry_after.and_then(|seconds| seconds.trim().parse().ok());
        let seconds = header.or(details.map(|details| details.retry_after_seconds.into()));
        let retry_after = Duration::from_secs(seconds.unwrap_or(0)).min(LONGEST_RETRY_AFTER);
        Self {
            retry_after,
            ..Self::new(cause, message)
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn cause(code: u16, message: &str, reason: &str) -> Cause {
        let body = json!({"message": message, "details": {"causes": [{"reason": reason}]}});
        Refusal::read(code, None, body.to_string().as_bytes()).cause
    }

    #[test]
    fn one_code_has_several_causes() {
        let denied = "admission webhook \"x\" denied the request";
        assert_eq!(cause(429, "", "DisruptionBudget"), Cause::DisruptionBudget);
        assert_eq!(cause(429, denied, ""), Cause::Webhook);
        assert_eq!(cause(429, "too many requests", ""), Cause::Throttled);
        assert_eq!(cause(403, "", "DisruptionBudget"), Cause::DisruptionBudget);
        assert_eq!(
            cause(403, "pdb disruptions allowed is negative", ""),
            Cause::DisruptionBudget
        );
        assert_eq!(
            cause(403, "", "NamespaceTerminating"),
            Cause::NamespaceTerminating
        );
        assert_eq!(cause(403, "cannot create resource", ""), Cause::Forbidden);
        assert_eq!(cause(404, "not found", ""), Cause::Gone);
        assert_eq!(cause(404, denied, ""), Cause::Webhook);
        assert_eq!(cause(409, "the UID in the precondition", ""), Cause::Gone);
        assert_eq!(cause(409, "the object has been modified", ""), Cause::Error);
    }

    #[test]
    fn a_plain_text_answer_keeps_its_delay_within_reason() {
        let read = |header| Refusal::read(429, Some(header), b"Too many requests\n");
        let throttled = Refusal::new(Cause::Throttled, "Too many requests");
        assert_eq!(
            read("7"),
            Refusal {
                retry_after: Duration::from_secs(7),
                ..throttled.clone()
            }
        );
        assert_eq!(read("soon"), throttled);
        assert_eq!(read("99999999999").retry_after, LONGEST_RETRY_AFTER);
    }
}
