//! `decant doctor` names the cause that it can see, and the fix for that cause.

use anyhow::Result;
use decant_tests::{
    Scenario, eventually,
    harness::{INFRA, Program},
    kind,
    kubevirt::Vm,
    process::{Output, scratch},
    run,
};
use tempfile::TempDir;

use super::shows;

/// Someone with a home folder of their own, and the management cluster's kubeconfig.
struct Operator<'a> {
    s: &'a Scenario,
    home: TempDir,
}

impl<'a> Operator<'a> {
    async fn enrol(s: &'a Scenario) -> Result<Self> {
        let home = scratch()?;
        let ann = Self { s, home };
        ann.runs("enrol operator/ann").await?.success()?;
        Ok(ann)
    }

    async fn runs(&self, line: &str) -> Result<Output> {
        let mut decant = Program::Cli.command()?;
        decant
            .env("HOME", self.home.path())
            .env("KUBECONFIG", self.s.install.management.kubeconfig())
            .env("DECANT_NAMESPACE", &self.s.install.namespace)
            .env("DECANT_DECIDER", self.s.decider.addr().to_string());
        Output::of(decant.args(line.split(' '))).await
    }

    async fn is_told(&self, code: i32, parts: &[&str]) -> Result<String> {
        eventually("doctor says so", async || {
            shows(self.runs("doctor").await?, code, parts)
        })
        .await
    }
}

#[test]
fn after_a_revocation_or_a_new_ca_the_fix_is_to_enrol() {
    run(async {
        let s = Scenario::setup().guests(0).start().await?;
        let ann = Operator::enrol(&s).await?;
        ann.runs("revoke infra/infra").await?.success()?;
        ann.is_told(
            3,
            &["infra/infra has been revoked", "decant enrol 'infra/infra'"],
        )
        .await?;

        let again = "fix: Run `decant enrol operator/ann` again";
        ann.runs("revoke operator/ann").await?.success()?;
        ann.is_told(3, &["operator/ann has been revoked", again])
            .await?;
        ann.runs("enrol operator/ann").await?.success()?;
        ann.is_told(3, &["ok decider"]).await?;

        let namespace = &s.install.namespace;
        s.infra.delete(kind::SECRET, namespace, "decant-ca").await?;
        ann.is_told(3, &["not from a CA in ca.crt", again])
            .await
            .map(drop)
    })
}

#[test]
fn a_cluster_without_kubevirt_is_not_ok_and_the_cause_is_the_actuators_own() {
    run(async {
        let mut s = Scenario::setup().start().await?;
        let ann = Operator::enrol(&s).await?;
        ann.runs("pause").await?.success()?;
        ann.is_told(0, &["operator/ann has paused it", "decant resume"])
            .await?;

        s.infra_agent.kill().await?;
        // A guest has no KubeVirt.
        let launch = s
            .install
            .cluster_wide_actuator(INFRA, s.guest(), s.decider.addr());
        s.infra_agent = launch.await?.start()?;
        let parts = [
            "error agents",
            "install KubeVirt",
            "warning kubevirt infra: not checked",
        ];
        Operator::enrol(&s)
            .await?
            .is_told(3, &parts)
            .await
            .map(drop)
    })
}

#[test]
fn a_vm_that_has_not_joined_is_an_error_only_beside_a_node_that_has_no_vm() {
    run(async {
        let s = Scenario::setup().start().await?;
        s.add([s.vm("old"), Vm::new("booting").labelled(&s.guest().name)])
            .await?;
        let ann = Operator::enrol(&s).await?;
        ann.is_told(0, &["warning vms", "booting: it has not joined"])
            .await?;
        s.guest().add_node("another-name").await?;
        ann.is_told(
            3,
            &["error vms", "booting: no node", "decant.dev/node-name"],
        )
        .await
        .map(drop)
    })
}
