//! The commands with which back ends start shutfast's own binary. Users never type them.

use std::ffi::OsStr;
use std::io;

use shutfast_launcher::LAUNCHER_COMMAND;

use crate::{container, host, landlock, native, pause};

/// The first arguments with which shutfast starts itself inside a container or a pod.
pub(crate) const GUEST: &str = "__guest";
pub(crate) const POD_GUEST: &str = "__pod-guest";
pub(crate) const POD_INSTALL: &str = "__pod-install";
pub(crate) const POD_HOLD: &str = "__pod-hold";
pub(crate) const POD_RELAY: &str = "__pod-relay";

/// If the binary's first argument is one of these commands, runs it and returns the exit status.
pub fn run_internal_command(first_argument: &OsStr) -> Option<io::Result<u8>> {
    let done = match first_argument.to_str()? {
        LAUNCHER_COMMAND => shutfast_launcher::launcher_main(&[
            native::ENTRY_POINT,
            landlock::ENTRY_POINT,
            host::ENTRY_POINT,
            native::RESIDENT_ENTRY_POINT,
            pause::ENTRY_POINT,
        ]),
        POD_INSTALL => container::install(),
        POD_HOLD => container::hold(),
        POD_RELAY => container::relay(),
        command @ (GUEST | POD_GUEST) => {
            return Some(container::serve(command == POD_GUEST).map(|status| status as u8));
        }
        _ => return None,
    };
    Some(done.map(|()| 0))
}
