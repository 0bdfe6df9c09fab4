//! The commands that change something: `cancel`, `force`, `release`, `pause` and `resume`.

use std::io::{self, IsTerminal};

use decant_proto::v1::{
    CancelRequest, Evacuation, ForceRequest, PauseRequest, Phase, ReleaseRequest, ResumeRequest,
};

use crate::{
    args::{Force, InfraOrder, VmOrder},
    decider::Decider,
    explain,
    failure::{Failure, Result},
    screen::{Line, Screen, Tone},
    words,
};

pub async fn cancel(decider: &Decider, screen: &Screen, order: VmOrder) -> Result {
    let request = CancelRequest {
        target: order.vm,
        reason: order.why.reason,
    };
    let answer = decider
        .order(request, async |mut api, r| api.cancel(r).await)
        .await?;
    let note = "A drain that is still running marks the VM again: stop it, and uncordon the host.";
    screen.show("CancelResponse", &answer, || {
        [
            stored("Cancel", &answer.evacuation, screen),
            screen.paragraph(note),
        ]
        .concat()
    })
}

pub async fn release(decider: &Decider, screen: &Screen, order: VmOrder) -> Result {
    let request = ReleaseRequest {
        target: order.vm,
        reason: order.why.reason,
    };
    let answer = decider
        .order(request, async |mut api, r| api.release(r).await)
        .await?;
    screen.show("ReleaseResponse", &answer, || {
        stored("Release", &answer.evacuation, screen)
    })
}

pub async fn force(decider: &Decider, screen: &Screen, order: Force) -> Result {
    let Force {
        vm: mut target,
        reason,
        skip_drain,
        yes,
    } = order;
    if !yes {
        let evacuation = explain::fetch(decider, target)
            .await?
            .evacuation
            .unwrap_or_default();
        // The decider refuses one that has ended, in its own words.
        if !words::has_ended(&evacuation) {
            confirm(&evacuation, skip_drain, screen)?;
        }
        // By name, so that the answer cannot apply to a later evacuation of the same VM.
        target = evacuation.name.clone();
        let latest = explain::fetch(decider, target.clone())
            .await?
            .evacuation
            .unwrap_or_default();
        if deletes_at_once(&latest, skip_drain) && !deletes_at_once(&evacuation, skip_drain) {
            return Err(Failure::Error("its drain has begun meanwhile, so a force would now delete the VMI at once; nothing was changed".into()));
        }
    }
    let request = ForceRequest {
        target,
        reason,
        skip_drain,
    };
    let answer = decider
        .order(request, async |mut api, r| api.force(r).await)
        .await?;
    screen.show("ForceResponse", &answer, || {
        stored("Force", &answer.evacuation, screen)
    })
}

fn deletes_at_once(evacuation: &Evacuation, skip_drain: bool) -> bool {
    skip_drain || matches!(evacuation.phase(), Phase::Draining | Phase::Restarting)
}

fn confirm(e: &Evacuation, skip_drain: bool, screen: &Screen) -> Result {
    if !io::stdin().is_terminal() {
        return Err(Failure::Usage(
            "force asks first, and there is no terminal to ask on; pass --yes".into(),
        ));
    }
    let effect = match deletes_at_once(e, skip_drain) {
        true => "Forcing deletes the VMI now, with every pod that is still on its node.",
        false => "Forcing drains its node now and then deletes the VMI.",
    };
    let state = Line::from(format!("{} of guest {} is ", words::vm(&e.vm), e.guest));
    let risk = " It overrides budget, quorum, schedules and holds, and goes on even if nothing would bring the VM back.";
    let question = [
        screen.paragraph(state.and(words::phase(e.phase())).and(": ").and(&e.message)),
        screen.paragraph(Tone::Red.of(effect).and(risk)),
    ];
    for line in question.concat() {
        eprintln!("{}", line.render(screen.colour));
    }
    eprint!("Force it? [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::Error("not confirmed; nothing was changed".into())),
    }
}

pub async fn pause(decider: &Decider, screen: &Screen, order: InfraOrder) -> Result {
    let request = PauseRequest {
        infra: order.infra.unwrap_or_default(),
        reason: order.why.reason,
    };
    let answer = decider
        .order(request, async |mut api, r| api.pause(r).await)
        .await?;
    let text = format!(
        "Paused {0}: no migration, drain or restart starts there until `decant resume {0}`.",
        answer.infra
    );
    screen.show("PauseResponse", &answer, || screen.paragraph(text))
}

pub async fn resume(decider: &Decider, screen: &Screen, order: InfraOrder) -> Result {
    let request = ResumeRequest {
        infra: order.infra.unwrap_or_default(),
        reason: order.why.reason,
    };
    let answer = decider
        .order(request, async |mut api, r| api.resume(r).await)
        .await?;
    screen.show("ResumeResponse", &answer, || {
        screen.paragraph(format!("Resumed {}.", answer.infra))
    })
}

fn stored(action: &str, evacuation: &Option<Evacuation>, screen: &Screen) -> Vec<Line> {
    let lines = evacuation.iter().flat_map(|e| {
        let lead = Line::from(format!(
            "{action} is stored for {}, which is now ",
            words::vm(&e.vm)
        ));
        screen.paragraph(lead.and(words::phase(e.phase())).and(": ").and(&e.message))
    });
    lines.collect()
}
