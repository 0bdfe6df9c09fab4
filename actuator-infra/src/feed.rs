//! The watches, merged into one stream of changes.

use std::{collections::BTreeSet, fmt};

use decant_runtime::{
    http::Readiness,
    k8s::{Event, Gap, Key, Watch},
};
use futures::{StreamExt, future::ready, stream::BoxStream};
use kube::Client;
use serde::de::DeserializeOwned;

use crate::objects::{
    Claim, DataSource, DataVolume, Host, KubeVirt, Migration, Namespace, Pod, Vm, Vmi, Volume,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Vmi,
    Vm,
    Migration,
    Host,
    KubeVirt,
    Claim,
    DataVolume,
    DataSource,
    Volume,
    Pod,
    Namespace,
}

impl Kind {
    pub fn api_version(self) -> &'static str {
        match self {
            Self::Vmi | Self::Vm | Self::Migration | Self::KubeVirt => "kubevirt.io/v1",
            Self::Host | Self::Claim | Self::Volume | Self::Pod | Self::Namespace => "v1",
            Self::DataVolume | Self::DataSource => "cdi.kubevirt.io/v1beta1",
        }
    }

    pub fn plural(self) -> &'static str {
        match self {
            Self::Vmi => "virtualmachineinstances",
            Self::Vm => "virtualmachines",
            Self::Migration => "virtualmachineinstancemigrations",
            Self::Host => "nodes",
            Self::KubeVirt => "kubevirts",
            Self::Claim => "persistentvolumeclaims",
            Self::DataVolume => "datavolumes",
            Self::DataSource => "datasources",
            Self::Volume => "persistentvolumes",
            Self::Pod => "pods",
            Self::Namespace => "namespaces",
        }
    }

    pub fn is_optional(self) -> bool {
        !matches!(self, Self::Vmi | Self::Vm | Self::Migration)
    }

    pub fn is_for_room(self) -> bool {
        matches!(self, Self::Pod | Self::Namespace)
    }

    pub fn is_storage(self) -> bool {
        matches!(
            self,
            Self::Claim | Self::DataVolume | Self::DataSource | Self::Volume
        )
    }
}

/// One watch.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    pub kind: Kind,
    /// `None` for the whole cluster.
    pub namespace: Option<String>,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind.plural())?;
        self.namespace
            .iter()
            .try_for_each(|namespace| write!(f, " in {namespace}"))
    }
}

/// An object as it is now, or `None` once it is gone.
#[derive(Debug)]
pub enum Change {
    Vmi(Key, Option<Box<Vmi>>),
    Vm(Key, Option<Box<Vm>>),
    Migration(Key, Option<Migration>),
    Host(Key, Option<Host>),
    KubeVirt(Option<KubeVirt>),
    Claim(Key, Option<Claim>),
    DataVolume(Key, Option<DataVolume>),
    DataSource(Key, Option<DataSource>),
    Volume(Key, Option<Volume>),
    Pod(Key, Option<Pod>),
    Namespace(Key, Option<Namespace>),
    /// A watch has a gap, or has none any more.
    Source(Source, Option<Gap>),
}

pub type Changes = BoxStream<'static, Change>;

/// Watches `namespaces`, or the whole cluster if there are none. Cluster-wide kinds are tried
/// either way, since a Role may come with a ClusterRole for them.
pub fn start(
    client: &Client,
    namespaces: &[String],
    readiness: &Readiness,
) -> (Vec<Source>, Changes) {
    let mut feeds = Feeds {
        client,
        readiness,
        sources: Vec::new(),
        streams: Vec::new(),
    };
    let mut scopes: BTreeSet<_> = namespaces.iter().map(|name| Some(name.as_str())).collect();
    if scopes.is_empty() {
        scopes.insert(None);
    }
    for scope in scopes {
        feeds.add(Kind::Vmi, scope, Change::Vmi);
        feeds.add(Kind::Vm, scope, Change::Vm);
        feeds.add(Kind::Migration, scope, Change::Migration);
        feeds.add(Kind::Claim, scope, Change::Claim);
        feeds.add(Kind::DataVolume, scope, Change::DataVolume);
        feeds.add(Kind::DataSource, scope, Change::DataSource);
    }
    feeds.add(Kind::Host, None, Change::Host);
    feeds.add(Kind::KubeVirt, None, |_, kubevirt| {
        Change::KubeVirt(kubevirt)
    });
    feeds.add(Kind::Volume, None, Change::Volume);
    feeds.add(Kind::Pod, None, Change::Pod);
    feeds.add(Kind::Namespace, None, Change::Namespace);
    (
        feeds.sources,
        futures::stream::select_all(feeds.streams).boxed(),
    )
}

struct Feeds<'a> {
    client: &'a Client,
    readiness: &'a Readiness,
    sources: Vec<Source>,
    streams: Vec<Changes>,
}

impl Feeds<'_> {
    fn add<T>(&mut self, kind: Kind, namespace: Option<&str>, change: fn(Key, Option<T>) -> Change)
    where
        T: DeserializeOwned + Send + 'static,
    {
        let source = Source {
            kind,
            namespace: namespace.map(str::to_owned),
        };
        let watch = Watch::new(
            self.client.clone(),
            kind.api_version(),
            kind.plural(),
            namespace,
        )
        .reporting(self.readiness.condition(&source.to_string()));
        let watch = match kind {
            // The scheduler's own selector: a pod that has ended holds no room.
            Kind::Pod => watch.fields("status.phase!=Succeeded,status.phase!=Failed"),
            Kind::Namespace => watch.metadata_only(),
            _ => watch,
        };
        let watch = if kind.is_optional() {
            watch.optional()
        } else {
            watch
        };
        self.sources.push(source.clone());
        let changes = watch.stream().filter_map(move |event| {
            ready(match event {
                Event::Applied(key, object) => Some(change(key, Some(object))),
                Event::Deleted(key) => Some(change(key, None)),
                // Its last good state stays: to drop it would tell the decider that it is gone.
                Event::Malformed(..) => None,
                Event::Partial(gap) => Some(Change::Source(source.clone(), Some(gap))),
                Event::Complete => Some(Change::Source(source.clone(), None)),
            })
        });
        self.streams.push(changes.boxed());
    }
}
