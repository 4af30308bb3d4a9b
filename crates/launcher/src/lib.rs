//! Builds and verifies a `native` sandbox.

pub use shutfast_jail::{ResolvedGrants, Trail, WORKSPACE, is_shown_to_all};
