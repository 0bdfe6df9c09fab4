//! `decant doctor`: the decider's own findings, and what only a kubeconfig can show.
//!
//! Either source may be missing. The other is still used, and a check that could not run says so.

mod certificates;
mod cluster;
mod finding;
mod machines;
mod rights;

use decant_proto::v1::{DiagnoseRequest, DiagnoseResponse, Finding};
use decant_runtime::revocation::Revoked;
use jiff::Timestamp;

use self::finding::error;
use crate::{
    agents,
    args::Global,
    decider::Decider,
    failure::{Failure, Result},
    screen::{Line, Screen, Tone},
    words,
};

const CLUSTER_CHECKS: [&str; 6] = [
    "cluster",
    "crds",
    "pods",
    "rights",
    "certificates",
    "machines",
];
const DECIDER_CHECKS: [&str; 7] = [
    "decider", "agents", "fence", "policies", "vms", "cordons", "kubevirt",
];

pub async fn run(global: &Global, screen: &Screen) -> Result {
    let opened = cluster::open(global).await;
    let revoked = opened.as_ref().map(|it| it.revoked.clone());
    let revoked = revoked.unwrap_or_default();
    let (cluster, decider) = tokio::join!(
        async { cluster::check(&opened?).await },
        ask_decider(global, &revoked)
    );
    let (mut ran, mut findings) = (Vec::new(), Vec::new());
    for (checks, result) in [
        (&CLUSTER_CHECKS[..], cluster),
        (&DECIDER_CHECKS[..], decider),
    ] {
        ran.extend(if result.is_ok() { checks } else { &checks[..1] });
        findings.extend(result.unwrap_or_else(|finding| vec![finding]));
    }
    let answer = DiagnoseResponse { findings };
    screen.show("DiagnoseResponse", &answer, || {
        view(&ran, &answer.findings, screen)
    })?;
    match answer
        .findings
        .iter()
        .filter(|finding| finding.error)
        .count()
    {
        0 => Ok(()),
        errors => Err(Failure::No(format!(
            "found {}",
            words::count(errors, "error")
        ))),
    }
}

async fn ask_decider(global: &Global, revoked: &Revoked) -> Result<Vec<Finding>, Finding> {
    let decider = Decider::new(global).map_err(|failure| {
        let fix = "Run `decant enrol operator/NAME` with an administrator's kubeconfig.";
        error("decider", "", failure.message(), fix)
    })?;
    let own = decider.certificate();
    let enrol = match &own {
        Some(own) => format!("Run `decant enrol {}` again.", own.identity),
        None => String::new(),
    };
    let ask = async {
        let diagnosis = decider
            .ask(DiagnoseRequest {}, async |mut api, r| api.diagnose(r).await)
            .await?;
        Ok((diagnosis.findings, agents::fetch(&decider).await?))
    };
    let (mut findings, agents) = ask.await.map_err(|failure: Failure| {
        let fix = match failure {
            Failure::Distrusted(_) => &enrol,
            _ => "Mend the connection; `kubectl logs deployment/decant-decider` in its namespace says why a decider does not start.",
        };
        error("decider", "", failure.message(), fix)
    })?;
    certificates::explain_absences(&mut findings, &agents, revoked);
    findings.extend(certificates::of_agents(&agents));
    findings.extend(
        own.and_then(|own| {
            certificates::expiry("your certificate", &own, &enrol, Timestamp::now())
        }),
    );
    Ok(findings)
}

pub fn view(ran: &[&str], findings: &[Finding], screen: &Screen) -> Vec<Line> {
    // A later decider may have checks that this program does not know.
    let mut checks = [&CLUSTER_CHECKS[..], &DECIDER_CHECKS].concat();
    for finding in findings {
        if !checks.contains(&finding.check.as_str()) {
            checks.push(&finding.check);
        }
    }
    let mut lines = Vec::new();
    for check in checks {
        let lead = |state: Line| state.padded(9).and(Line::from(check).padded(14));
        let mut own = findings
            .iter()
            .filter(|finding| finding.check == check)
            .peekable();
        if own.peek().is_none() {
            lines.push(lead(if ran.contains(&check) {
                Tone::Green.of("ok")
            } else {
                Tone::Dim.of("skipped")
            }));
        }
        for finding in own {
            let lead = lead(if finding.error {
                Tone::Red.of("error")
            } else {
                Tone::Yellow.of("warning")
            });
            let subject = if finding.subject.is_empty() {
                Line::default()
            } else {
                Tone::Bold.of(&finding.subject).and(": ")
            };
            let fix = Line::spaces(lead.width()).and(Tone::Cyan.of("fix: "));
            lines.extend(screen.hang(lead, subject.and(&finding.message)));
            lines.extend(screen.hang(fix, &finding.fix));
        }
    }
    lines
}
