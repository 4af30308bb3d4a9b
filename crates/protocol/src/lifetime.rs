use serde::{Deserialize, Serialize};

/// How long an instance lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lifetime {
    /// The instance ends with its one run.
    OneShot,
    /// The instance goes on, with whatever a run left running.
    Persistent,
}
