//! What `decant agents` shows as wrong, for `decant doctor` to show too.

use decant_proto::v1::{Agent, AgentKind, AgentState, Finding};

/// `findings` has the core's, which know that a view is missing, but not why.
pub fn add(findings: &mut Vec<Finding>, agents: &[Agent]) {
    for agent in agents.iter().filter(|it| it.state() != AgentState::Standby) {
        let about_it = |message: &str, fix| warning("agents", &agent.name, message, fix);
        if agent.state() == AgentState::Partial && !agent.message.is_empty() {
            let fix = "mend what its actuator reports; it tries again by itself";
            let is_known = |it: &&mut Finding| it.check == "agents" && it.subject == agent.name;
            match findings.iter_mut().find(is_known) {
                Some(known) => {
                    known.message += &format!(": {}", agent.message);
                    known.fix = fix.to_owned();
                }
                None => findings.push(about_it(&agent.message, fix)),
            }
        }
        if let Some(pause) = &agent.pause {
            let message = format!("{} has paused it, so no evacuation starts", pause.by);
            findings.push(about_it(&message, "decant resume"));
        }
        if agent.breaker_open {
            findings.push(about_it(
                "fallbacks are stopped after a run of failed migrations",
                "find out why migrations fail, and then run `decant resume`",
            ));
        }
    }
    // No finding would read as "KubeVirt is fine".
    findings.extend(unseen_infras(agents).into_iter().map(|infra| {
        let message = "not checked, since no infra actuator has a view of it";
        warning("kubevirt", infra, message, "see the findings about agents")
    }));
}

/// One without a name, if none has ever been heard of.
fn unseen_infras(agents: &[Agent]) -> Vec<&str> {
    let infras: Vec<_> = agents
        .iter()
        .filter(|it| it.kind() == AgentKind::Infra)
        .collect();
    if infras.is_empty() {
        return vec![""];
    }
    infras
        .into_iter()
        .filter(|it| matches!(it.state(), AgentState::Partial | AgentState::Away))
        .map(|it| it.name.as_str())
        .collect()
}

fn warning(check: &str, subject: &str, message: &str, fix: &str) -> Finding {
    Finding {
        check: check.to_owned(),
        error: false,
        subject: subject.to_owned(),
        message: message.to_owned(),
        fix: fix.to_owned(),
    }
}
