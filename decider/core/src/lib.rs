//! The decider's decisions, as a synchronous function of what it is told.
