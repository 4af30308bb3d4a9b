//! Installs the filter, and tells whether it is in force.

use std::io;
use std::os::fd::OwnedFd;

use shutfast_sys::seccomp;

use super::compile::compile;
use super::memory::bound_buffers;
use super::rules::{FilterOptions, PROBE_ERRNO, base_rules};
use super::table::{ABSENT, FilterAction};

/// A filter that is compiled and not yet installed.
pub struct SyscallFilter {
    options: FilterOptions,
    code: Vec<libc::sock_filter>,
}

impl SyscallFilter {
    pub fn compile(options: FilterOptions) -> Self {
        let code = program(options, true);
        Self { options, code }
    }

    /// Returns the listener that receives `memfd_create`, if the filter has one.
    pub fn install(self) -> io::Result<Option<OwnedFd>> {
        if !self.options.count_memfds {
            seccomp::load(&self.code)?;
            return Ok(None);
        }
        match seccomp::load_with_listener(&self.code) {
            Ok(listener) => Ok(Some(listener)),
            // A container manager holds the one listener that a process may have, so memfds are denied instead.
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
                seccomp::load(&program(self.options, false))?;
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

/// The filter as BPF. Where memfds are counted, a filter that will have no listener denies them.
pub fn program(options: FilterOptions, has_listener: bool) -> Vec<libc::sock_filter> {
    let memfd = match (options.count_memfds, has_listener) {
        (false, _) => FilterAction::Allow,
        (true, true) => FilterAction::Notify,
        (true, false) => ABSENT,
    };
    let mut table = base_rules(options, memfd);
    if options.bound_buffers {
        bound_buffers(&mut table);
    }
    compile(table)
}

/// Whether this process runs under our filter, and not merely under some filter.
pub fn is_in_force() -> bool {
    seccomp::make_unassigned_call().is_err_and(|error| error.raw_os_error() == Some(PROBE_ERRNO))
}
