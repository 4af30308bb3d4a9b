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

pub(crate) use handshake::{Failure, await_greeting, max_tasks, question, random, wanted};
pub(crate) use inside::{hold, relay, serve};
pub(crate) use messages::{Canary, Found, OWN_FOLDER, Wanted};
pub(crate) use own_binary::{OwnBinary, install};
pub(crate) use report::{layout, report};
pub(crate) use staging::Staged;
