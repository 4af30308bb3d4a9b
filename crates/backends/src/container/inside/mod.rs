//! The code that runs in the container, before any workload.

mod limits;
mod mounts;
mod network;
mod relay;
mod setup;

pub(crate) use relay::{hold, relay};
pub(crate) use setup::serve;
