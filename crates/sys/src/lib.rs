//! All `unsafe` code, as thin safe wrappers.

pub use shutfast_jail::process::share_one_heap;
pub use shutfast_jail::{is_ready, signals, use_built_in_name_service};
