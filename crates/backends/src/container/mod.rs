//! What the container engines and Kubernetes share: a guest in a container that something else made.
//!
//! An engine's or a cluster's word is not enough. The host sends the guest a plan (`handshake`). The guest
//! reads its confinement from `inside`, adds what they cannot give, and answers. The host builds the
//! `report` from that answer.

mod handshake;
mod inside;
mod messages;
mod own_binary;
mod report;
mod staging;

pub(crate) use handshake::{
    HandshakeError, await_greeting, base_plan, exchange_plan, max_tasks, random,
};
pub(crate) use inside::{hold, relay, serve};
pub(crate) use messages::{Canary, ContainerPlan, ContainerReadback, OWN_FOLDER};
pub(crate) use own_binary::{OwnBinary, install};
pub(crate) use report::{layout, report};
pub(crate) use staging::Staged;
