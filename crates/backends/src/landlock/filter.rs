//! The changes to the seccomp filter for an instance that has Landlock and a tracer, but no namespaces.

use libc::*;
use serde::{Deserialize, Serialize};
use shutfast_launcher::seccomp::rules::{self, FCHMODAT2, NAMESPACES};
use shutfast_launcher::seccomp::table::{
    ABSENT, ArgumentTest, CallRule, DENY, FilterAction, PRETEND, is, lacks, only_if, unless,
};
use shutfast_launcher::seccomp::{self, FilterOptions};

/// The parts of this filter that depend on the policy and the kernel.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct TracedCallOptions {
    pub count_forks: bool,
    pub open_network: bool,
    /// Below Landlock ABI 3, `O_RDONLY | O_TRUNC` empties any file that can be read.
    pub deny_truncating_reads: bool,
}

const TRACE: FilterAction = FilterAction::Trace;
const F_SETOWN_EX: u32 = 15;
const F_SETDELEG: u32 = 1040;
const IOPRIO_WHO_PROCESS: u32 = 1;
/// FICLONE, FICLONERANGE, FS_IOC_GETFLAGS and FS_IOC_FIEMAP.
const FILE_REQUESTS: [u32; 4] = [0x4004_9409, 0x4020_940D, 0x8008_6601, 0xC020_660B];

#[cfg(target_arch = "x86_64")]
pub(super) const FORKS: &[i64] = &[SYS_clone, SYS_fork, SYS_vfork];
#[cfg(target_arch = "aarch64")]
pub(super) const FORKS: &[i64] = &[SYS_clone];

#[rustfmt::skip]
const ALWAYS_TRACED: &[i64] = &[
    SYS_fchmod, SYS_fchmodat, FCHMODAT2, SYS_fchown, SYS_fchownat, SYS_utimensat, SYS_truncate, SYS_setxattr,
    SYS_lsetxattr, SYS_fsetxattr, SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr,
    SYS_tkill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo, SYS_openat2,
];

#[rustfmt::skip]
const UNAVAILABLE: &[i64] = &[
    // The host's own queues and segments
    SYS_shmget, SYS_shmat, SYS_shmdt, SYS_shmctl, SYS_semget, SYS_semop, SYS_semtimedop, SYS_semctl,
    SYS_msgget, SYS_msgsnd, SYS_msgrcv, SYS_msgctl, SYS_mq_open, SYS_mq_unlink, SYS_mq_timedsend,
    SYS_mq_timedreceive, SYS_mq_notify, SYS_mq_getsetattr,
    // A filter cannot tell which process a descriptor stands for
    SYS_pidfd_open, SYS_pidfd_send_signal, SYS_pidfd_getfd, SYS_process_madvise,
    // Landlock lets any folder be watched, which tells the names in it
    SYS_inotify_init1, SYS_inotify_add_watch, SYS_fanotify_init,
];

pub(super) fn install(options: FilterOptions, traced: TracedCallOptions) -> std::io::Result<()> {
    let mut table = seccomp::base_rules(options);
    amend(&mut |calls, rule| table.set(calls, rule), options, traced);
    if options.supervises_memory {
        seccomp::bound_buffers(&mut table);
        table.replace(SYS_setsockopt, PRETEND, TRACE);
    }
    shutfast_sys::seccomp::load(&seccomp::compile(table))
}

fn amend(
    set: &mut impl FnMut(&[i64], CallRule),
    options: FilterOptions,
    traced: TracedCallOptions,
) {
    set(ALWAYS_TRACED, TRACE.into());
    set(UNAVAILABLE, ABSENT.into());
    // The tracer knows only the older forms, which programs then use.
    set(rules::ATTRIBUTES_AT, ABSENT.into());
    if options.resize_sysinfo {
        set(&[SYS_sysinfo], TRACE.into());
    }
    #[cfg(target_arch = "x86_64")]
    {
        set(&[SYS_chmod, SYS_chown, SYS_lchown], TRACE.into());
        set(
            &[SYS_utime, SYS_utimes, SYS_futimesat, SYS_inotify_init],
            ABSENT.into(),
        );
        set(&[SYS_open], opening(1, 2, traced));
    }
    set(&[SYS_openat], opening(2, 3, traced));
    // Landlock would let any file's attributes be read by path. By descriptor they still can be.
    set(
        &[SYS_getxattr, SYS_lgetxattr, SYS_listxattr, SYS_llistxattr],
        FilterAction::Fail(EOPNOTSUPP).into(),
    );
    set(&[SYS_ioctl], requests(traced.open_network));
    amend_processes(set, options, traced);
    // A Unix socket reaches any of the host's by name, and so does one of a pair of datagram sockets.
    let connected = [SOCK_STREAM, SOCK_SEQPACKET].map(|kind| {
        vec![
            is(0, AF_UNIX as u32),
            ArgumentTest {
                mask: 0xF,
                ..is(1, kind as u32)
            },
        ]
    });
    set(
        &[SYS_socketpair],
        only_if(connected, FilterAction::Fail(EACCES)),
    );
    set(
        &[SYS_socket],
        only_if(
            rules::network_kinds().filter(|_| traced.open_network),
            FilterAction::Fail(EACCES),
        ),
    );
    if !traced.open_network {
        set(
            &[SYS_bind, SYS_connect, SYS_listen],
            FilterAction::Fail(EACCES).into(),
        );
    }
}

fn amend_processes(
    set: &mut impl FnMut(&[i64], CallRule),
    options: FilterOptions,
    traced: TracedCallOptions,
) {
    // 0 is the caller or its group, and no group reaches beyond the sandbox's sessions.
    let unless_own = |argument| only_if([vec![is(argument, 0)]], TRACE);
    set(
        &[
            SYS_kill,
            SYS_sched_setattr,
            SYS_sched_setparam,
            SYS_sched_setscheduler,
        ],
        unless_own(0),
    );
    let affinity = match options.deny_affinity {
        true => TRACE.into(),
        false => unless_own(0),
    };
    set(&[SYS_sched_setaffinity], affinity);
    let only_reads = vec![
        is(2, 0),
        ArgumentTest {
            high: true,
            ..is(2, 0)
        },
    ];
    set(
        &[SYS_prlimit64],
        rules::keeping_core_limit(only_if([vec![is(0, 0)], only_reads], TRACE)),
    );
    for (call, one_process) in [
        (SYS_setpriority, PRIO_PROCESS),
        (SYS_ioprio_set, IOPRIO_WHO_PROCESS),
    ] {
        let cases = vec![
            (vec![is(0, one_process), is(1, 0)], FilterAction::Allow),
            (vec![is(0, one_process)], TRACE),
        ];
        set(
            &[call],
            CallRule {
                cases,
                otherwise: DENY,
            },
        );
    }
    // An owner is sent signals. A lease holds up whoever opens the file.
    let mut control = unless([
        is(1, F_SETOWN_EX),
        is(1, F_SETLEASE as u32),
        is(1, F_SETDELEG),
    ]);
    control
        .cases
        .push((vec![is(1, F_SETOWN as u32), is(2, 0)], FilterAction::Allow));
    control.cases.push((vec![is(1, F_SETOWN as u32)], TRACE));
    set(&[SYS_fcntl], control);
    let fork = if traced.count_forks {
        TRACE
    } else {
        FilterAction::Allow
    };
    set(FORKS, fork.into());
    set(
        &[SYS_clone],
        CallRule {
            cases: vec![(vec![lacks(0, NAMESPACES | CLONE_UNTRACED)], fork)],
            otherwise: DENY,
        },
    );
    // A listener is asked before a tracer, and could let a call go on in the tracer's place.
    set(
        &[SYS_seccomp],
        only_if(
            [vec![lacks(1, SECCOMP_FILTER_FLAG_NEW_LISTENER as c_int)]],
            DENY,
        ),
    );
}

/// Landlock checks an open by its access mode, and mode 3 not at all.
fn opening(flags: u32, mode: u32, traced: TracedCallOptions) -> CallRule {
    let has = |mask: c_int, value: c_int| {
        (
            vec![ArgumentTest {
                mask: mask as u32,
                ..is(flags, value as u32)
            }],
            DENY,
        )
    };
    let mut rule = rules::without_setid_bits(mode, Some(flags));
    if traced.deny_truncating_reads {
        rule.cases.insert(0, has(3 | O_TRUNC, O_RDONLY | O_TRUNC));
    }
    rule.cases.insert(0, has(3, 3));
    rule
}

/// Many requests change a file through a read-only descriptor, so only known ones pass: those for
/// terminals, a few for files, and questions about network interfaces.
fn requests(open_network: bool) -> CallRule {
    let mut rule = unless(rules::TERMINAL_ATTACKS.map(|request| is(1, request)));
    let terminal = ArgumentTest {
        mask: 0xFF00,
        ..is(1, 0x5400)
    };
    let interfaces = (0x8910..0x8940).step_by(16).map(|first| ArgumentTest {
        mask: !0xF,
        ..is(1, first)
    });
    let known = FILE_REQUESTS
        .map(|request| is(1, request))
        .into_iter()
        .chain([terminal]);
    let known = known.chain(interfaces.filter(|_| open_network));
    rule.cases
        .extend(known.map(|test| (vec![test], FilterAction::Allow)));
    CallRule {
        otherwise: FilterAction::Fail(ENOTTY),
        ..rule
    }
}
