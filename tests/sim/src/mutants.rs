//! Shows that the checker can fail: breaks each guard of the core in turn, in a copy of its source.
//!
//! The copy holds every mutation, each behind a test of `DECANT_MUTANT`, so it is built only once.

use std::{
    env, fs, io,
    path::Path,
    process::{Command, Output},
};

use clap::ValueEnum;

use crate::check::Rule::{self, *};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const CORE: &str = "decider/core/src";
/// A guard whose loss these runs do not show counts as missed.
const MOST_RUNS: &str = "3000";
const SWITCH: &str = r#"
fn mutant(number: usize) -> bool {
    static CHOSEN: std::sync::LazyLock<Option<usize>> =
        std::sync::LazyLock::new(|| std::env::var("DECANT_MUTANT").ok()?.parse().ok());
    *CHOSEN == Some(number)
}
"#;

/// The rule that must be found broken, the fault, a file, an expression in it and its mutation.
type Mutant = (Rule, &'static str, &'static str, &'static str, &'static str);

#[rustfmt::skip]
const MUTANTS: &[Mutant] = &[
    (MigrateFirst, "a migration gets no window", "step/migrate.rs",
        "deadline.is_some_and(|deadline| !self.clock.passed(deadline))", "false"),
    (Deadlines, "commands do not wait for the store", "desire/mod.rs",
        "wish(&entry.base)", "wish(entry.latest())"),
    (Deadlines, "a drain's deadline moves", "step/drain.rs",
        "self.deadline_or_fresh(self.rules.drain)",
        "{ self.set_deadline(None); self.deadline_or_fresh(self.rules.drain) }"),
    (OneWay, "a late success does not count", "step/mod.rs",
        "self.has_left(vmi)", "self.has_left(vmi) && self.record.status.fallback.is_none()"),
    (OneWay, "an unreadable deadline never passes", "step/migrate.rs",
        "deadline.is_some_and(|deadline| !self.clock.passed(deadline))",
        "deadline.is_none_or(|deadline| !self.clock.passed(deadline))"),
    (Delete, "any report counts as drained", "step/drain.rs",
        "report.outcome == Outcome::Done", "true"),
    (Delete, "Hold is taken for Force", "step/drain.rs",
        "self.core.forces(&self.record)", "true"),
    (Delete, "a VMI without a VM is deleted", "step/scene.rs",
        "vm.owner == Owner::None", "false"),
    (Identity, "a node is found by a host's name", "matching.rs",
        "name.as_str() == &*id.name", "name.as_str().starts_with(\"host-\")"),
    (Identity, "the first of several matches is taken", "matching.rs",
        "Match::Several(best.iter().map(|(_, name, _)| *name).collect())",
        "Match::One(best[0].1, best[0].2)"),
    (Undo, "a cordon is lifted before the new boot", "desire/node.rs",
        "node.ready && node.boot_id != cordon.boot_id", "true"),
    (Undo, "a cordon is never lifted", "desire/node.rs",
        "self.may_lift(id, guest, (name, node), cordon, owner, clock)", "false"),
    (Undo, "a VMIM is not withdrawn", "desire/vm.rs",
        "!own.withdrawn", "false"),
    (Undo, "remediation stays off", "desire/machine.rs",
        "machine.remediation == Remediation::SkippedByUs", "false"),
    (Budget, "slots in use are not counted", "budget.rs",
        "ours_down.len()", "0"),
    (Budget, "the quorum is not kept", "budget.rs",
        "members >= 3 && up <= members / 2", "false"),
    (Budget, "a slot is freed before the node is back", "step/restart.rs",
        "self.restarted(vm)", "Return::Unverified"),
    (Restraint, "a write that may still land holds no migration slot", "ledger.rs",
        "self.doubts.iter()", "self.doubts[..0].iter()"),
    (Tenants, "a label reaches into another namespace", "policy/mod.rs",
        "vm.namespace == guest.namespace", "true"),
    (Tenants, "a hold outlasts maxHold", "step/wait.rs",
        "rules.max_hold", "rules.max_hold * 10"),
    (Isolation, "a guest's drain keeps a migration slot from the others", "engine/settle.rs",
        "record.status.phase.is_migration()",
        "record.is_active() && record.status.phase != Phase::Queued"),
    (Reasons, "nothing alerts", "step/mod.rs",
        "(wait.reason, wait.message, wait.alert)", "(wait.reason, wait.message, false)"),
    (PartialView, "an infra cluster's snapshot is not awaited", "step/mod.rs",
        "!infra.synced", "false"),
    (PartialView, "a guest's snapshot is not awaited", "step/scene.rs",
        "self.clock.passed(until)", "true"),
    (Restraint, "a host's migration slots are not counted", "pacing.rs",
        "self.busy_by_host.count(host) >= limits.per_host", "false"),
    (Restraint, "an uncordon calls nothing off", "step/ending.rs",
        "status.host_cordoned && self.host_cordoned() == Some(false)", "false"),
    (Restraint, "the breaker stops nothing", "step/wait.rs",
        "self.core.breaker_stops(&self.record)", "false"),
    (Restraint, "Observe acts", "engine/query.rs",
        "rules.mode == Mode::Observe", "false"),
    (Ends, "a deleted VM is not started again", "desire/vm.rs",
        "restart.new_vmi.is_none()", "vm.vmi.is_some()"),
];

/// Prints a line for each mutant, and returns whether all were caught.
pub fn hunt() -> io::Result<bool> {
    let folder = env::current_exe()?.with_file_name("mutants");
    let tree = folder.join("tree");
    copy_and_mutate(&tree)?;
    let built = Command::new(env!("CARGO"))
        .args(["build", "--quiet", "--package=decant-sim"])
        .current_dir(&tree)
        .env("CARGO_TARGET_DIR", &folder)
        .status()?;
    fs::remove_dir_all(&tree)?;
    if !built.success() {
        return Err(io::Error::other("the mutated core does not build"));
    }
    let mut all_caught = true;
    for (number, (rule, fault, ..)) in MUTANTS.iter().enumerate() {
        let name = rule.to_possible_value().unwrap_or_default();
        let Output { stdout, .. } = Command::new(folder.join("debug/decant-sim"))
            .args(["--runs", MOST_RUNS, "--until", name.get_name()])
            .env("DECANT_MUTANT", number.to_string())
            .output()?;
        let text = String::from_utf8_lossy(&stdout);
        let mut from_heading = text
            .lines()
            .skip_while(|it| !it.ends_with(&format!(": {rule}")));
        let first = from_heading.nth(1);
        all_caught &= first.is_some();
        println!("{rule}: {fault}\n{}", first.unwrap_or("  MISSED"));
    }
    Ok(all_caught)
}

fn copy_and_mutate(tree: &Path) -> io::Result<()> {
    let root = Path::new(ROOT);
    if tree.exists() {
        fs::remove_dir_all(tree)?;
    }
    for path in ["decider/core", "tests/sim", "Cargo.lock"] {
        copy(&root.join(path), &tree.join(path))?;
    }
    let manifest = fs::read_to_string(root.join("Cargo.toml"))?;
    let members = "members = [\"decider/core\", \"tests/sim\"]\nexclude = [";
    fs::write(
        tree.join("Cargo.toml"),
        manifest.replacen("members = [", members, 1),
    )?;

    for (number, (_, _, file, old, new)) in MUTANTS.iter().enumerate() {
        let path = tree.join(CORE).join(file);
        let mut text = fs::read_to_string(&path)?;
        // An earlier mutant of the same expression has left it last.
        let missing = || io::Error::other(format!("{file} no longer holds `{old}`"));
        let at = text.rfind(old).ok_or_else(missing)?;
        let either = format!("(if crate::mutant({number}) {{ {new} }} else {{ {old} }})");
        text.replace_range(at..at + old.len(), &either);
        fs::write(path, text)?;
    }
    let lib = tree.join(CORE).join("lib.rs");
    let text = fs::read_to_string(&lib)?;
    fs::write(lib, format!("#![allow(unused_parens)]\n{text}{SWITCH}"))
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    if from.is_file() {
        return fs::copy(from, to).map(drop);
    }
    fs::create_dir_all(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let name = entry?.file_name();
        copy(&from.join(&name), &to.join(&name))
    })
}

#[test]
fn every_mutant_fits_one_place_in_the_core_and_every_rule_has_one() {
    for (_, fault, file, old, _) in MUTANTS {
        let text = fs::read_to_string(Path::new(ROOT).join(CORE).join(file)).unwrap();
        assert_eq!(text.matches(old).count(), 1, "{fault}: `{old}` in {file}");
    }
    for rule in Rule::value_variants() {
        assert!(MUTANTS.iter().any(|mutant| mutant.0 == *rule), "{rule}");
    }
}
