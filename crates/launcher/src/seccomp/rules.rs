//! Which system calls a workload may make.
//!
//! A call that is known and denied fails with EPERM. One that is not listed fails with ENOSYS, which
//! makes libraries use the older call that it replaces.

use libc::*;
use serde::{Deserialize, Serialize};
use shutfast_sys::seccomp::{FCHMODAT2, UNASSIGNED_CALL};

use super::table::FilterAction::{Allow, Fail};
use super::table::{
    ABSENT, ArgumentTest, CallRule, DENY, PRETEND, RuleTable, high_half_is, is, lacks, masked,
    only_if, unless,
};
use crate::inside::INSIDE_ID;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FilterOptions {
    /// A call that no rule names fails. Without this and the next, only what other guarantees rest on is denied.
    pub deny_unlisted: bool,
    /// The calls that open large or much-exploited parts of the kernel fail.
    pub deny_risky: bool,
    /// A host folder is writable, where a setuid file would outlive the sandbox.
    pub deny_setid_bits: bool,
    /// The sandbox has one id. The kernel answers a `chown` to another with EINVAL, where programs expect EPERM.
    pub deny_other_owners: bool,
    /// That id is 0. A change to another owner, user or group is not made, and seems to succeed.
    pub pretends_root: bool,
    /// The CPU limit is an affinity mask.
    pub deny_affinity: bool,
    /// The disk is measured, and `fallocate` could fill it between two looks.
    pub deny_reserving: bool,
    /// The meter cannot see a memfd, and takes pipes and sockets to be of their default size.
    pub supervises_memory: bool,
    /// The sandbox has less memory than the host, whose figures `sysinfo` would give.
    pub resize_sysinfo: bool,
    /// There is an overlay, in which only the guest can move a lower layer's folder.
    pub moves_folders: bool,
}

/// Only our filter answers [`UNASSIGNED_CALL`] with this error.
pub const PROBE_ERRNO: i32 = 0xBAD;

/// RLIMIT_CORE.
const CORE: u32 = 4;

#[cfg(target_arch = "x86_64")]
const SETRLIMIT: i64 = SYS_setrlimit;
#[cfg(target_arch = "aarch64")]
const SETRLIMIT: i64 = 164;
// Calls that the libc crate lacks on some architecture. From 424 on, all share their numbers.
const CACHESTAT: i64 = 451;
const MAP_SHADOW_STACK: i64 = 453;
const FUTEX_WAKE: i64 = 454;
const FUTEX_WAIT: i64 = 455;
const FUTEX_REQUEUE: i64 = 456;
const MSEAL: i64 = 462;
const OPEN_TREE_ATTR: i64 = 467;
/// setxattrat, getxattrat, listxattrat, removexattrat, file_getattr and file_setattr: new forms of allowed calls.
pub const ATTRIBUTES_AT: &[i64] = &[463, 464, 465, 466, 468, 469];

#[rustfmt::skip]
const ALLOWED: &[i64] = &[
    // Files
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev,
    SYS_preadv2, SYS_pwritev2, SYS_openat, SYS_close, SYS_close_range, SYS_lseek, SYS_dup, SYS_dup3,
    SYS_fcntl, SYS_flock, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_statfs, SYS_fstatfs, SYS_faccessat,
    SYS_faccessat2, SYS_getdents64, SYS_getcwd, SYS_chdir, SYS_fchdir, SYS_mkdirat, SYS_mknodat,
    SYS_unlinkat, SYS_renameat2, SYS_linkat, SYS_symlinkat, SYS_readlinkat, SYS_fchmod, SYS_fchmodat,
    FCHMODAT2, SYS_fchown, SYS_fchownat, SYS_utimensat, SYS_umask, SYS_truncate, SYS_ftruncate,
    SYS_fallocate, SYS_fsync, SYS_fdatasync, SYS_sync, SYS_syncfs, SYS_readahead, SYS_copy_file_range,
    SYS_splice, SYS_tee, SYS_pipe2, SYS_getxattr, SYS_lgetxattr, SYS_fgetxattr, SYS_listxattr,
    SYS_llistxattr, SYS_flistxattr, SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr, SYS_removexattr,
    SYS_lremovexattr, SYS_fremovexattr, SYS_inotify_init1, SYS_inotify_add_watch, SYS_inotify_rm_watch,
    SYS_openat2, SYS_name_to_handle_at, SYS_memfd_create,
    // Memory
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_msync, SYS_mincore,
    SYS_mlock, SYS_mlock2, SYS_munlock, SYS_mlockall, SYS_munlockall, SYS_membarrier, SYS_get_mempolicy,
    SYS_set_mempolicy, SYS_mbind, SYS_pkey_alloc, SYS_pkey_free, SYS_pkey_mprotect, MAP_SHADOW_STACK, MSEAL,
    // Processes and threads
    SYS_execve, SYS_execveat, SYS_exit, SYS_exit_group, SYS_wait4, SYS_waitid, SYS_getpid, SYS_getppid,
    SYS_gettid, SYS_getpgid, SYS_setpgid, SYS_getsid, SYS_setsid, SYS_set_tid_address, SYS_futex,
    SYS_futex_waitv, FUTEX_WAKE, FUTEX_WAIT, FUTEX_REQUEUE, SYS_set_robust_list, SYS_get_robust_list,
    SYS_rseq, SYS_prctl, SYS_getrusage, SYS_times, SYS_pidfd_open, SYS_getpriority, SYS_setpriority,
    SYS_ioprio_get, SYS_ioprio_set, SYS_sched_yield, SYS_sched_getaffinity, SYS_sched_setaffinity,
    SYS_sched_getattr, SYS_sched_setattr, SYS_sched_getparam, SYS_sched_setparam, SYS_sched_getscheduler,
    SYS_sched_setscheduler, SYS_sched_get_priority_max, SYS_sched_get_priority_min,
    SYS_sched_rr_get_interval, SYS_getcpu,
    // Identity: there is only one id to change to
    SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getresuid, SYS_getresgid, SYS_getgroups,
    SYS_setuid, SYS_setgid, SYS_setreuid, SYS_setregid, SYS_setresuid, SYS_setresgid, SYS_setfsuid,
    SYS_setfsgid, SYS_setgroups, SYS_capget, SYS_capset,
    // Signals
    SYS_kill, SYS_tkill, SYS_tgkill, SYS_pidfd_send_signal, SYS_rt_sigaction, SYS_rt_sigprocmask,
    SYS_rt_sigreturn, SYS_rt_sigpending, SYS_rt_sigsuspend, SYS_rt_sigtimedwait, SYS_rt_sigqueueinfo,
    SYS_rt_tgsigqueueinfo, SYS_sigaltstack, SYS_signalfd4, SYS_restart_syscall,
    // Time and waiting
    SYS_clock_gettime, SYS_clock_getres, SYS_clock_nanosleep, SYS_gettimeofday, SYS_nanosleep,
    SYS_getitimer, SYS_setitimer, SYS_timer_create, SYS_timer_delete, SYS_timer_settime, SYS_timer_gettime,
    SYS_timer_getoverrun, SYS_timerfd_create, SYS_timerfd_settime, SYS_timerfd_gettime, SYS_ppoll,
    SYS_pselect6, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_eventfd2,
    // Sockets
    SYS_bind, SYS_listen, SYS_accept, SYS_accept4, SYS_connect, SYS_shutdown, SYS_getsockname,
    SYS_getpeername, SYS_getsockopt, SYS_setsockopt, SYS_sendto, SYS_recvfrom, SYS_sendmsg, SYS_recvmsg,
    SYS_sendmmsg, SYS_recvmmsg,
    // System V and POSIX IPC, in the sandbox's own namespace
    SYS_shmget, SYS_shmat, SYS_shmdt, SYS_shmctl, SYS_semget, SYS_semop, SYS_semtimedop, SYS_semctl,
    SYS_msgget, SYS_msgsnd, SYS_msgrcv, SYS_msgctl, SYS_mq_open, SYS_mq_unlink, SYS_mq_timedsend,
    SYS_mq_timedreceive, SYS_mq_notify, SYS_mq_getsetattr,
    // The machine. Without a capability, the last two can only read the clock
    SYS_uname, SYS_sysinfo, SYS_getrandom, SYS_adjtimex, SYS_clock_adjtime,
    // A workload may confine itself further
    SYS_seccomp, SYS_landlock_create_ruleset, SYS_landlock_add_rule, SYS_landlock_restrict_self,
];

#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const ALLOWED_HERE: &[i64] = &[
    SYS_open, SYS_creat, SYS_stat, SYS_lstat, SYS_access, SYS_getdents, SYS_mkdir, SYS_rmdir, SYS_mknod,
    SYS_unlink, SYS_rename, SYS_renameat, SYS_link, SYS_symlink, SYS_readlink, SYS_chmod, SYS_chown,
    SYS_lchown, SYS_utime, SYS_utimes, SYS_futimesat, SYS_dup2, SYS_pipe, SYS_poll, SYS_select,
    SYS_epoll_create, SYS_epoll_wait, SYS_eventfd, SYS_signalfd, SYS_inotify_init, SYS_sendfile,
    SYS_fadvise64, SYS_sync_file_range, SYS_fork, SYS_vfork, SYS_getpgrp, SYS_getrlimit, SYS_setrlimit,
    SYS_arch_prctl, SYS_alarm, SYS_pause, SYS_time,
];
/// renameat, sendfile, sync_file_range, getrlimit, setrlimit and fadvise64.
#[cfg(target_arch = "aarch64")]
const ALLOWED_HERE: &[i64] = &[38, 71, 84, 163, 164, 223];

/// Large or much-exploited kernel surface. Waiving `syscalls` opens these.
#[rustfmt::skip]
const RISKY: &[i64] = &[
    SYS_ptrace, SYS_process_vm_readv, SYS_process_vm_writev, SYS_process_madvise, SYS_pidfd_getfd, SYS_kcmp,
    SYS_bpf, SYS_perf_event_open, SYS_userfaultfd, SYS_vmsplice, SYS_fanotify_init, SYS_move_pages,
    SYS_migrate_pages, SYS_syslog, SYS_acct, SYS_quotactl, SYS_swapon, SYS_swapoff, SYS_reboot,
    SYS_kexec_load, SYS_init_module, SYS_finit_module, SYS_delete_module, SYS_settimeofday,
    SYS_clock_settime, SYS_sethostname, SYS_setdomainname, SYS_vhangup, CACHESTAT,
];

/// Denied even when `syscalls` is waived, because other guarantees rest on it.
#[rustfmt::skip]
const ALWAYS_DENIED: &[i64] = &[
    // A new namespace brings capabilities, and mounts could undo the file system
    SYS_setns, SYS_mount, SYS_umount2, SYS_pivot_root, SYS_chroot, SYS_open_tree, OPEN_TREE_ATTR,
    SYS_move_mount, SYS_fsopen, SYS_fsconfig, SYS_fsmount, SYS_fspick, SYS_mount_setattr,
    SYS_open_by_handle_at,
    // The session keyring is the caller's
    SYS_keyctl, SYS_add_key, SYS_request_key,
    // Its operations pass no filter
    SYS_io_uring_setup, SYS_io_uring_enter, SYS_io_uring_register,
];

/// A filter cannot read the arguments of the first, and no meter sees the memory of the second.
const ALWAYS_ABSENT: &[i64] = &[SYS_clone3, SYS_memfd_secret];

/// Calls that give a file a mode: (call, the mode's argument, the open flags' argument).
const MODE_SETTERS: &[(i64, u32, Option<u32>)] = &[
    (SYS_fchmod, 1, None),
    (SYS_fchmodat, 2, None),
    (FCHMODAT2, 2, None),
    (SYS_mknodat, 2, None),
    (SYS_openat, 3, Some(2)),
    #[cfg(target_arch = "x86_64")]
    (SYS_chmod, 1, None),
    #[cfg(target_arch = "x86_64")]
    (SYS_creat, 1, None),
    #[cfg(target_arch = "x86_64")]
    (SYS_mknod, 1, None),
    #[cfg(target_arch = "x86_64")]
    (SYS_open, 2, Some(1)),
];

/// Calls that give a file an owner: (call, the user's argument). The group's is the next.
const OWNER_SETTERS: &[(i64, u32)] = &[
    (SYS_fchown, 1),
    (SYS_fchownat, 2),
    #[cfg(target_arch = "x86_64")]
    (SYS_chown, 1),
    #[cfg(target_arch = "x86_64")]
    (SYS_lchown, 1),
];

#[rustfmt::skip]
const ID_SETTERS: &[i64] = &[
    SYS_setuid, SYS_setgid, SYS_setreuid, SYS_setregid, SYS_setresuid, SYS_setresgid, SYS_setgroups,
];

const IOPRIO_WHO_USER: u32 = 3;
/// These type into a terminal, or load a line discipline.
pub const TERMINAL_ATTACKS: [u32; 3] = [TIOCSTI as u32, TIOCLINUX as u32, TIOCSETD as u32];
/// These do as `fallocate` does, and began in XFS. Two reserve a range, and the third zeroes one.
const RESERVING_REQUESTS: [u32; 3] = [0x4030_5828, 0x4030_582A, 0x4030_5839];
pub const NAMESPACES: c_int = CLONE_NEWUSER
    | CLONE_NEWNS
    | CLONE_NEWPID
    | CLONE_NEWNET
    | CLONE_NEWIPC
    | CLONE_NEWUTS
    | CLONE_NEWCGROUP;

/// The rules for a workload. `bound_buffers` must follow if memory is supervised.
pub fn base_rules(options: FilterOptions) -> RuleTable {
    let mut table = RuleTable::new(Allow);
    if options.deny_unlisted {
        table.otherwise = ABSENT;
        for calls in [
            ALLOWED,
            ALLOWED_HERE,
            ATTRIBUTES_AT,
            RISKY,
            &[SYS_personality],
        ] {
            table.set(calls, Allow);
        }
    }
    if options.deny_risky {
        table.set(RISKY, DENY);
        // Sanitizers and `setarch` use these. Other values map page zero, or make all that is readable executable.
        const PER_LINUX32: c_int = 8;
        let usual = PER_LINUX32 | UNAME26 | ADDR_NO_RANDOMIZE | ADDR_COMPAT_LAYOUT;
        let harmless = [vec![lacks(0, !usual)], vec![is(0, u32::MAX)]];
        table.set(&[SYS_personality], only_if(harmless, DENY));
    }
    table.set(ALWAYS_DENIED, DENY);
    table.set(ALWAYS_ABSENT, ABSENT);
    table.set(&[UNASSIGNED_CALL], Fail(PROBE_ERRNO));
    if options.supervises_memory {
        table.set(&[SYS_memfd_create], ABSENT);
    }
    table.set(&[SYS_clone], only_if([vec![lacks(0, NAMESPACES)]], DENY));
    let no_namespace = vec![lacks(0, NAMESPACES | CLONE_NEWTIME)];
    table.set(&[SYS_unshare], only_if([no_namespace], DENY));
    table.set(&[SYS_socket, SYS_socketpair], sockets());
    protect_init(&mut table);
    table.prepend(SETRLIMIT, vec![is(0, CORE)], PRETEND);
    if options.deny_affinity {
        table.set(&[SYS_sched_setaffinity], DENY);
    }
    let mut denied_requests = TERMINAL_ATTACKS.to_vec();
    if options.deny_reserving {
        // The C library then writes the blocks instead.
        let punches_a_hole = vec![is(1, (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE) as u32)];
        let rule = only_if([punches_a_hole], Fail(EOPNOTSUPP));
        table.set(&[SYS_fallocate], rule);
        denied_requests.extend(RESERVING_REQUESTS);
    }
    let denied_requests = denied_requests.into_iter().map(|request| is(1, request));
    table.set(&[SYS_ioctl], unless(denied_requests));
    if options.deny_setid_bits {
        // A filter cannot read its mode.
        table.set(&[SYS_openat2], ABSENT);
        for &(call, mode, flags) in MODE_SETTERS {
            table.set(&[call], without_setid_bits(mode, flags));
        }
    }
    if options.deny_other_owners {
        // The largest id means "as it is".
        let (ids, otherwise) = match options.pretends_root {
            true => ([0, u32::MAX], PRETEND),
            false => ([INSIDE_ID, u32::MAX], DENY),
        };
        for &(call, user) in OWNER_SETTERS {
            let pairs = ids.map(|uid| ids.map(|gid| vec![is(user, uid), is(user + 1, gid)]));
            table.set(&[call], only_if(pairs.concat(), otherwise));
        }
    }
    if options.pretends_root {
        table.set(ID_SETTERS, PRETEND);
    }
    table
}

/// Denies changes to the scheduling and limits of process 1. The kernel asks only for the same uid.
fn protect_init(table: &mut RuleTable) {
    let scheduling = [
        SYS_sched_setaffinity,
        SYS_sched_setattr,
        SYS_sched_setparam,
        SYS_sched_setscheduler,
    ];
    table.set(&scheduling, unless([is(0, 1)]));
    table.set(&[SYS_prlimit64], keeping_core_limit(unless([is(0, 1)])));
    table.set(&[SYS_setpriority], unless([is(1, 1), is(0, PRIO_USER)]));
    let names_init = [is(1, 1), is(0, IOPRIO_WHO_USER)];
    table.set(&[SYS_ioprio_set], unless(names_init));
}

/// Amends a rule for `prlimit64` so that the core limit cannot be changed.
/// Only a limit of one byte keeps a crash from the host's handler, and `ulimit -c 0` would undo that.
pub fn keeping_core_limit(mut rule: CallRule) -> CallRule {
    let reads = vec![is(1, CORE), is(2, 0), high_half_is(2, 0)];
    let first = [
        (reads, Allow),
        (vec![is(1, CORE), is(0, 0)], PRETEND),
        (vec![is(1, CORE)], DENY),
    ];
    rule.cases.splice(..0, first);
    rule
}

/// Denies a call that would set a setuid or setgid bit. `mode` and `flags` are the positions of its arguments.
pub fn without_setid_bits(mode: u32, flags: Option<u32>) -> CallRule {
    let mut allowed = Vec::new();
    if let Some(flags) = flags {
        // An open that creates nothing ignores its mode.
        allowed.push(vec![lacks(flags, O_CREAT | (O_TMPFILE & !O_DIRECTORY))]);
    }
    allowed.push(vec![lacks(mode, (S_ISUID | S_ISGID) as c_int)]);
    only_if(allowed, DENY)
}

/// A socket that is not allowed gets the error of a kernel that lacks it, or keeps it from ordinary users.
fn sockets() -> CallRule {
    let family = |family: c_int| is(0, family as u32);
    let kinds = network_kinds().chain([vec![family(AF_UNIX)]]);
    let mut rule = only_if(kinds, Fail(EAFNOSUPPORT));
    let raw = masked(1, 0xF, SOCK_RAW);
    for (internet, ping) in [(AF_INET, IPPROTO_ICMP), (AF_INET6, IPPROTO_ICMPV6)] {
        rule.cases.extend([
            (vec![family(internet), raw], DENY),
            (vec![family(internet), is(2, ping as u32)], Fail(EACCES)),
            (vec![family(internet)], Fail(EPROTONOSUPPORT)),
        ]);
    }
    rule.cases.extend([
        (vec![family(AF_NETLINK)], Fail(EPROTONOSUPPORT)),
        (vec![family(AF_PACKET)], DENY),
    ]);
    rule
}

/// The arguments of `socket` that are allowed, beside `AF_UNIX`.
/// Other families, such as vsock, ignore network namespaces or load rarely used kernel code.
pub fn network_kinds() -> impl Iterator<Item = Vec<ArgumentTest>> {
    let family = |family: c_int| is(0, family as u32);
    let mut kinds = vec![vec![family(AF_NETLINK), is(2, NETLINK_ROUTE as u32)]];
    for internet in [AF_INET, AF_INET6] {
        let protocols = [0, IPPROTO_TCP, IPPROTO_UDP];
        // A sequenced-packet socket with the default protocol is SCTP.
        let plain = lacks(1, SOCK_SEQPACKET & !SOCK_STREAM);
        kinds.extend(
            protocols.map(|protocol| vec![family(internet), plain, is(2, protocol as u32)]),
        );
    }
    kinds.into_iter()
}
