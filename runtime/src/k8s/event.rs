//! Writes Kubernetes Events. It needs `create` on `events` in the core group, and nothing else.

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use kube::{Api, Client, api::PostParams};

use crate::text;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Normal,
    Warning,
}

#[derive(Clone)]
pub struct Events {
    client: Client,
    component: &'static str,
}

impl Events {
    pub fn new(client: Client, component: &'static str) -> Self {
        Self { client, component }
    }

    /// Makes one attempt and logs a failure: no decision may depend on an Event.
    pub async fn write(
        &self,
        about: ObjectReference,
        severity: Severity,
        reason: &str,
        note: &str,
    ) {
        // Events about cluster-scoped objects, such as Nodes, belong in `default`.
        let namespace = about.namespace.as_deref().unwrap_or("default");
        let api = Api::<Event>::namespaced(self.client.clone(), namespace);
        let now = jiff::Timestamp::now();
        let name: String = about
            .name
            .iter()
            .flat_map(|name| name.chars())
            .take(200)
            .collect();
        let name = format!(
            "{}.{:x}",
            name.trim_end_matches(['-', '.']),
            now.as_nanosecond()
        );
        let event = Event {
            metadata: ObjectMeta {
                name: Some(name),
                ..ObjectMeta::default()
            },
            involved_object: about,
            type_: Some(format!("{severity:?}")),
            reason: Some(text::clean(reason, 128)),
            message: Some(text::line(note)),
            source: Some(EventSource {
                component: Some(self.component.into()),
                host: None,
            }),
            reporting_component: Some(self.component.into()),
            first_timestamp: Some(Time(now)),
            last_timestamp: Some(Time(now)),
            count: Some(1),
            ..Event::default()
        };
        if let Err(error) = super::call(api.create(&PostParams::default(), &event)).await {
            tracing::warn!(
                reason,
                error = super::describe(&error),
                "cannot write an Event"
            );
        }
    }
}
