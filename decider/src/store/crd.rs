//! The CustomResourceDefinitions, generated from the core's types.

use std::{fs, path::Path};

use anyhow::{Context, bail};
use decant_core::{
    maintenance,
    policy::PolicySpec,
    record::{Spec, Status},
};
use decant_runtime::k8s;
use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{
        CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray, ValidationRule,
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
#[kube(status = "StoredStatus", shortname = "evac", category = "decant")]
#[kube(selectable = ".spec.infra", selectable = ".spec.host")]
#[kube(selectable = ".spec.guest", selectable = ".status.phase")]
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

/// Where the evacuation stands, and all that the decider needs to go on after a crash.
#[derive(Clone, Debug, JsonSchema, Serialize, Deserialize)]
pub struct StoredStatus {
    #[serde(flatten)]
    status: Status,
    /// Finished is true once the phase is final, whatever the outcome.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    conditions: Vec<Condition>,
}

/// Where several policies match a guest, each field comes from the most specific one that sets it.
#[derive(Clone, Debug, CustomResource, JsonSchema, Serialize, Deserialize)]
#[kube(group = "decant.dev", version = "v1alpha1", kind = "EvacuationPolicy")]
#[kube(status = "PolicyStatus", category = "decant")]
#[kube(doc = "How the nodes of some guests are evacuated.")]
#[kube(printcolumn = r#"{"name": "Guests", "type": "string", "jsonPath": ".spec.guests"}"#)]
#[kube(
    printcolumn = r#"{"name": "Covers", "type": "string", "jsonPath": ".status.coverage.summary"}"#
)]
#[kube(printcolumn = r#"{"name": "Mode", "type": "string", "jsonPath": ".spec.mode"}"#)]
#[kube(
    printcolumn = r#"{"name": "Valid", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Valid\")].status"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Problems", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Valid\")].message"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Warning", "type": "string", "jsonPath": ".status.coverage.warnings[0]"}"#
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
    pub coverage: Option<Coverage>,
}

/// Whom the policy matches. It is counted while every infra cluster is in view.
#[derive(Clone, Debug, Default, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Coverage {
    /// How many guests it matches.
    pub guests: usize,
    /// The same in words, which say so if it covers all guests.
    pub summary: String,
    /// What looks like a mistake, such as a pattern that no guest matches.
    pub warnings: Vec<String>,
    /// The installation of Decant that counted.
    pub installation: String,
    pub observed_generation: i64,
}

/// Empties hosts in turn for work that needs them empty, such as a reboot.
#[derive(Clone, Debug, CustomResource, JsonSchema, Serialize, Deserialize)]
#[kube(group = "decant.dev", version = "v1alpha1", kind = "HostMaintenance")]
#[kube(status = "maintenance::Status", shortname = "hm", category = "decant")]
#[kube(doc = "A roll through some hosts. Deleting it undoes its cordons, labels and taints.")]
#[kube(printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".spec.reason"}"#)]
#[kube(printcolumn = r#"{"name": "Done", "type": "string", "jsonPath": ".status.progress"}"#)]
#[kube(
    printcolumn = r#"{"name": "State", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Progressing\")].reason"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Blocked", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Blocked\")].message"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
pub struct HostMaintenanceSpec {
    #[serde(flatten)]
    pub spec: maintenance::Spec,
}

fn maintenance_definition() -> CustomResourceDefinition {
    const FIXED: &str = "the hosts of a maintenance are fixed: delete it and start another";
    let mut crd = HostMaintenance::crd();
    let schemas = crd
        .spec
        .versions
        .iter_mut()
        .filter_map(|it| it.schema.as_mut()?.open_api_v3_schema.as_mut());
    for (name, part) in schemas.flat_map(|it| &mut it.properties).flatten() {
        if name == "status" {
            preserve_unknown_fields(part);
            continue;
        }
        refuse_words_by_rule(part);
        let either = "give either hosts or hostSelector, and do not leave it empty";
        add_rule(
            part,
            "has(self.hosts) != has(self.hostSelector)".to_owned(),
            either.to_owned(),
        );
        let same_kind =
            "has(self.hosts) == has(oldSelf.hosts) && has(self.infra) == has(oldSelf.infra)";
        add_rule(part, same_kind.to_owned(), FIXED.to_owned());
        for (name, field) in part.properties.iter_mut().flatten() {
            if ["hosts", "hostSelector", "infra"].contains(&name.as_str()) {
                add_rule(field, "self == oldSelf".to_owned(), FIXED.to_owned());
            }
        }
    }
    crd
}

pub(super) fn definitions() -> [CustomResourceDefinition; 3] {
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
        if let Some(spec) = schema.properties.as_mut().and_then(|it| it.get_mut("spec")) {
            refuse_words_by_rule(spec);
            // A merge patch, as Helm and kubectl send it, turns `guests: null` into a removal.
            add_rule(
                spec,
                "has(self.guests) || !has(oldSelf.guests)".to_owned(),
                r#"guests has become empty: name a guest, write ["*/*"] for all, or delete the policy"#.to_owned(),
            );
        }
    }
    [evacuation, policy, maintenance_definition()]
}

/// An `enum` lists "null" among its words, and its refusal ends in a line about rules that were
/// not checked. A rule says only what to write.
fn refuse_words_by_rule(schema: &mut JSONSchemaProps) {
    if let Some(words) = schema.enum_.take() {
        let words: Vec<_> = words.iter().filter_map(|word| word.0.as_str()).collect();
        let hint = format!("write {}", words.join(" or "));
        add_rule(schema, format!("self in {words:?}"), hint);
    }
    let fields = schema.properties.iter_mut().flatten();
    fields.for_each(|(_, field)| refuse_words_by_rule(field));
}

fn add_rule(schema: &mut JSONSchemaProps, rule: String, message: String) {
    let rules = schema.x_kubernetes_validations.get_or_insert_default();
    rules.push(ValidationRule {
        rule,
        message: Some(message),
        ..ValidationRule::default()
    });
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
