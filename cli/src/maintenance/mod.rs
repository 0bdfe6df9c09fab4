//! `decant maintenance`: starts, shows and steers a roll through some hosts.

pub mod args;
pub mod view;

use std::time::Duration;

use decant_proto::{
    timestamp,
    v1::{
        CancelMaintenanceRequest, ListMaintenancesRequest, ListMaintenancesResponse, Maintenance,
        MaintenanceSpec, PauseMaintenanceRequest, ReleaseHostRequest, StartMaintenanceRequest,
    },
};
use jiff::Timestamp;

use self::args::{Command, Done, Start, Until};
use crate::{
    decider::Decider,
    failure::{Failure, Result, note},
    screen::{Line, Painter, Screen, Tone},
    words,
};

pub const LOOK_EVERY: Duration = Duration::from_millis(500);
/// virt-handler puts it on every host that it has run on.
const KUBEVIRT_HOSTS: &str = "kubevirt.io/schedulable";

pub async fn run(decider: &Decider, screen: &Screen, command: Command) -> Result {
    match command {
        Command::Start(args) => start(decider, screen, args).await,
        Command::Status { name, watch: true } => {
            follow(decider, screen, name.unwrap_or_default()).await
        }
        Command::Status { name, watch: false } => {
            let request = ListMaintenancesRequest {
                name: name.unwrap_or_default(),
            };
            let answer = decider
                .ask(request, async |mut api, r| api.list_maintenances(r).await)
                .await?;
            screen.show("ListMaintenancesResponse", &answer, || {
                view::all(&answer, screen)
            })
        }
        Command::Pause(it) => pause(decider, screen, it.name, true).await,
        Command::Resume(it) => pause(decider, screen, it.name, false).await,
        Command::Done(args) => done(decider, screen, args).await,
        Command::Cancel(it) => {
            let request = CancelMaintenanceRequest {
                name: it.name.unwrap_or_default(),
            };
            let answer = decider
                .order(request, async |mut api, r| api.cancel_maintenance(r).await)
                .await?;
            let what = "is deleted. Its cordons, labels and taints are being removed, and its evacuations called off.";
            screen.show("CancelMaintenanceResponse", &answer, || {
                said(&answer.maintenance, what, screen)
            })
        }
    }
}

async fn start(decider: &Decider, screen: &Screen, args: Start) -> Result {
    let now = Timestamp::now();
    let every_host = args.all.then(|| KUBEVIRT_HOSTS.to_owned());
    let spec = MaintenanceSpec {
        reason: args.reason,
        hosts: args.hosts,
        host_selector: args.selector.or(every_host).unwrap_or_default(),
        infra: args.fleet.infra.unwrap_or_default(),
        max_parallel: args.fleet.max_parallel.unwrap_or_default(),
        not_before: args
            .not_before
            .map(|it| timestamp(it.ahead_of(now, &screen.zone))),
        within: args.within.unwrap_or_default(),
        until_released: args.until == Until::Released,
        paused: args.paused,
    };
    let request = StartMaintenanceRequest {
        name: args.name,
        spec: Some(spec),
    };
    let answer = decider
        .ask(request, async |mut api, r| api.start_maintenance(r).await)
        .await?;
    let Maintenance { name, hosts, .. } = answer.maintenance.clone().unwrap_or_default();
    let what = format!(
        "has {}. Follow it: decant maintenance status {name} --watch",
        words::count(hosts.len(), "host")
    );
    screen.show("StartMaintenanceResponse", &answer, || {
        said(&answer.maintenance, &what, screen)
    })
}

async fn pause(decider: &Decider, screen: &Screen, name: Option<String>, paused: bool) -> Result {
    let request = PauseMaintenanceRequest {
        name: name.unwrap_or_default(),
        paused,
    };
    let answer = decider
        .ask(request, async |mut api, r| api.pause_maintenance(r).await)
        .await?;
    let what = if paused {
        "is paused. No further host starts; those under way go on."
    } else {
        "is resumed."
    };
    screen.show("PauseMaintenanceResponse", &answer, || {
        said(&answer.maintenance, what, screen)
    })
}

async fn done(decider: &Decider, screen: &Screen, args: Done) -> Result {
    let what = format!(
        "has {} {}.",
        if args.skip { "left out" } else { "released" },
        args.host
    );
    let request = ReleaseHostRequest {
        name: args.maintenance.unwrap_or_default(),
        host: args.host,
        reason: args.why.reason,
        skip: args.skip,
    };
    let answer = decider
        .order(request, async |mut api, r| api.release_host(r).await)
        .await?;
    screen.show("ReleaseHostResponse", &answer, || {
        said(&answer.maintenance, &what, screen)
    })
}

fn said(maintenance: &Option<Maintenance>, what: &str, screen: &Screen) -> Vec<Line> {
    let name = maintenance.as_ref().map_or("", |it| &it.name);
    screen.paragraph(
        Line::from("Maintenance ")
            .and(Tone::Bold.of(name))
            .and(format!(" {what}")),
    )
}

pub async fn look(decider: &Decider, name: &str) -> Result<ListMaintenancesResponse> {
    let request = ListMaintenancesRequest {
        name: name.to_owned(),
    };
    decider
        .once(request, async |mut api, r| api.list_maintenances(r).await)
        .await
}

/// A picture that is drawn over on a terminal, and a line for each change in a pipe.
async fn follow(decider: &Decider, screen: &Screen, name: String) -> Result {
    let mut painter = (screen.is_for_people() && screen.height.is_some()).then(Painter::default);
    let (mut last, mut lost) = (ListMaintenancesResponse::default(), None);
    loop {
        let before = last.clone();
        match look(decider, &name).await {
            Ok(answer) => (last, lost) = (answer, None),
            Err(Failure::Unreachable(why)) => {
                if lost.replace(why.clone()).is_none() && painter.is_none() {
                    note(&format!("{why}; trying again"));
                }
            }
            Err(failure) => return Err(failure),
        }
        let is_over = lost.is_none() && last.maintenances.iter().all(|it| it.end_time.is_some());
        let notice = |screen: &Screen| {
            lost.iter()
                .flat_map(|why| screen.paragraph(Tone::Red.of("Reconnecting: ").and(why)))
                .collect()
        };
        match &mut painter {
            Some(painter) => painter.paint(screen, is_over, |screen| {
                view::fitted(notice(screen), &last, screen)
            })?,
            None if last.maintenances == before.maintenances => {}
            None => screen.show("ListMaintenancesResponse", &last, || {
                view::changes(&before, &last, screen)
            })?,
        }
        if is_over {
            return Ok(());
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}
