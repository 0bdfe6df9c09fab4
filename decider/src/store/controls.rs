//! Pauses and resumes, in one ConfigMap with a key of JSON for each infra cluster.

use std::collections::BTreeMap;

use decant_core::{
    Control, InfraName,
    record::{Order, OrderKind},
};
use decant_runtime::{
    http::Condition,
    k8s::{self, Event, Watch},
};
use futures::{Stream, StreamExt, future::ready};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, api::PostParams};
use serde::Deserialize;
use serde_json::{Map, Value, json};

const NAME: &str = "decant-infras";
/// Each conflict means that another operator's order went through.
const TRIES: usize = 5;

pub type Controls = BTreeMap<InfraName, Control>;

/// Yields all the controls, first when they are known and then with each change.
pub fn watch(
    client: Client,
    namespace: &str,
    condition: Condition,
) -> impl Stream<Item = Controls> + use<> {
    let (mut controls, mut complete) = (Controls::new(), false);
    let events = Watch::of::<ConfigMap>(client, Some(namespace))
        .named(NAME)
        .reporting(condition)
        .stream::<ConfigMap>();
    events.filter_map(move |event| {
        match event {
            Event::Partial(_) => complete = false,
            Event::Complete => complete = true,
            Event::Applied(_, map) => {
                controls = map
                    .data
                    .iter()
                    .flatten()
                    .map(|(infra, json)| (infra.into(), read(json)))
                    .collect()
            }
            Event::Malformed(..) => {}
            Event::Deleted(_) => controls.clear(),
        }
        ready(complete.then(|| controls.clone()))
    })
}

/// An unreadable entry counts as a pause: it may have been one, or a later release's order, and
/// ignoring it would restart VMs against an operator's will.
pub(super) fn read(json: &str) -> Control {
    serde_json::from_str(json).unwrap_or_else(|error| {
        let reason = format!("its entry in the ConfigMap {NAME} cannot be read: {error}");
        let pause = Order {
            action: OrderKind::Pause,
            by: "the decider".to_owned(),
            reason,
            at: jiff::Timestamp::UNIX_EPOCH,
        };
        Control {
            pause: Some(pause),
            resume: None,
        }
    })
}

/// An entry after a pause or a resume. What a later release has put beside those two stays.
pub(super) fn with_order(entry: &str, order: &Order) -> String {
    let mut fields: Map<_, _> = serde_json::from_str(entry).unwrap_or_default();
    // An unreadable resume would make the entry count as a pause for good.
    fields.retain(|key, value| key != "resume" || Order::deserialize(&*value).is_ok());
    fields.remove("pause");
    let key = if order.action == OrderKind::Pause {
        "pause"
    } else {
        "resume"
    };
    fields.insert(key.to_owned(), json!(order));
    Value::Object(fields).to_string()
}

/// Stores a pause or a resume.
pub async fn write(
    client: Client,
    namespace: &str,
    infra: &InfraName,
    order: &Order,
) -> kube::Result<()> {
    let api = Api::<ConfigMap>::namespaced(client, namespace);
    let attempt = async || {
        let found = k8s::call(api.get_opt(NAME)).await?;
        let exists = found.is_some();
        let mut map = found.unwrap_or_default();
        map.metadata.name = Some(NAME.to_owned());
        let json = map
            .data
            .get_or_insert_default()
            .entry(infra.to_string())
            .or_insert_with(|| "{}".to_owned());
        *json = with_order(json, order);
        let params = PostParams::default();
        if exists {
            k8s::call(api.replace(NAME, &params, &map)).await
        } else {
            k8s::call(api.create(&params, &map)).await
        }
    };
    let mut result = attempt().await;
    for _ in 1..TRIES {
        if result.as_ref().err().and_then(k8s::code) == Some(409) {
            result = attempt().await;
        }
    }
    result.map(drop)
}
