//! What `native` and `landlock` share. Both confine processes that shutfast starts itself, on the host's
//! kernel and with the host's programs, so they have the same limits, environment and form of report.

mod confinement;
mod environment;
mod instance;
mod report;

pub(crate) use confinement::{LimitMechanism, VerifiedConfinement};
pub(crate) use environment::environment;
pub(crate) use instance::{FirstProcess, MeteredInstance};
pub(crate) use report::report;
