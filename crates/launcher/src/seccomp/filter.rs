//! Installs the filter, and tells whether it is in force.

use std::io;
use std::os::fd::OwnedFd;

use shutfast_sys::{keyed, seccomp};

use super::compile::compile;
use super::listener;
use super::memory::bound_buffers;
use super::rules::{FilterOptions, PROBE_ERRNO, base_rules};

/// A filter that is compiled and not yet installed. The process that installs it must become the guest.
pub struct SyscallFilter {
    options: FilterOptions,
    code: Vec<libc::sock_filter>,
}

impl SyscallFilter {
    pub fn compile(options: FilterOptions) -> io::Result<Self> {
        let has_listener = listener::is_needed(options);
        let key = has_listener.then(keyed::draw_key).transpose()?;
        let code = program(options, has_listener, key);
        Ok(Self { options, code })
    }

    /// Returns the filter's listener and the flags that made it, if it has one.
    pub fn install(self) -> io::Result<Option<(OwnedFd, u64)>> {
        if !listener::is_needed(self.options) {
            seccomp::load(&self.code)?;
            return Ok(None);
        }
        match seccomp::load_with_listener(&self.code) {
            Ok(listener) => Ok(Some(listener)),
            // A container manager holds the one listener that a process may have, so more is denied instead.
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
                seccomp::load(&program(self.options, false, None))?;
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

/// The filter as BPF. Only the guest's own has a `key`.
pub fn program(
    options: FilterOptions,
    has_listener: bool,
    key: Option<u64>,
) -> Vec<libc::sock_filter> {
    let mut table = base_rules(options);
    if options.supervises_memory {
        bound_buffers(&mut table);
    }
    if has_listener {
        listener::pass_to_guest(&mut table, options, key);
    }
    compile(table)
}

/// Whether this process runs under our filter, and not merely under some filter.
pub fn is_in_force() -> bool {
    seccomp::make_unassigned_call().is_err_and(|error| error.raw_os_error() == Some(PROBE_ERRNO))
}
