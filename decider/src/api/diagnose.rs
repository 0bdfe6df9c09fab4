//! The Diagnose call: the core's findings, and what only the service around it knows.

use decant_proto::v1::{DiagnoseResponse, Finding, InfraCluster};

use super::agent_findings;
use crate::{leader::Snapshot, providers::capk::Coverage};

/// More than anyone reads. The rest are counted.
const FINDINGS_PER_CHECK: usize = 100;
/// The first KubeVirt to have evacuate/cancel, and to say that an eviction is the descheduler's.
const CANCEL_SINCE: (u32, u32) = (1, 7);

pub fn diagnose(Snapshot { core, roster, .. }: &Snapshot, capk: &Coverage) -> DiagnoseResponse {
    let mut findings = Vec::new();
    for of_check in core.diagnose().chunk_by(|a, b| a.check == b.check) {
        let all = of_check.iter().map(|it| Finding {
            check: format!("{:?}", it.check).to_lowercase(),
            error: it.error,
            subject: it.subject.clone(),
            message: it.message.clone(),
            fix: it.fix.clone(),
        });
        findings.extend(shortened(all.collect()));
    }
    explain_fences(&mut findings, capk);
    findings.extend(capk.forbidden.iter().map(|kind| Finding {
        check: "rights".to_owned(),
        error: false,
        subject: kind.clone(),
        message:
            "the decider may not read them, so it misses their pauses, counts or rules".to_owned(),
        fix: format!("let the decider list and watch {kind}; the chart's roles do"),
    }));
    let agents = roster.list(core);
    agent_findings::add(&mut findings, &agents);
    for agent in agents {
        if let Some(cluster) = agent.cluster {
            findings.extend(of_kubevirt(&agent.name, cluster));
        }
    }
    DiagnoseResponse { findings }
}

/// The first findings of one check, errors before warnings, and one that stands for the rest.
fn shortened(mut findings: Vec<Finding>) -> Vec<Finding> {
    let more = findings.len().saturating_sub(FINDINGS_PER_CHECK + 1);
    if more > 0 {
        findings.sort_by_key(|finding| !finding.error);
        findings.truncate(FINDINGS_PER_CHECK + 1);
        findings[FINDINGS_PER_CHECK].subject += &format!(" and {more} more");
    }
    findings
}

/// The core knows that a fence is missing, and the probe knows why.
fn explain_fences(findings: &mut [Finding], capk: &Coverage) {
    for finding in findings
        .iter_mut()
        .filter(|finding| finding.check == "fence" && !finding.error)
    {
        let namespace = finding.subject.split('/').next().unwrap_or_default();
        if let Some(cause) = capk.unfenced.get(namespace).or(capk.limitation.as_ref()) {
            finding.fix = cause.clone();
        }
    }
}

fn of_kubevirt(infra: &str, cluster: InfraCluster) -> Vec<Finding> {
    let warning = |message, fix: &str| Finding {
        check: "kubevirt".to_owned(),
        error: false,
        subject: infra.to_owned(),
        message,
        fix: fix.to_owned(),
    };
    let version = &cluster.kubevirt_version;
    let old = release(version).is_some_and(|release| release < CANCEL_SINCE);
    let costs = [
        "cannot clear a mark, so a cancelled evacuation leaves its mark behind",
        "does not say which evictions are the descheduler's, so the descheduler can have a VM restarted",
    ];
    let costs = if old { &costs[..] } else { &[] };
    let old = costs.iter().map(|cost| {
        warning(
            format!("KubeVirt {version} {cost}"),
            "upgrade to KubeVirt 1.7 or later",
        )
    });
    let fix = "if the feature is wanted, install what is missing or give the infra actuator the right to read it";
    let limitations = cluster.limitations.into_iter().map(|it| warning(it, fix));
    old.chain(limitations).collect()
}

/// The first two numbers of a version such as `v1.7.0`.
fn release(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.trim_start_matches('v').split('.');
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kubevirt_before_1_7_is_warned_of_for_the_descheduler() {
        let warns = |version: &str| {
            let cluster = InfraCluster {
                kubevirt_version: version.into(),
                ..InfraCluster::default()
            };
            of_kubevirt("infra", cluster)
                .iter()
                .any(|it| it.message.contains("descheduler"))
        };
        assert!(warns("v1.6.3") && !warns("v1.7.0") && !warns("v1.10.0") && !warns(""));
    }

    #[test]
    fn a_long_list_of_findings_keeps_its_errors_and_counts_the_rest() {
        let mut findings = vec![Finding::default(); 150];
        findings[149].error = true;
        let shown = shortened(findings.clone());
        assert!(shown.iter().any(|finding| finding.error));
        assert_eq!(shown.last().unwrap().subject, " and 49 more");

        findings.truncate(FINDINGS_PER_CHECK + 1);
        assert_eq!(shortened(findings.clone()), findings);
    }
}
