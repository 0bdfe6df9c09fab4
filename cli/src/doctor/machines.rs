//! Machines that `replaceFirst` has detached, and that no evacuation is looking after.

use decant_core::record::Status;
use decant_proto::v1::Finding;
use decant_runtime::{
    detached::{DETACHED, Detached},
    k8s,
};
use kube::{
    Client, ResourceExt,
    api::ListParams,
    core::{DynamicObject, ObjectList, Request},
};
use serde_json::{from_value, json};

use super::finding::error;

async fn list(client: &Client, path: String, params: &ListParams) -> Option<Vec<DynamicObject>> {
    let request = Request::new(path).list(params).ok()?;
    let list: ObjectList<_> = k8s::call(client.request(request)).await.ok()?;
    Some(list.items)
}

/// `leads` says whether a decider of the installation in `namespace` is running.
pub async fn check(client: &Client, namespace: &str, leads: bool) -> Vec<Finding> {
    let groups = k8s::call(client.list_api_groups())
        .await
        .map(|it| it.groups)
        .unwrap_or_default();
    let group = groups
        .into_iter()
        .find(|group| group.name == "cluster.x-k8s.io");
    let Some(version) = group.and_then(|group| group.preferred_version) else {
        return Vec::new();
    };
    let path = k8s::path(&version.group_version, "machines", None);
    let machines = list(client, path, &ListParams::default().labels(DETACHED))
        .await
        .unwrap_or_default();
    let mut tended = Vec::new();
    if leads && !machines.is_empty() {
        let path = k8s::path("decant.dev/v1alpha1", "evacuations", Some(namespace));
        let evacuations = list(client, path, &ListParams::default())
            .await
            .unwrap_or_default();
        let statuses = evacuations
            .into_iter()
            .filter_map(|mut it| from_value::<Status>(it.data["status"].take()).ok());
        tended.extend(
            statuses
                .filter(|it| !it.phase.is_final())
                .filter_map(|it| Some(it.detached?.machine_uid)),
        );
    }
    let finding = |machine: DynamicObject| {
        let note: Detached = serde_json::from_str(machine.annotations().get(DETACHED)?).ok()?;
        let is_tended =
            tended.contains(&machine.uid()?) || machine.metadata.deletion_timestamp.is_some();
        let (name, its_namespace) = (machine.name_any(), machine.namespace()?);
        // Whoever may edit the Machine can have written the note.
        let patch = json!({"metadata": note.put_back()})
            .to_string()
            .replace('\'', "\\u0027");
        let machine = format!("machines.cluster.x-k8s.io {name} -n {its_namespace}");
        let fix = format!(
            "If its pool has a Ready successor: `kubectl delete {machine}`. To put it back: `kubectl patch {machine} --type merge -p '{patch}'`"
        );
        let message = "it was detached from its MachineDeployment, and no evacuation is finishing or undoing that";
        (note.by == format!("decant.dev/{namespace}") && !is_tended)
            .then(|| error("machines", &format!("{its_namespace}/{name}"), message, fix))
    };
    machines.into_iter().filter_map(finding).collect()
}
