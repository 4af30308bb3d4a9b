//! Docker, Podman and nerdctl. Each is driven through its own command, whose streams carry the channel.

mod arguments;
mod backend;
mod client;
mod command;
mod container;
mod disk;
mod owner;
mod record;

pub use backend::reach_engine;
pub(crate) use backend::{ContainerEngine, fetch_with_engine};
