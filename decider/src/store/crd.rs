//! The two CustomResourceDefinitions, generated from the core's types.

use std::{fs, path::Path};

use anyhow::{Context, bail};
use decant_core::{
    policy::PolicySpec,
    record::{Spec, Status},
};
use decant_runtime::k8s;
use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{
        CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray,
    },
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{Api, Client, CustomResource, CustomResourceExt, KubeSchema, api::ListParams};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Which VMI is to leave which host.
#[derive(Clone, Debug, CustomResource, KubeSchema, Serialize, Deserialize)]
#[kube(
    group = "decant.dev",
    version = "v1alpha1",
    kind = "Evacuation",
    namespaced
)]
#[kube(status = "Status", shortname = "evac", category = "decant")]
#[kube(doc = "Getting one VMI off one host. The decider creates it and keeps all its state in it.")]
#[kube(printcolumn = r#"{"name": "Host", "type": "string", "jsonPath": ".spec.host"}"#)]
#[kube(printcolumn = r#"{"name": "Guest", "type": "string", "jsonPath": ".spec.guest"}"#)]
#[kube(printcolumn = r#"{"name": "VM", "type": "string", "jsonPath": ".spec.vmi.name"}"#)]
#[kube(printcolumn = r#"{"name": "Phase", "type": "string", "jsonPath": ".status.phase"}"#)]
#[kube(printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.reason"}"#)]
#[kube(printcolumn = r#"{"name": "Deadline", "type": "string", "jsonPath": ".status.deadline"}"#)]
#[kube(
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Infra", "type": "string", "jsonPath": ".spec.infra", "priority": 1}"#
)]
#[kube(
    printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.message", "priority": 1}"#
)]
#[x_kube(validation = Rule::new("self == oldSelf").message("an Evacuation's spec cannot be changed"))]
pub struct EvacuationSpec {
    #[serde(flatten)]
    pub spec: Spec,
}

/// Where several policies match a guest, each field comes from the most specific one that sets it.
#[derive(Clone, Debug, CustomResource, JsonSchema, Serialize, Deserialize)]
#[kube(group = "decant.dev", version = "v1alpha1", kind = "EvacuationPolicy")]
#[kube(status = "PolicyStatus", category = "decant")]
#[kube(doc = "How the nodes of some guests are evacuated.")]
#[kube(printcolumn = r#"{"name": "Guests", "type": "string", "jsonPath": ".spec.guests"}"#)]
#[kube(printcolumn = r#"{"name": "Mode", "type": "string", "jsonPath": ".spec.mode"}"#)]
#[kube(
    printcolumn = r#"{"name": "Valid", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Valid\")].status"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Problems", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Valid\")].message"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
pub struct EvacuationPolicySpec {
    #[serde(flatten)]
    spec: PolicySpec,
}

#[derive(Clone, Debug, Default, JsonSchema, Serialize, Deserialize)]
pub struct PolicyStatus {
    /// Valid says whether every field could be read. While it is false, no VM of the policy's
    /// guests is restarted.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

fn definitions() -> [CustomResourceDefinition; 2] {
    let (mut evacuation, mut policy) = (Evacuation::crd(), EvacuationPolicy::crd());
    for version in &mut evacuation.spec.versions {
        // With a status subresource a record would take two writes to create, and a crash could
        // come between them.
        version.subresources = None;
        let schema = version
            .schema
            .as_mut()
            .and_then(|it| it.open_api_v3_schema.as_mut());
        let parts = schema
            .into_iter()
            .flat_map(|it| &mut it.properties)
            .flatten();
        parts.for_each(|(_, part)| preserve_unknown_fields(part));
    }
    let schemas = policy
        .spec
        .versions
        .iter_mut()
        .filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut());
    for schema in schemas {
        // Every field is optional, and so is the spec.
        schema.required = None;
    }
    [evacuation, policy]
}

/// After a rollback, the API server would otherwise prune what the later release stored, even from
/// what it reads. Every object needs it, since a field with a schema turns pruning on again.
/// Policies stay pruned: people type those, and only so is a misspelt field refused.
fn preserve_unknown_fields(schema: &mut JSONSchemaProps) {
    if let Some(fields) = &mut schema.properties {
        schema.x_kubernetes_preserve_unknown_fields = Some(true);
        fields.values_mut().for_each(preserve_unknown_fields);
    }
    if let Some(JSONSchemaPropsOrArray::Schema(item)) = &mut schema.items {
        preserve_unknown_fields(item);
    }
}

pub fn write_all(dir: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
    for crd in definitions() {
        let path = dir.join(format!("{}.yaml", crd.spec.names.plural));
        // Kubernetes has no unsigned formats, and warns of them.
        let yaml = serde_saphyr::to_string(&crd)?.replace("format: uint", "format: int");
        let yaml = format!("# Generated by `make generate`.\n{yaml}");
        fs::write(&path, yaml).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

/// Fails if the API server says that a CRD is missing. No answer is no failure: the watches retry,
/// and `/readyz` says so.
pub async fn check_installed(client: &Client, namespace: &str) -> anyhow::Result<()> {
    let one = ListParams::default().limit(1);
    let evacuations = Api::<Evacuation>::namespaced(client.clone(), namespace);
    let policies = Api::<EvacuationPolicy>::all(client.clone());
    let limit = std::time::Duration::from_secs(3);
    let (evacuations, policies) = tokio::join!(
        k8s::call_within(limit, evacuations.list_metadata(&one)),
        k8s::call_within(limit, policies.list_metadata(&one)),
    );
    for (name, error) in [
        (Evacuation::crd_name(), evacuations.err()),
        (EvacuationPolicy::crd_name(), policies.err()),
    ] {
        if error.as_ref().and_then(k8s::code) == Some(404) {
            bail!(
                "the CRD {name} is not installed; install the chart, or run: kubectl apply -f deploy/crds"
            );
        }
    }
    Ok(())
}
