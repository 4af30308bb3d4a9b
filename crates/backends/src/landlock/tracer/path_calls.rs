//! The system calls that take a path which Landlock judges, and where each has its paths.

use libc::*;
use rustix::io::Result;
use shutfast_guest::calls::CallingThread;
use shutfast_sys::ptrace::TracedCall;

use super::lookup::GivenPath;

/// What a call does with its paths. The arguments that follow the last path differ with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PathOperation {
    Open,
    /// It asks whether the file exists, and what it is.
    Inspect,
    /// It needs no right that Landlock handles.
    Other,
    Execute,
    MakeFolder,
    MakeNode,
    /// Its first argument is the link's text.
    MakeSymlink,
    Link,
    Remove,
    Rename,
}

/// The positions of a path's folder, if it has one, and of the path.
pub(crate) type PathPosition = (Option<usize>, usize);

const AT: &[PathPosition] = &[(Some(0), 1)];
const PLAIN: &[PathPosition] = &[(None, 0)];
const BOTH_AT: &[PathPosition] = &[(Some(0), 1), (Some(2), 3)];

use PathOperation::*;

#[rustfmt::skip]
pub(crate) const PATH_CALLS: &[(i64, PathOperation, &[PathPosition])] = &[
    (SYS_openat, Open, AT),
    (SYS_newfstatat, Inspect, AT),
    (SYS_statx, Inspect, AT),
    (SYS_faccessat, Inspect, AT),
    (SYS_faccessat2, Inspect, AT),
    (SYS_readlinkat, Other, AT),
    (SYS_chdir, Other, PLAIN),
    (SYS_statfs, Other, PLAIN),
    (SYS_execve, Execute, PLAIN),
    (SYS_execveat, Other, AT),
    (SYS_mkdirat, MakeFolder, AT),
    (SYS_mknodat, MakeNode, AT),
    (SYS_symlinkat, MakeSymlink, &[(Some(1), 2)]),
    (SYS_linkat, Link, BOTH_AT),
    (SYS_unlinkat, Remove, AT),
    (SYS_renameat2, Rename, BOTH_AT),
    #[cfg(target_arch = "aarch64")] (RENAMEAT, Rename, BOTH_AT),
    #[cfg(target_arch = "x86_64")] (SYS_renameat, Rename, BOTH_AT),
    #[cfg(target_arch = "x86_64")] (SYS_open, Open, PLAIN),
    #[cfg(target_arch = "x86_64")] (SYS_creat, Open, PLAIN),
    #[cfg(target_arch = "x86_64")] (SYS_stat, Inspect, PLAIN),
    #[cfg(target_arch = "x86_64")] (SYS_lstat, Inspect, PLAIN),
    #[cfg(target_arch = "x86_64")] (SYS_access, Inspect, PLAIN),
    #[cfg(target_arch = "x86_64")] (SYS_readlink, Other, PLAIN),
    #[cfg(target_arch = "x86_64")] (SYS_mkdir, MakeFolder, PLAIN),
    #[cfg(target_arch = "x86_64")] (SYS_mknod, MakeNode, PLAIN),
    #[cfg(target_arch = "x86_64")] (SYS_symlink, MakeSymlink, &[(None, 1)]),
    #[cfg(target_arch = "x86_64")] (SYS_link, Link, &[(None, 0), (None, 1)]),
    #[cfg(target_arch = "x86_64")] (SYS_unlink, Remove, PLAIN),
    #[cfg(target_arch = "x86_64")] (SYS_rmdir, Remove, PLAIN),
    #[cfg(target_arch = "x86_64")] (SYS_rename, Rename, &[(None, 0), (None, 1)]),
];
#[cfg(target_arch = "aarch64")]
const RENAMEAT: i64 = 38;

impl PathOperation {
    pub fn needs_landlock_right(self) -> bool {
        !matches!(self, Inspect | Other)
    }
}

#[derive(Clone, Copy)]
pub(super) struct PathCall {
    pub call: TracedCall,
    pub operation: PathOperation,
    pub positions: &'static [PathPosition],
}

impl PathCall {
    /// `None` if the call is of another kind.
    pub fn of(call: TracedCall) -> Option<Self> {
        let (_, operation, positions) = *PATH_CALLS
            .iter()
            .find(|(number, ..)| *number == call.number)?;
        Some(Self {
            call,
            operation,
            positions,
        })
    }

    /// Copies the call's first or second path.
    pub fn path(&self, index: usize, thread: &CallingThread) -> Result<GivenPath> {
        let (folder, path) = self.positions[index];
        Ok(GivenPath {
            folder: folder.map_or(AT_FDCWD, |folder| self.call.int(folder)),
            path: thread.read_path(self.call.arguments[path])?,
        })
    }

    /// The two arguments after the last path, as the call's newest form has them.
    #[allow(non_upper_case_globals)]
    pub fn details(&self) -> [u32; 2] {
        let (_, last) = self.positions[self.positions.len() - 1];
        let given = [last + 1, last + 2].map(|at| self.call.arguments[at] as u32);
        match self.call.number {
            #[cfg(target_arch = "x86_64")]
            SYS_creat => [(O_CREAT | O_WRONLY | O_TRUNC) as u32, given[0]],
            #[cfg(target_arch = "x86_64")]
            SYS_rmdir => [AT_REMOVEDIR as u32, 0],
            SYS_linkat | SYS_unlinkat | SYS_renameat2 => given,
            _ if matches!(self.operation, Link | Remove | Rename) => [0, 0],
            _ => given,
        }
    }
}
