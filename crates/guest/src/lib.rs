//! The first process inside every sandbox, and the protocol that drives it.
//!
//! It has one thread and never blocks on a workload. It enforces nothing: the host keeps the
//! deadlines and limits, and would end the sandbox if the guest stopped answering.

mod family;
mod files;
mod interpreter;
mod job;
mod pace;
mod serve;
mod setting;
mod start;
mod streams;
mod tunnels;
mod warm;

pub use serve::serve;
pub use tunnels::Tunnels;

/// Serves as a container's first process.
pub fn serve_in_container(in_pod: bool) -> std::io::Result<i32> {
    let entered = shutfast_jail::container::enter(&shutfast_protocol::greeting(), in_pod)?;
    Ok(entered.map_or(1, |([input, output], context)| {
        serve::serve_on(input, Some(output), context)
    }))
}
