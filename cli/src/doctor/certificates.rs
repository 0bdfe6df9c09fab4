//! Certificates that are missing, unusable, or should have been renewed by now.

use decant_proto::v1::{AgentKind, AgentState, Finding, ListAgentsResponse};
use decant_runtime::{
    identity::Identity,
    k8s,
    pki::{self, Authority, Bundle, Certificate},
    revocation::Revoked,
    tls::Credentials,
};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Secret};
use kube::{Api, Client};

use super::finding::{error, warning};
use crate::words;

const CHECK: &str = "certificates";
/// Built-in certificates and cert-manager's are both renewed by two thirds of their life.
const OVERDUE_AT: f64 = 0.8;
/// The decider reports only the end of an agent's certificate, not its start.
const AGENT_NOTICE: SignedDuration = SignedDuration::from_hours(7 * 24);
const RENEW: &str =
    "Look for renewal errors in its holder's log, or issue it again with `decant enrol`.";

/// The built-in CA, if there is one, and each certificate that a Deployment mounts.
pub async fn in_cluster(
    client: &Client,
    namespace: &str,
    deployments: &[Deployment],
    revoked: &Revoked,
) -> Vec<Finding> {
    let api = Api::<Secret>::namespaced(client.clone(), namespace);
    let unread = |name, e| {
        warning(
            CHECK,
            name,
            k8s::describe(&e),
            "Run doctor with the right to read Secrets in this namespace.",
        )
    };
    let authority = match k8s::call(api.get_opt(pki::CA_SECRET)).await {
        Ok(secret) => secret.as_ref().map(pki::ca_of).transpose(),
        Err(e) => return vec![unread(pki::CA_SECRET, e)],
    };
    let mut findings = Vec::new();
    if let Err(damage) = &authority {
        let fix = "Restore it from a backup, or delete it and enrol everyone again.";
        findings.push(error(
            CHECK,
            pki::CA_SECRET,
            format!("it is damaged: {}", damage.root_cause()),
            fix,
        ));
    }
    let authority = authority.ok().flatten();
    let volumes = deployments
        .iter()
        .filter_map(|d| d.spec.as_ref()?.template.spec.as_ref()?.volumes.as_ref())
        .flatten();
    for name in volumes
        .filter(|v| v.name == "tls")
        .filter_map(|v| v.secret.as_ref()?.secret_name.as_deref())
    {
        findings.extend(match k8s::call(api.get_opt(name)).await {
            Ok(Some(secret)) => mounted(name, &secret, authority.as_ref(), revoked),
            Ok(None) => {
                let fix = format!("Beside a decider, see its log: it issues this Secret. Elsewhere, apply `decant enrol IDENTITY --secret {name}`.");
                Some(error(CHECK, name, "this Secret is missing, so its pods cannot start", fix))
            }
            Err(e) => Some(unread(name, e)),
        });
    }
    findings
}

fn mounted(
    name: &str,
    secret: &Secret,
    authority: Option<&Authority>,
    revoked: &Revoked,
) -> Option<Finding> {
    let usable = Bundle::from_secret(secret).and_then(|bundle| {
        Credentials::from_bundle(bundle.clone())?;
        Ok((bundle.certificate()?, bundle.ca))
    });
    let again = "Issue it again: delete the Secret if the decider made it, or else apply `decant enrol IDENTITY --secret NAME`.";
    let shares_a_root = |ca: &str, authority: &Authority| {
        ca.split_inclusive("-----END CERTIFICATE-----\n")
            .any(|root| authority.trusted().contains(root))
    };
    match usable {
        Err(cause) => Some(error(
            CHECK,
            name,
            format!("it is unusable: {cause:#}"),
            again,
        )),
        Ok((certificate, ca))
            if certificate.built_in && authority.is_some_and(|a| !shares_a_root(&ca, a)) =>
        {
            Some(error(
                CHECK,
                name,
                "it is from another CA than the decider's",
                again,
            ))
        }
        Ok((certificate, _)) if revoked.refuses(&certificate) => {
            let identity = &certificate.identity;
            // Deleting the Secret would not do: the decider issues one that is refused too.
            let message = format!("{identity} has been revoked");
            Some(error(CHECK, name, message, readmit(identity, name)))
        }
        Ok((certificate, _)) => expiry(name, &certificate, RENEW, Timestamp::now()),
    }
}

fn readmit(identity: &Identity, secret: &str) -> String {
    format!("To admit it again, apply `decant enrol '{identity}' --secret {secret}` where it runs.")
}

/// The decider cannot tell an agent that it refuses from one that is down.
pub fn explain_absences(findings: &mut [Finding], answer: &ListAgentsResponse, revoked: &Revoked) {
    let away = answer
        .agents
        .iter()
        .filter(|it| it.state() == AgentState::Away);
    for agent in away {
        let kind = if agent.kind() == AgentKind::Infra {
            "infra"
        } else {
            "guest"
        };
        let identity = format!("{kind}/{}", agent.name).parse::<Identity>();
        let about_it = |it: &&mut Finding| it.check == "agents" && it.subject == agent.name;
        for finding in findings.iter_mut().filter(about_it) {
            match &identity {
                Ok(identity) if revoked.bars(identity) => {
                    finding.message += &format!(": {identity} has been revoked");
                    finding.fix = readmit(identity, "NAME");
                }
                _ => {
                    finding.fix += "; after a new CA or a revocation it needs a new certificate from `decant enrol`"
                }
            }
        }
    }
}

pub fn expiry(
    subject: &str,
    certificate: &Certificate,
    fix: &str,
    now: Timestamp,
) -> Option<Finding> {
    (now >= certificate.aged(OVERDUE_AT)).then(|| ending(subject, certificate.not_after, fix, now))
}

pub fn of_agents(answer: &ListAgentsResponse) -> Vec<Finding> {
    let now = words::now(answer.now);
    let ends = answer
        .agents
        .iter()
        .filter_map(|agent| Some((words::time(agent.certificate_expiry)?, &agent.name)));
    let soon = ends.filter(|(end, _)| end.duration_since(now) < AGENT_NOTICE);
    soon.map(|(end, name)| ending(&format!("agent {name}"), end, RENEW, now))
        .collect()
}

fn ending(subject: &str, end: Timestamp, fix: &str, now: Timestamp) -> Finding {
    let gap = words::length(end.duration_since(now).abs());
    match end > now {
        true => warning(CHECK, subject, format!("it expires in {gap}"), fix),
        false => error(CHECK, subject, format!("it expired {gap} ago"), fix),
    }
}

#[cfg(test)]
mod tests {
    use decant_runtime::identity::Identity;

    use super::*;

    #[test]
    fn a_certificate_is_reported_once_it_is_overdue_expired_or_from_another_ca() {
        let days_ago = |days: i64| Timestamp::now() - SignedDuration::from_hours(24 * days);
        let [ours, other] = [(); 2].map(|()| Authority::generate(days_ago(200)).unwrap());
        let found = |issuer: &Authority, age| {
            let bundle = issuer
                .issue(
                    &Identity::Infra("a".into()),
                    &[],
                    pki::DEFAULT_LIFETIME,
                    days_ago(age),
                )
                .unwrap();
            mounted(
                "s",
                &bundle.to_secret("n", "s"),
                Some(&ours),
                &Revoked::default(),
            )
            .map(|finding| (finding.error, finding.message))
        };
        assert_eq!(found(&ours, 61), None);
        assert!(
            matches!(found(&ours, 80), Some((false, message)) if message.starts_with("it expires in"))
        );
        assert!(
            matches!(found(&ours, 95), Some((true, message)) if message.starts_with("it expired"))
        );
        assert!(
            matches!(found(&other, 1), Some((true, message)) if message.contains("another CA"))
        );
    }
}
