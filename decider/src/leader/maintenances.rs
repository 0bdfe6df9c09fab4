//! Between the core and the stored HostMaintenances.

use std::sync::Arc;

use decant_core::{Input, maintenance::Maintenance};
use decant_runtime::{k8s, text};

use super::Leader;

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
                log(was.map(Arc::as_ref), now);
            }
        }
        self.apply(Input::Maintenances(all));
    }
}

fn log(was: Option<&Maintenance>, now: &Maintenance) {
    let maintenance = &now.name;
    if let Some(why) = &now.unreadable {
        return tracing::warn!(%maintenance, why = text::line(why), "it is left alone, together with its hosts");
    }
    for host in &now.status.hosts {
        let earlier = was.and_then(|it| it.status.host(&host.name));
        let (name, phase, reason, message) = (&host.name, host.phase, &host.reason, &host.message);
        match earlier.map(|it| (it.phase, it.alert)) {
            Some((_, false)) if host.alert => {
                tracing::warn!(%maintenance, host = %name, %phase, reason, "{message}")
            }
            Some((before, _)) if before != phase => {
                tracing::info!(%maintenance, host = %name, %phase, reason, "{message}")
            }
            _ => {}
        }
    }
}
