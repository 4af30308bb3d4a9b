//! The values that callers see: results, reports, errors and units, with their OpenAPI schemas.

mod backend;
pub mod decoding;
mod entrance;
mod error;
mod guarantee;
mod language;
mod live_usage;
mod names;
mod report;
mod result;
pub mod text;
mod time;
mod units;

pub use backend::BackendName;
pub use entrance::{Entrance, PolicyOption, Vocabulary, policy_advice};
pub use error::{Cause, Code, Error};
pub use guarantee::Guarantee;
pub use language::Language;
pub use live_usage::{LiveUsage, ProcessUsage};
pub use report::{
    Enforcement, Feature, Grants, Held, Isolation, Mechanism, PublishedPort, Strength,
};
pub use result::{
    BlockRun, BlockedHost, Changes, Outcome, RunResult, SetAside, SkippedBlock, TimeoutCause, Usage,
};
pub use time::Time;
pub use units::{Count, Cpus, HumanDuration, Size};
