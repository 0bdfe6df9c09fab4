//! Makes the findings of the checks that run in this program.

use decant_proto::v1::Finding;

pub fn error(
    check: &str,
    subject: &str,
    message: impl Into<String>,
    fix: impl Into<String>,
) -> Finding {
    Finding {
        error: true,
        ..warning(check, subject, message, fix)
    }
}

pub fn warning(
    check: &str,
    subject: &str,
    message: impl Into<String>,
    fix: impl Into<String>,
) -> Finding {
    Finding {
        check: check.into(),
        error: false,
        subject: subject.into(),
        message: message.into(),
        fix: fix.into(),
    }
}
