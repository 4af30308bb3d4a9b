//! Shells that keep their folder, variables and functions from one run to the next.
//!
//! Each run is a new bash, so it has its own streams and limits, and no timeout or `exit` can break the shell. Its
//! script first restores the shell's state, and last writes the new state to a file, which the host reads and keeps.
//! The workload can forge that file, so the gate judges each part of a state before it is restored.

pub(crate) mod run;
mod script;
pub(crate) mod state;
