use decant_tests::{
    Object,
    capk::{CORDONED, DEADLINE, SUBMITTED, annotation},
    kind,
    kubevirt::{Migration, Vm},
    run,
};
use serde_json::json;

use super::*;
use crate::support::{NONE, cause, deadline, let_migrate};

async fn annotations_go(capk: &Capk<'_>, vm: &str) -> Result<()> {
    let clean = |machine: &Value| {
        [DEADLINE, SUBMITTED, CORDONED]
            .iter()
            .all(|key| annotation(machine, key).is_none())
    };
    capk.kubevirt_machine(vm, clean).await.map(drop)
}

#[test]
fn a_drain_that_capk_began_keeps_its_deadline_and_its_cordon_becomes_ours() {
    run(async {
        let s = scenario(json!({"timeouts": {"drain": "1h"}})).await?;
        let capk = Capk::new(&s, s.guest(), Release::Main).await?;
        capk.add(Vm::new("a").not_migratable()).await?;
        s.guest().add_deployment("web", 1).await?;
        s.guest().add_pdb("web", 1).await?;
        s.mark_host(0).await?;
        capk.reconcile("a").await?;
        let begun = capk
            .kubevirt_machine("a", |machine| annotation(machine, CORDONED).is_some())
            .await?;

        capk.fence_off().await?;
        let evacuation = s.reaches("a", "Draining/PodsBlocked").await?;
        assert_eq!(
            deadline(&evacuation)?,
            annotation(&begun, DEADLINE).unwrap().parse()?
        );
        annotations_go(&capk, "a").await?;
        s.guest()
            .delete(kind::PDB, &s.guest().namespace, "web")
            .await?;
        capk.beside(s.reaches("a", "Restarted/Recovered")).await?;
        assert_eq!(s.guest().cordoned().await?, NONE);
        assert_eq!(deleters(&s), ["decant-actuator-infra"]);
        Ok(())
    });
}

#[test]
fn a_migration_that_capk_submitted_keeps_its_deadline_and_is_not_doubled() {
    run(async {
        let s = scenario(json!({"timeouts": {"submission": "1h"}})).await?;
        let capk = Capk::new(&s, s.guest(), Release::Backport).await?;
        capk.add(Vm::new("a").migration(Migration::NEVER_STARTS))
            .await?;
        s.mark_host(0).await?;
        capk.reconcile("a").await?;
        let begun = capk.kubevirt_machine("a", |_| true).await?;

        capk.fence_off().await?;
        let evacuation = s.reaches("a", "Submitted").await?;
        assert_eq!(
            deadline(&evacuation)?,
            annotation(&begun, SUBMITTED).unwrap().parse()?
        );
        annotations_go(&capk, "a").await?;
        let_migrate(&s, "a");
        capk.beside(s.reaches("a", "Migrated/Migrated")).await?;
        assert_eq!(s.journal().migrations.len(), 1);
        Ok(())
    });
}

#[test]
fn a_marker_that_is_draining_expired_unreadable_or_true_means_fallback() {
    run(async {
        let s = scenario(json!({"maxUnavailable": "100%"})).await?;
        let capk = Capk::new(&s, s.guest(), Release::Backport).await?;
        let markers = [
            ("a", "draining"),
            ("b", "2020-01-01T00:00:00Z"),
            ("c", "soon"),
            ("d", "true"),
        ];
        for (vm, marker) in markers {
            capk.add(Vm::new(vm)).await?;
            capk.annotate(vm, SUBMITTED, marker.into()).await?;
        }
        s.mark_host(0).await?;
        capk.fence_off().await?;
        for (vm, _) in markers {
            let evacuation = s.reaches(vm, "Restarted/Recovered").await?;
            assert_eq!(cause(&evacuation), "TakenOver", "{}", evacuation.name());
            annotations_go(&capk, vm).await?;
        }
        assert!(s.journal().migrations.is_empty());
        Ok(())
    });
}

#[test]
fn a_vm_that_capk_was_draining_still_migrates_if_it_can_and_its_node_is_uncordoned() {
    run(async {
        let s = scenario(json!({})).await?;
        let capk = Capk::new(&s, s.guest(), Release::Main).await?;
        capk.add(Vm::new("a")).await?;
        s.guest().add_deployment("web", 1).await?;
        s.guest().add_pdb("web", 1).await?;
        s.mark_host(0).await?;
        capk.reconcile("a").await?;
        assert_eq!(s.guest().cordoned().await?, ["a"]);

        capk.fence_off().await?;
        s.reaches("a", "Migrated/Migrated").await?;
        s.guest().wait_in_service("a").await?;
        annotations_go(&capk, "a").await
    });
}
