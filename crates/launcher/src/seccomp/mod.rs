//! The system-call filter. `rules`, `memory` and `listener` fill a `table`, `compile` turns it into BPF, and `filter` installs that.

mod compile;
mod filter;
mod listener;
mod memory;
pub mod rules;
pub mod table;

pub use compile::compile;
pub use filter::{SyscallFilter, is_in_force, program};
pub use memory::bound_buffers;
pub use rules::{FilterOptions, PROBE_ERRNO, base_rules};
