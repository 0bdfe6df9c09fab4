//! Between the core and the stored HostMaintenances.

use std::sync::Arc;

use decant_core::{Input, maintenance::Maintenance};
use decant_runtime::k8s;

use super::{Leader, telemetry::maintenance as telemetry};

/// The core writes again as soon as it hears of a failure.
const RETRY_AFTER: std::time::Duration = std::time::Duration::from_secs(2);

impl Leader {
    pub(super) fn write_maintenance(&mut self, maintenance: Maintenance) {
        let (store, term, mailbox) = (
            self.maintenance_store.clone(),
            self.term.clone(),
            self.mailbox.clone(),
        );
        self.tasks.spawn(async move {
            if !term.still_leader() {
                return;
            }
            if let Err(error) = store.write_status(&maintenance).await {
                let Maintenance { name, version, .. } = maintenance;
                tracing::warn!(maintenance = %name, error = k8s::describe(&error), "cannot store it; no host moves on until that works");
                tokio::time::sleep(RETRY_AFTER).await;
                let _ = mailbox.send(|leader| leader.apply(Input::MaintenanceNotWritten(name, version))).await;
            }
        });
    }

    pub(super) fn maintenances_changed(&mut self, all: Option<Vec<Arc<Maintenance>>>) {
        let Some(all) = all else { return };
        let before = self.maintenances.send_replace(all.clone());
        for now in &all {
            let was = before.iter().find(|it| it.uid == now.uid);
            if was.is_none_or(|was| was.version != now.version) {
                telemetry::log(was.map(Arc::as_ref), now);
                if let Some(was) = was {
                    telemetry::export(&self.core, was, now);
                }
            }
        }
        for gone in before
            .iter()
            .filter(|was| all.iter().all(|it| it.uid != was.uid))
        {
            telemetry::export_cancelled(&self.core, gone, self.clock.now());
        }
        self.apply(Input::Maintenances(all));
    }
}
