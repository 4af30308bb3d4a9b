//! The system-call filter: what is allowed (`rules`), as a search tree (`compile`).

mod compile;
mod memfd;
mod memory;
mod rules;
mod ward;

use std::io;
use std::os::fd::OwnedFd;

pub use memfd::MemfdRequests;
pub(crate) use rules::FCHMODAT2;
use serde::{Deserialize, Serialize};
pub(crate) use ward::FORKS;

use crate::sys;

/// No kernel has this call, and only our filter answers it with this error.
const PROBE_CALL: i64 = 0x5F5F;
const PROBE_ERRNO: i32 = 0xBAD;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Options {
    /// False when `syscalls` is waived: only what the other guarantees rest on is denied.
    pub allow_list: bool,
    /// A host folder is writable, where a setuid file would outlive the sandbox.
    pub deny_setid_bits: bool,
    /// The CPU limit is an affinity mask.
    pub deny_affinity: bool,
    /// The disk is measured, and `fallocate` could fill it between two looks.
    pub deny_reserving: bool,
    /// Memory is supervised, and a memfd would be invisible to the meter.
    pub count_memfds: bool,
    /// Memory is supervised, and the meter takes pipes and sockets to be of their default size.
    pub bound_buffers: bool,
    pub ward: Option<WardOptions>,
}

/// For a sandbox that has a warden and no namespaces.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct WardOptions {
    pub count_forks: bool,
    /// Memory is supervised, and there is no root on which to count a memfd's stand-in.
    pub deny_memfds: bool,
    pub open_network: bool,
    /// Below Landlock ABI 3, `O_RDONLY | O_TRUNC` empties any file that can be read.
    pub deny_truncating_reads: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    Allow,
    Fail(i32),
    AskGuest,
    AskWarden,
}

/// Holds when the low 32 bits of an argument, under `mask`, are `value`. The kernel ignores the
/// high bits of every argument that is tested, but for pointers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Test {
    argument: u32,
    /// The high 32 bits instead.
    high: bool,
    mask: u32,
    value: u32,
}

/// The first case whose tests all hold decides.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Rule {
    cases: Vec<(Vec<Test>, Verdict)>,
    otherwise: Verdict,
}

impl From<Verdict> for Rule {
    fn from(otherwise: Verdict) -> Self {
        Self {
            cases: Vec::new(),
            otherwise,
        }
    }
}

pub(crate) struct Filter {
    options: Options,
    code: Vec<libc::sock_filter>,
}

impl Filter {
    pub fn compile(options: Options) -> Self {
        Self {
            options,
            code: code(
                options,
                if options.count_memfds {
                    Verdict::AskGuest
                } else {
                    Verdict::Allow
                },
            ),
        }
    }

    pub fn install(self) -> io::Result<Option<MemfdRequests>> {
        match load(self.code, self.options.count_memfds) {
            // A container manager holds the one listener that a process may have, so there are no memfds.
            Err(error)
                if self.options.count_memfds && error.raw_os_error() == Some(libc::EBUSY) =>
            {
                load(code(self.options, Verdict::Fail(libc::ENOSYS)), false).map(|_| None)
            }
            listener => Ok(listener?.map(MemfdRequests::new)),
        }
    }
}

/// The same filter, as fields of a JSON object for `warm/template.py`.
pub(crate) fn describe_for_fork(options: Options, listen: bool) -> String {
    let memfd = match (options.count_memfds, listen) {
        (false, _) => Verdict::Allow,
        (true, true) => Verdict::AskGuest,
        (true, false) => Verdict::Fail(libc::ENOSYS),
    };
    let bytes = code(options, memfd).into_iter().flat_map(|step| {
        step.code
            .to_ne_bytes()
            .into_iter()
            .chain([step.jt, step.jf])
            .chain(step.k.to_ne_bytes())
    });
    let (filter, call) = (hex::encode(bytes.collect::<Vec<_>>()), libc::SYS_seccomp);
    format!(
        r#""filter": "{filter}", "listen": {listen}, "seccomp": {call}, "probe_call": {PROBE_CALL}, "probe_errno": {PROBE_ERRNO}"#
    )
}

fn table(options: Options, memfd: Verdict) -> (Vec<(i64, Rule)>, Verdict) {
    let (mut rules, otherwise) = rules::table(options, memfd);
    if let Some(ward) = options.ward {
        ward::amend(
            &mut |calls, rule| rules::append(&mut rules, calls, rule),
            options,
            ward,
        );
    }
    if options.bound_buffers {
        for (call, tests, verdict) in memory::cases().into_iter().rev() {
            let present = rules.iter().rfind(|(number, _)| *number == call);
            let mut rule = present.map_or(otherwise.into(), |(_, rule)| rule.clone());
            rule.cases.insert(0, (tests, verdict));
            rules.push((call, rule));
        }
    }
    (rules, otherwise)
}

fn code(options: Options, memfd: Verdict) -> Vec<libc::sock_filter> {
    let (rules, otherwise) = table(options, memfd);
    compile::program(rules, otherwise)
}

fn load(mut code: Vec<libc::sock_filter>, listen: bool) -> io::Result<Option<OwnedFd>> {
    let program = libc::sock_fprog {
        len: code.len() as u16,
        filter: code.as_mut_ptr(),
    };
    let flags = if listen {
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
    } else {
        0
    };
    // SAFETY: `program` points at `code`, which the kernel copies. With a listener it returns a new descriptor.
    unsafe {
        let result = libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            flags,
            &program,
        );
        if listen {
            sys::new_descriptor(result).map(Some)
        } else {
            sys::check(result).map(|_| None)
        }
    }
}

/// Whether this process runs under our filter, and not merely under some filter.
pub(crate) fn is_in_force() -> bool {
    // SAFETY: the call does not exist.
    sys::check(unsafe { libc::syscall(PROBE_CALL) })
        .is_err_and(|error| error.raw_os_error() == Some(PROBE_ERRNO))
}
