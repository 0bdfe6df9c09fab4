//! One run: a storm of faults, a calm, and then an operator who mends whatever is still in the way.

use std::{collections::BTreeMap, sync::Arc};

use decant_core::{Control, InfraName, Input, Settings, maintenance::Maintenance};

use crate::{
    agenda::{Agenda, HOUR, MINUTE, Ms, NEVER, SECOND, emit, span},
    agents::{self, Peer, guest, infra},
    check::{Checker, Rule, Violation},
    coverage::{Coverage, CoveragePoint},
    decider::{self, Term},
    faults::{Aimed, Fault, Retry, Storm},
    store::Store,
    world::{self, Change, World},
};

/// Longer than any window, hold or freeze, and shorter than finished records are kept.
const REST: Ms = 6 * HOUR;
/// Ten times what the busiest run takes. One that takes more is going round in circles.
const MOST_STEPS: u32 = 100_000;
/// An open breaker is closed once a round, and may open again.
const MOST_ROUNDS: usize = 20;

pub struct Sim {
    pub agenda: Agenda,
    pub world: World,
    pub store: Store,
    pub maintenances: Vec<Arc<Maintenance>>,
    pub controls: BTreeMap<InfraName, Control>,
    pub settings: Settings,
    pub terms: Vec<Term>,
    pub infras: Vec<infra::Agent>,
    pub guests: Vec<guest::Agent>,
    pub checker: Checker,
    pub storm: Storm,

    /// Some messages are sent twice, and the core hears the echoes of its writes.
    pub repeats: bool,
    pub store_fails_until: Ms,
    steps: u32,
    /// Every cause of a wait is being taken away for good.
    ending: bool,
    /// When the world or a record last changed.
    changed_at: Ms,
}

/// How a run differs from the plain one that its seed stands for.
#[derive(Clone, Copy, Default)]
pub struct Setup<'a> {
    pub trace: bool,
    /// The fault point to switch on in the product.
    pub inject: Option<&'static str>,
    /// The only kinds of fault to draw from.
    pub faults: Option<&'a [Fault]>,
    /// The rules to check. Empty for all.
    pub rules: &'a [Rule],
}

macro_rules! events {
    ($($name:ident($payload:ty),)*) => {
        pub enum Event {
            $($name($payload),)*
        }

        $(impl From<$payload> for Event {
            fn from(payload: $payload) -> Self {
                Self::$name(payload)
            }
        })*
    };
}

events! {
    World(world::Event),
    Term((usize, decider::Event)),
    Link((Peer, agents::Event)),
    Infra((usize, infra::Event)),
    Guest((usize, guest::Event)),
    Fault(Fault),
    Aimed(Aimed),
    Retry(Retry),
}

pub struct Run {
    pub violation: Option<Violation>,
    pub coverage: Coverage,
    pub trace: Vec<String>,
}

pub fn run(seed: u64, setup: Setup) -> Run {
    decant_guards::fault::inject(setup.inject);
    let mut sim = Sim::new(Agenda::new(seed, setup.trace), setup);
    let violation = sim.play().err();
    for excuse in sim.checker.excuses.used() {
        sim.agenda.coverage.count(CoveragePoint::Excuse(excuse));
    }
    Run {
        violation,
        coverage: sim.agenda.coverage,
        trace: sim.agenda.trace.unwrap_or_default(),
    }
}

impl Sim {
    fn new(mut agenda: Agenda, setup: Setup) -> Self {
        let faultless = setup.faults.is_none() && agenda.percent(10);
        let mut world = World::random(&mut agenda, faultless);
        for guest in &world.guests {
            emit!(agenda, "{} has {:?}", guest.id, guest.terms);
        }
        if faultless {
            emit!(agenda, "nothing will go wrong");
        } else if agenda.percent(25) {
            emit!(agenda, "the first host is being drained already");
            world.drain(0, &mut agenda);
            for vm in 0..world.vms.len() {
                let it = &world.vms[vm];
                let on_it = it.vmi.iter().any(|vmi| vmi.host == Some(0));
                if on_it && it.machine.is_some() && agenda.percent(70) {
                    world.begin_capk_eviction(vm, &mut agenda);
                }
            }
            world.hosts[0].cordoned = agenda.percent(80);
        } else {
            let rolls = setup.faults.map_or_else(
                || agenda.percent(15),
                |it| it.contains(&Fault::MaintenanceStarted),
            );
            agenda.after(
                0..10 * SECOND,
                if rolls {
                    Fault::MaintenanceStarted
                } else {
                    Fault::HostDrained
                },
            );
        }
        agenda.at(100, (0, decider::Event::Begin));
        let settings = Settings {
            agent_grace: span(agenda.pick(&[5 * SECOND, 30 * SECOND])),
            retention: span(agenda.pick(&[10 * MINUTE, 7 * 24 * HOUR])),
            breaker_failures: agenda.pick(&[2, 10]),
            breaker_namespaces: agenda.pick(&[1, 2]),
            resurvey: span(5 * MINUTE),
            ..Settings::default()
        };
        let infras = (0..world.infras.len()).map(|infra| infra::Agent::new(&world, infra));
        let guests = (0..world.guests.len()).map(|guest| guest::Agent::new(&world, guest));
        let (mut infras, guests): (Vec<_>, _) = (infras.collect(), guests.collect());
        let storm = if faultless {
            Storm::default()
        } else {
            Storm::random(&mut agenda, setup.faults)
        };
        let mut from_the_start = |fault| {
            let strikes = storm.has(fault) && agenda.percent(25);
            if strikes { storm.until } else { 0 }
        };
        let store_fails_until = from_the_start(Fault::StoreFails);
        infras[0].link.flaky_until = from_the_start(Fault::CallsFail);
        let mut checker = Checker::new(settings.clone(), setup.rules, &world);
        if store_fails_until > 0 || infras[0].link.flaky_until > 0 {
            checker.disturbed();
        }
        Self {
            infras,
            guests,
            store: Store::default(),
            maintenances: Vec::new(),
            controls: BTreeMap::new(),
            terms: Vec::new(),
            checker,
            storm,
            repeats: agenda.percent(30),
            store_fails_until,
            steps: 0,
            ending: false,
            changed_at: 0,
            settings,
            agenda,
            world,
        }
    }

    fn play(&mut self) -> Result<(), Violation> {
        if self.world.faultless {
            self.run_until_quiet(5 * SECOND)?;
            let plan = self.plan_and_drain();
            self.rest(REST)?;
            self.checker.planned(&self.world, &plan);
        }
        self.rest(REST)?;
        for _ in 0..MOST_ROUNDS {
            emit!(self.agenda, "an operator mends what is in the way");
            self.mend();
            let released = self.mend_maintenances();
            self.rest(REST)?;
            let core = self.leader().and_then(|it| self.terms[it].core.as_ref());
            let mut infras = self.world.infras.iter();
            if !released
                && !core.is_some_and(|core| infras.any(|infra| core.breaker_is_open(&infra.name)))
            {
                break;
            }
        }
        self.ending = true;
        if !self.maintenances.is_empty() {
            emit!(self.agenda, "every maintenance is deleted");
            self.delete_maintenances();
        }
        emit!(self.agenda, "every host is uncordoned");
        for host in 0..self.world.hosts.len() {
            self.world.hosts[host].draining = false;
            let it = &self.world.hosts[host];
            if it.cordoned && !it.mark.iter().any(|it| it.cordoned) {
                self.world.uncordon(host, &mut self.agenda);
            }
        }
        self.rest(REST)?;
        self.cancel_the_rest();
        self.rest(NEVER)?;
        self.checker.all_over(&self.world, &self.store);
        self.checker.verdict()
    }

    /// Runs until nothing is due for `quiet`.
    fn run_until_quiet(&mut self, quiet: Ms) -> Result<(), Violation> {
        self.changed_at = self.agenda.now;
        self.publish();
        while let Some(time) = self.agenda.next_time()
            && time - self.agenda.now < quiet
            && !self.asks_for_room_in_vain()
            && !self.only_surveys(time)
        {
            self.check_if_calm(time - 1);
            self.checker.verdict()?;
            self.step();
            self.steps += 1;
            if self.steps > MOST_STEPS {
                return Err(Violation::new(Rule::Ends, "it never comes to rest".into()));
            }
        }
        Ok(())
    }

    /// The same, and then has the checker look at what is left.
    fn rest(&mut self, quiet: Ms) -> Result<(), Violation> {
        self.run_until_quiet(quiet)?;
        if self.asks_for_room_in_vain() {
            return Ok(());
        }
        if self
            .agenda
            .next_time()
            .is_none_or(|next| next > self.agenda.now + HOUR)
        {
            self.agenda.now += HOUR;
            self.check_if_calm(self.agenda.now);
        }
        let served = self
            .guests
            .iter()
            .map(|it| it.link.stream.is_some() && it.lie.is_none());
        let served: Vec<_> = served.collect();
        self.checker.hosts_at_rest(&self.world);
        self.checker.at_rest(&self.world, &self.store, &served);
        self.checker.verdict()
    }

    /// A host that is blocked is surveyed again for ever, so a run with one rests when nothing else
    /// has happened for longer than any window, hold or freeze.
    fn only_surveys(&self, next: Ms) -> bool {
        next - self.changed_at > 2 * HOUR && self.maintenances.iter().any(|it| it.is_blocked())
    }

    /// Where room is unchecked, only a new VMIM can ask for it, and that goes on until there is some.
    fn asks_for_room_in_vain(&self) -> bool {
        let world = &self.world;
        let mut records = self
            .store
            .records()
            .filter(|it| it.status.attempts.ended > 30);
        !self.ending
            && records.any(|record| {
                let vm = world.find_vm(&record.spec.vm()).map(|vm| &world.vms[vm]);
                let asks =
                    record.is_active() && record.status.attempts.lacked_room && record.status.alert;
                asks && vm.is_some_and(|vm| {
                    vm.host().is_some_and(|host| world.hosts[host].cordoned)
                        && !world.places(&[]).fit(world, vm)
                })
            })
    }

    fn step(&mut self) {
        match self.agenda.pop() {
            Some(Event::World(event)) => self.world.handle(event, &mut self.agenda),
            Some(Event::Term((term, event))) => self.on_term(term, event),
            Some(Event::Link((peer, event))) => self.on_link(peer, event),
            Some(Event::Infra((infra, event))) => self.on_infra(infra, event),
            Some(Event::Guest((guest, event))) => self.on_guest(guest, event),
            Some(Event::Fault(fault)) => self.strike(fault),
            Some(Event::Aimed(Aimed(fault, vm))) => self.strike_at(fault, vm),
            Some(Event::Retry(retry)) => self.retry_order(retry),
            None => {}
        }
        self.publish();
        if let Some(fault) = self.storm.between_steps(&mut self.agenda) {
            self.strike(fault);
            self.publish();
        }
    }

    /// Gives what has changed to the watches.
    fn publish(&mut self) {
        if !self.world.changes.is_empty() || !self.store.changes.is_empty() {
            self.changed_at = self.agenda.now;
        }
        if !self.world.changes.is_empty() {
            self.world.derive(&mut self.agenda);
            self.checker.facts.observe(&self.world, self.agenda.now);
        }
        for change in std::mem::take(&mut self.world.changes) {
            match change {
                Change::Node(guest, name) => self.watch_node(guest, name),
                Change::Machine(vm) => {
                    let it = &self.world.vms[vm];
                    if let Some(id) = it.machine_id.clone() {
                        let input = Input::Machine(id, self.world.show_machine(vm));
                        self.broadcast(1, || decider::Event::Input(input.clone()));
                    }
                }

                Change::Pools(guest) => {
                    for input in self.pools(guest) {
                        self.broadcast(1, || decider::Event::Input(input.clone()));
                    }
                }
                _ => self.watch_infra(&change),
            }
        }
        for change in std::mem::take(&mut self.store.changes) {
            self.broadcast(0, || decider::Event::Watched(change.clone()));
        }
    }
}
