//! Watches KubevirtMachines, and Machines in the newest version that the cluster serves.

use decant_runtime::k8s::{Event, Gap, Key, Watch};
use futures::{StreamExt, stream::BoxStream};
use kube::Client;

use super::objects::{KubevirtMachine, Machine};

pub const CAPK_VERSION: &str = "infrastructure.cluster.x-k8s.io/v1alpha1";
pub const KUBEVIRT_MACHINES: &str = "kubevirtmachines";
pub const MACHINES: &str = "machines";
const V1BETA1: &str = "cluster.x-k8s.io/v1beta1";
const V1BETA2: &str = "cluster.x-k8s.io/v1beta2";

#[expect(
    clippy::large_enum_variant,
    reason = "each is handled at once, and none is queued"
)]
pub enum Change {
    /// An object as it is now, or `None` once it is gone.
    Machine(Key, Option<Machine>),
    KubevirtMachine(Key, Option<KubevirtMachine>),
    /// The [`Watches::gaps`] have changed.
    Coverage {
        /// Machines are being listed by another watch, which knows nothing of the earlier ones.
        other_version: bool,
    },
}

pub struct Watches {
    client: Client,
    kubevirt_machines: BoxStream<'static, Event<KubevirtMachine>>,
    v1beta2: BoxStream<'static, Event<Machine>>,
    /// Runs only while v1beta2 is not served.
    v1beta1: Option<BoxStream<'static, Event<Machine>>>,
    /// The event of v1beta2 that ended the other watch.
    held: Option<Event<Machine>>,
    machines_gap: Option<Gap>,
    kubevirt_machines_gap: Option<Gap>,
}

fn machines(client: &Client, api_version: &str) -> BoxStream<'static, Event<Machine>> {
    Watch::new(client.clone(), api_version, MACHINES, None)
        .optional()
        .stream()
}

impl Watches {
    pub fn new(client: Client) -> Self {
        let kubevirt_machines = Watch::new(client.clone(), CAPK_VERSION, KUBEVIRT_MACHINES, None);
        Self {
            // Its spec holds a whole VM template.
            kubevirt_machines: kubevirt_machines.metadata_only().optional().stream(),
            v1beta2: machines(&client, V1BETA2),
            v1beta1: None,
            held: None,
            machines_gap: Some(Gap::Listing),
            kubevirt_machines_gap: Some(Gap::Listing),
            client,
        }
    }

    /// The API version of Machines, once they have been listed.
    pub fn served(&self) -> Option<&'static str> {
        let version = if self.v1beta1.is_some() {
            V1BETA1
        } else {
            V1BETA2
        };
        self.machines_gap.is_none().then_some(version)
    }

    pub fn gaps(&self) -> impl Iterator<Item = (&'static str, &Gap)> {
        [
            (MACHINES, &self.machines_gap),
            (KUBEVIRT_MACHINES, &self.kubevirt_machines_gap),
        ]
        .into_iter()
        .filter_map(|(kind, gap)| Some((kind, gap.as_ref()?)))
    }

    /// Cancel safe.
    pub async fn next(&mut self) -> Change {
        loop {
            let change = match self.held.take() {
                Some(event) => convert(event, &mut self.machines_gap, Change::Machine),
                None => self.listen().await,
            };
            if let Some(change) = change {
                return change;
            }
        }
    }

    async fn listen(&mut self) -> Option<Change> {
        let older = async { self.v1beta1.as_mut()?.next().await };
        let event = tokio::select! {
            Some(event) = self.kubevirt_machines.next() => {
                return convert(event, &mut self.kubevirt_machines_gap, Change::KubevirtMachine);
            }
            Some(event) = older => return convert(event, &mut self.machines_gap, Change::Machine),
            event = self.v1beta2.next() => event?,
        };
        match event {
            Event::Partial(Gap::NotInstalled) if self.v1beta1.is_some() => return None,
            Event::Partial(Gap::NotInstalled) => {
                self.v1beta1 = Some(machines(&self.client, V1BETA1))
            }
            _ if self.v1beta1.is_none() => {
                return convert(event, &mut self.machines_gap, Change::Machine);
            }
            // A failure says nothing about which version is served.
            Event::Partial(_) => return None,
            _ => (self.v1beta1, self.held) = (None, Some(event)),
        }
        self.machines_gap = Some(Gap::Listing);
        Some(Change::Coverage {
            other_version: true,
        })
    }
}

fn convert<T>(
    event: Event<T>,
    gap: &mut Option<Gap>,
    change: fn(Key, Option<T>) -> Change,
) -> Option<Change> {
    match event {
        Event::Applied(key, object) => return Some(change(key, Some(object))),
        Event::Deleted(key) => return Some(change(key, None)),
        // Its last good state stays, and every write has a precondition.
        Event::Malformed(..) => return None,
        Event::Partial(cause) => *gap = Some(cause),
        Event::Complete => *gap = None,
    }
    Some(Change::Coverage {
        other_version: false,
    })
}
