//! `decant policy`: the fields in force for a guest, and a check of files that needs no cluster.

mod files;

use decant_core::{
    GuestId,
    policy::{Effective, Policy, review_alone},
};
use decant_proto::v1::{GetEffectivePolicyRequest, GetEffectivePolicyResponse, PolicyField};
use serde_json::json;

use crate::{
    args::{self, Global},
    decider::Decider,
    failure::{Failure, Result},
    screen::{Line, Screen, Table, Tone},
    words,
};

pub async fn run(global: &Global, screen: &Screen, args: args::Policy) -> Result {
    let show = |answer: GetEffectivePolicyResponse| {
        screen.show("GetEffectivePolicyResponse", &answer, || {
            view(&answer, screen)
        })
    };
    if args.file.is_empty() {
        return show(fetch(&Decider::new(global)?, args.guest.unwrap_or_default()).await?);
    }
    let (sources, policies): (Vec<_>, Vec<_>) = files::read(&args.file)?.into_iter().unzip();
    let mut invalid = policies.iter().filter(|it| !it.problems.is_empty());
    let complaint = match args.guest {
        Some(guest) => {
            let guest = guest.parse::<GuestId>();
            let guest = guest.map_err(|error| Failure::Usage(error.to_string()))?;
            show(effective(&policies, &guest))?;
            let cause = |it: &Policy| format!("policy {} is invalid: {}", it.name, it.problems[0]);
            invalid.next().map(cause)
        }
        None => {
            verdicts(&sources, &policies, screen)?;
            let names = words::list(invalid.map(|it| &it.name));
            (!names.is_empty()).then(|| format!("invalid: {names}"))
        }
    };
    complaint.map_or(Ok(()), |complaint| Err(Failure::No(complaint)))
}

async fn fetch(decider: &Decider, guest: String) -> Result<GetEffectivePolicyResponse> {
    let request = GetEffectivePolicyRequest { guest };
    decider
        .ask(request, async |mut api, r| {
            api.get_effective_policy(r).await
        })
        .await
}

/// The `NAMESPACE/NAME` of `--guest`. As a filter, a misspelt name would show that nothing happened.
pub async fn known_guest(decider: &Decider, only: args::OneGuest) -> Result<Option<String>> {
    match only.guest {
        Some(typed) => Ok(Some(fetch(decider, typed).await?.guest)),
        None => Ok(None),
    }
}

/// What a decider with these policies would answer.
fn effective(policies: &[Policy], guest: &GuestId) -> GetEffectivePolicyResponse {
    let Effective {
        policies,
        fields,
        invalid,
    } = Effective::of(policies, guest);
    let fields = fields.into_iter().map(|it| PolicyField {
        path: it.path,
        value: it.value,
        policy: it.policy.unwrap_or_default(),
        overrides: it.overrides,
    });
    GetEffectivePolicyResponse {
        guest: guest.to_string(),
        policies,
        fields: fields.collect(),
        problem: invalid.unwrap_or_default(),
    }
}

fn view(answer: &GetEffectivePolicyResponse, screen: &Screen) -> Vec<Line> {
    let mut lines = screen.paragraph(match words::list(&answer.policies) {
        names if names.is_empty() => format!("No policy matches {}.", answer.guest),
        names => format!("{} is matched by: {names}.", answer.guest),
    });
    if !answer.problem.is_empty() {
        let lead = Tone::Red.of("None of its VMs is restarted: ");
        lines.extend(screen.paragraph(lead.and(&answer.problem)));
    }
    let mut table = Table::new(&[("FIELD", true), ("FROM", true)], "VALUE");
    for field in &answer.fields {
        let from = match field.policy.as_str() {
            "" => Tone::Dim.of("default"),
            name => name.into(),
        };
        let mut value = Line::from(&field.value);
        if !field.overrides.is_empty() {
            let others = words::list(&field.overrides);
            value = value.and(Tone::Dim.of(format!(" (overrides {others})")));
        }
        table.row([(&field.path).into(), from], [value]);
    }
    [lines, vec![Line::default()], table.lines(screen)].concat()
}

fn verdicts(sources: &[String], policies: &[Policy], screen: &Screen) -> Result {
    let all = sources.iter().zip(policies).zip(review_alone(policies));
    if !screen.is_for_people() {
        let all = all.map(|((file, it), warnings)| {
            json!({
                "file": file, "name": it.name, "valid": it.problems.is_empty(),
                "coversAllGuests": it.covers_all(), "problems": it.problems, "warnings": warnings,
            })
        });
        return screen.document(json!({"policies": all.collect::<Vec<_>>()}));
    }
    let mut lines = Vec::new();
    for ((file, policy), warnings) in all {
        let verdict = match (policy.problems.is_empty(), policy.covers_all()) {
            (true, true) => Tone::Green.of("valid").and(", and covers all guests"),
            (true, false) => Tone::Green.of("valid"),
            (false, _) => Tone::Red.of("invalid"),
        };
        let subject = Line::from(format!("{file}: policy {} is ", policy.name));
        lines.extend(screen.paragraph(subject.and(verdict)));
        for problem in &policy.problems {
            lines.extend(screen.hang(Tone::Red.of("  error: "), problem));
        }
        for warning in warnings {
            lines.extend(screen.hang(Tone::Yellow.of("  warning: "), warning));
        }
    }
    screen.print(&lines)
}
