use decant_tests::{
    Object,
    capk::{FINISHED, SKIP_REMEDIATION, annotation},
    kind,
    kubevirt::{Boot, Vm},
    run, secs, stays,
};
use serde_json::json;

use super::*;
use crate::support::{NONE, let_boot};

const RESTARTING: &str = "decant.dev/restarting";

fn skipped(machine: &Value) -> bool {
    annotation(machine, SKIP_REMEDIATION).is_some()
}

#[test]
fn the_health_check_is_held_off_from_before_the_delete_until_the_node_is_back() {
    run(async {
        let s = scenario(json!({})).await?;
        let mut capk = fenced(&s, Release::V0_1_10).await?;
        capk.health_check = true;
        capk.add(Vm::new("a").not_migratable().boot(Boot::NEVER))
            .await?;
        s.mark_host(0).await?;
        capk.beside(async {
            s.rests_in("a", "Restarting/AwaitingNode").await?;
            assert!(!s.guest().get(kind::NODE, "", "a").await?.is("Ready"));
            let_boot(&s, "a");
            s.reaches("a", "Restarted/Recovered").await?;
            capk.machine("a", |machine| !skipped(machine)).await
        })
        .await?;

        assert_eq!(capk.remediated(), NONE);
        let requests = s.infra.requests(&s.install.namespace)?;
        let mark = requests
            .iter()
            .find(|it| it.resource == "machines" && it.is_write())
            .unwrap();
        assert!(mark.at < s.journal().deletions[0].at);
        Ok(())
    });
}

#[test]
fn an_overdue_node_is_handed_to_the_health_check_and_someone_elses_mark_stays() {
    run(async {
        let s = scenario(json!({"maxUnavailable": "100%", "timeouts": {"return": "3s"}})).await?;
        let capk = fenced(&s, Release::Main).await?;
        for name in ["ours", "theirs"] {
            capk.add(Vm::new(name).not_migratable().boot(Boot::NEVER))
                .await?;
        }
        capk.edit_machine("theirs", json!({"annotations": {SKIP_REMEDIATION: ""}}))
            .await?;
        s.mark_host(0).await?;
        for name in ["ours", "theirs"] {
            s.reaches(name, "Restarting/Overdue").await?;
        }
        capk.machine("ours", |machine| !skipped(machine)).await?;
        let_boot(&s, "theirs");
        s.reaches("theirs", "Restarted").await?;

        let requests = s.infra.requests(&s.install.namespace)?;
        let writes = requests
            .iter()
            .filter(|it| it.resource == "machines" && it.is_write() && it.code == 200);
        assert_eq!(
            writes.map(|it| &it.name).collect::<Vec<_>>(),
            ["m-ours", "m-ours"]
        );
        Ok(())
    });
}

#[test]
fn a_mark_of_ours_that_no_evacuation_explains_is_removed() {
    run(async {
        let s = scenario(json!({})).await?;
        let capk = fenced(&s, Release::Main).await?;
        capk.add(Vm::new("a")).await?;
        let ours = format!("decant.dev/{}", s.install.namespace);
        capk.annotate("a", RESTARTING, ours.clone().into()).await?;
        capk.kubevirt_machine("a", |it| annotation(it, RESTARTING).is_none())
            .await?;
        capk.edit_machine("a", json!({"annotations": {SKIP_REMEDIATION: ours}}))
            .await?;
        capk.machine("a", |machine| !skipped(machine))
            .await
            .map(drop)
    });
}

#[test]
fn a_restart_does_not_fail_the_machine_and_a_vm_that_stops_by_itself_still_does() {
    run(async {
        let s = scenario(json!({})).await?;
        let capk = fenced(&s, Release::V0_1_10).await?;
        let hold = async |held| hold_vmi(&s, "a", held).await;
        capk.add(Vm::new("a").not_migratable().run_strategy("RerunOnFailure"))
            .await?;
        // Someone else's annotation holds the health check off, and not the failure.
        capk.edit_machine("a", json!({"annotations": {SKIP_REMEDIATION: ""}}))
            .await?;
        hold(true).await?;
        s.mark_host(0).await?;
        s.wait_vmi("a", |vmi| vmi.phase() == "Succeeded").await?;
        let refusal = format!("{:#}", capk.reconcile("a").await.unwrap_err());
        assert!(
            refusal.contains("Decant is restarting this VM"),
            "{refusal}"
        );
        let broken = json!({"status": {"failureMessage": "its label says that it is terminal"}});
        let dry_run = "a/status?dryRun=All";
        capk.account
            .patch(kind::KUBEVIRT_MACHINE, &s.namespace, dry_run, broken)
            .await?;
        hold(false).await?;
        capk.beside(s.reaches("a", "Restarted/Recovered")).await?;
        let sound = capk
            .kubevirt_machine("a", |it| annotation(it, RESTARTING).is_none())
            .await?;
        assert_eq!(sound.text("/status/failureMessage"), "");

        hold(true).await?;
        s.infra.delete(kind::VMI, &s.namespace, "a").await?;
        let failed = capk.kubevirt_machine("a", |it| it.text("/status/failureMessage") == FINISHED);
        capk.beside(failed).await.map(drop)
    });
}

#[test]
fn a_new_vmi_that_finds_no_host_is_not_handed_to_the_health_check() {
    run(async {
        let s = scenario(json!({"timeouts": {"return": "5s"}})).await?;
        let mut capk = fenced(&s, Release::Main).await?;
        capk.health_check = true;
        capk.add(Vm::new("a").not_migratable()).await?;
        s.change("a", |vm| vm.shutdown = None);
        s.mark_host(0).await?;
        s.wait_vmi("a", Object::terminating).await?;
        s.infra.set_cordon(&s.hosts[1], true).await?;
        s.change("a", |vm| vm.shutdown = Some(secs(0)));
        capk.beside(async {
            s.wait_for("a", |it| it["status"]["alert"] == true).await?;
            stays("the health check is held off", secs(8), async || {
                anyhow::ensure!(skipped(&capk.machine("a", |_| true).await?));
                Ok(())
            })
            .await?;
            s.infra.set_cordon(&s.hosts[1], false).await?;
            s.guest().wait_in_service("a").await
        })
        .await?;
        assert_eq!(capk.remediated(), NONE);
        Ok(())
    });
}
