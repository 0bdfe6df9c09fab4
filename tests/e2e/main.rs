//! Every test that needs an API server. They are one binary so that they can share clusters.

mod api;
mod bad_input;
mod cancel;
mod capk;
mod certificates;
mod cli;
mod deploy;
mod discover;
mod disks;
mod drain;
mod election;
mod faults;
mod fleet;
mod identities;
mod links;
mod marks;
mod migration;
mod preflight;
mod records;
mod restart;
mod role_only;
mod sandbox;
mod stored;
mod support;
mod tenant;
mod watches;
