//! The actuators, and their streams to the decider.
//!
//! A stream keeps its order, so a message is lost only together with all that follow it. Each end
//! finds out in its own time, and until it does an agent goes on with its commands.

pub mod guest;
pub mod infra;

use decant_core::{
    EvacuationId, Input,
    command::{Dispatch, Target},
};

use crate::{
    agenda::{DelayQueue, Ms, NEVER, SECOND, emit},
    check::Method,
    sim::Sim,
};

/// An agent hangs up on a message that is this late.
const STALE_AFTER: Ms = 15 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    Infra(usize),
    Guest(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Stream {
    id: u64,
    pub term: usize,
}

#[derive(Default)]
pub struct Link {
    /// The stream that the agent believes it has.
    pub stream: Option<Stream>,
    /// That stream carries nothing any more.
    cut: bool,
    /// The agent cannot reach the decider before then.
    pub away_until: Ms,
    /// Its view has a gap, during which it makes no calls.
    pub partial: bool,
    /// Its calls to its own API server may fail until then.
    pub flaky_until: Ms,
    /// The latest term that it has heard from.
    term: usize,
    pub up: DelayQueue,
    pub down: DelayQueue,
}

pub enum Event {
    Dial,
    /// The agent finds that the stream has ended.
    HangUp(Stream),
    /// The decider does.
    Left(Stream),
    Up(Stream, Input),
    Down(Stream, Ms, Dispatch),
    /// The gap in its view is over.
    Relisted,
}

impl Sim {
    pub fn peers(&self) -> impl Iterator<Item = Peer> + use<> {
        let infras = (0..self.infras.len()).map(Peer::Infra);
        infras.chain((0..self.guests.len()).map(Peer::Guest))
    }

    pub fn link(&mut self, peer: Peer) -> &mut Link {
        match peer {
            Peer::Infra(infra) => &mut self.infras[infra].link,
            Peer::Guest(guest) => &mut self.guests[guest].link,
        }
    }

    pub fn on_link(&mut self, peer: Peer, event: Event) {
        let now = self.agenda.now;
        let link = self.link(peer);
        let carries = |stream| link.stream == Some(stream) && !link.cut;
        match event {
            Event::Dial => self.dial(peer),
            Event::HangUp(stream) if link.stream == Some(stream) => self.hang_up(peer),
            Event::Left(stream) => self.left(peer, stream),
            Event::Up(stream, input) if carries(stream) => self.input(stream.term, input),
            Event::Down(stream, sent, _) if carries(stream) && now - sent > STALE_AFTER => {
                self.cut(peer, 100);
            }
            Event::Down(stream, _, dispatch) if carries(stream) => match peer {
                Peer::Infra(_) if matches!(dispatch.target, Target::Host(_)) => {
                    self.command_host(dispatch)
                }
                Peer::Infra(_) => self.command_vm(dispatch),
                Peer::Guest(guest) => self.command_node(guest, dispatch),
            },
            Event::Relisted => {
                link.partial = false;
                self.send_snapshot(peer);
            }
            Event::Up(..) | Event::Down(..) => self.agenda.count("message lost"),
            Event::HangUp(_) => {}
        }
    }

    fn dial(&mut self, peer: Peer) {
        let link = self.link(peer);
        let (away_until, latest) = (link.away_until, link.term);
        if link.stream.is_some() || away_until == NEVER {
            return;
        }
        if away_until > self.agenda.now {
            return self.agenda.at(away_until, (peer, Event::Dial));
        }
        let running = (latest..self.terms.len()).filter(|&term| self.terms[term].core.is_some());
        // With no leader, the next one to begin has every agent dial.
        let Some(term) = self.agenda.any(running) else {
            return;
        };
        emit!(self.agenda, "{peer:?} reaches leader {term}");
        let stream = Stream {
            id: self.agenda.serial(),
            term,
        };
        if let Some(old) = self.terms[term].streams.get(&peer) {
            self.left(peer, *old);
        }
        self.terms[term].streams.insert(peer, stream);
        let link = self.link(peer);
        (link.stream, link.cut, link.term) = (Some(stream), false, term);
        (link.up, link.down) = Default::default();
        self.send_snapshot(peer);
    }

    /// Breaks the stream. Each end finds out within `unnoticed`.
    pub fn cut(&mut self, peer: Peer, unnoticed: Ms) {
        self.link(peer).cut = true;
        if let Some(stream) = self.link(peer).stream {
            for event in [Event::HangUp(stream), Event::Left(stream)] {
                self.agenda.after(0..unnoticed, (peer, event));
            }
        }
    }

    pub fn hang_up(&mut self, peer: Peer) {
        emit!(self.agenda, "{peer:?} drops its commands");
        self.link(peer).stream = None;
        match peer {
            Peer::Infra(infra) => self.infras[infra].drop_commands(),
            Peer::Guest(guest) => self.guests[guest].drop_commands(self.agenda.now),
        }
        self.agenda.after(50..3 * SECOND, (peer, Event::Dial));
    }

    fn left(&mut self, peer: Peer, stream: Stream) {
        let streams = &mut self.terms[stream.term].streams;
        if streams.get(&peer) == Some(&stream) {
            streams.remove(&peer);
            self.input(stream.term, self.lost(peer));
        }
    }

    fn lost(&self, peer: Peer) -> Input {
        match peer {
            Peer::Infra(infra) => Input::InfraLost(self.world.infras[infra].name.clone()),
            Peer::Guest(guest) => Input::GuestLost(self.world.guests[guest].id.clone()),
        }
    }

    pub fn open_gap(&mut self, peer: Peer, until: Ms) {
        self.send_up(peer, self.lost(peer));
        self.link(peer).partial = true;
        self.agenda.at(until, (peer, Event::Relisted));
    }

    fn send_snapshot(&mut self, peer: Peer) {
        match peer {
            Peer::Infra(infra) => self.send_infra_snapshot(infra),
            Peer::Guest(guest) => self.send_guest_snapshot(guest),
        }
    }

    fn send_up(&mut self, peer: Peer, input: Input) {
        let link = match peer {
            Peer::Infra(infra) => &mut self.infras[infra].link,
            Peer::Guest(guest) => &mut self.guests[guest].link,
        };
        let (Some(stream), false) = (link.stream, link.partial) else {
            return;
        };
        if self.repeats && self.agenda.percent(10) {
            self.agenda.count("message repeated");
            let again = Event::Up(stream, input.clone());
            link.up.send(&mut self.agenda, (peer, again));
        }
        let event = Event::Up(stream, input);
        link.up.send(&mut self.agenda, (peer, event));
    }

    pub fn send_down(&mut self, term: usize, dispatch: Dispatch) {
        let world = &self.world;
        let to = match &dispatch.target {
            Target::Vm(id) => world.find_vm(id).map(|vm| {
                let infra = world.vms[vm].infra;
                (Peer::Infra(infra), &mut self.infras[infra].link)
            }),
            Target::Node(id, _) => (world.find_guest(id))
                .map(|guest| (Peer::Guest(guest), &mut self.guests[guest].link)),
            Target::Host(id) => world.find_host(id).map(|host| {
                let infra = world.hosts[host].infra;
                (Peer::Infra(infra), &mut self.infras[infra].link)
            }),
            Target::Machine(_) => return self.command_machine(term, dispatch),
        };
        if let Some((peer, link)) = to
            && let Some(&stream) = self.terms[term].streams.get(&peer)
        {
            let copies = 1 + usize::from(self.repeats && self.agenda.percent(10));
            for dispatch in std::iter::repeat_n(dispatch, copies) {
                let event = Event::Down(stream, self.agenda.now, dispatch);
                link.down.send(&mut self.agenda, (peer, event));
            }
        }
    }

    /// Has the checker judge a delete of Decant's that is about to take effect.
    pub fn stopping(&mut self, vm: usize, method: Method, evacuation: &EvacuationId) {
        let (it, now) = (&self.world.vms[vm], self.agenda.now);
        let drained_for = it
            .node
            .as_ref()
            .and_then(|node| self.guests[it.guest].drain_time(node, now));
        self.checker.facts.observe(&self.world, now);
        self.checker
            .stopping(&self.world, (vm, method), evacuation, drained_for, now);
    }

    /// Whether one of the agent's calls to its own API server fails.
    fn call_fails(&mut self, peer: Peer) -> bool {
        self.link(peer).flaky_until > self.agenda.now && self.agenda.percent(40)
    }
}
