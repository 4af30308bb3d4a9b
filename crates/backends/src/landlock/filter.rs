//! The changes to the seccomp filter for an instance that has Landlock and a tracer, but no namespaces.

use std::os::fd::OwnedFd;

use libc::*;
use serde::{Deserialize, Serialize};
use shutfast_launcher::seccomp::rules::{self, NAMESPACES};
use shutfast_launcher::seccomp::table::{
    ABSENT, ArgumentTest, CallRule, DENY, FilterAction, PRETEND, RuleTable, is, lacks, only_if,
    unless,
};
use shutfast_launcher::seccomp::{self, FilterOptions};
use shutfast_sys::seccomp::FCHMODAT2;

use super::tracer::path_calls::{PATH_CALLS, PathOperation};
use super::tracer::{FORKS, HAND_OVER_DESCRIPTOR};

/// The parts of this filter that depend on the policy and the kernel.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct TracedCallOptions {
    pub count_forks: bool,
    pub open_network: bool,
    /// The tracer makes the calls that Landlock denies beside a hidden or read-only path.
    pub has_exceptions: bool,
    /// Below Landlock ABI 3, `O_RDONLY | O_TRUNC` empties any file that can be read.
    pub deny_truncating_reads: bool,
}

const TRACE: FilterAction = FilterAction::Trace;
const F_SETOWN_EX: u32 = 15;
const F_SETDELEG: u32 = 1040;
const IOPRIO_WHO_PROCESS: u32 = 1;
/// FICLONE, FICLONERANGE, FS_IOC_GETFLAGS and FS_IOC_FIEMAP.
const FILE_REQUESTS: [u32; 4] = [0x4004_9409, 0x4020_940D, 0x8008_6601, 0xC020_660B];

#[rustfmt::skip]
const ALWAYS_TRACED: &[i64] = &[
    SYS_fchmod, SYS_fchmodat, FCHMODAT2, SYS_fchown, SYS_fchownat, SYS_utimensat, SYS_truncate, SYS_setxattr,
    SYS_lsetxattr, SYS_fsetxattr, SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr,
    SYS_tkill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo, SYS_openat2,
    SYS_inotify_add_watch,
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
    SYS_fanotify_init,
];

/// Returns the filter's listener, which is for the tracer.
pub(super) fn install(
    options: FilterOptions,
    traced: TracedCallOptions,
) -> std::io::Result<OwnedFd> {
    let mut table = seccomp::base_rules(options);
    amend_files_and_processes(&mut |calls, rule| table.set(calls, rule), options, traced);
    if options.supervises_memory {
        seccomp::bound_buffers(&mut table);
        table.replace(SYS_setsockopt, PRETEND, TRACE);
    }
    amend_sockets(&mut table, traced);
    trace_paths(&mut table, traced);
    if !traced.open_network {
        emulate_tcp_options(&mut table);
    }
    let (listener, _flags) = shutfast_sys::seccomp::load_with_listener(&seccomp::compile(table))?;
    Ok(listener)
}

/// Of the calls that the table allows, sends the tracer those whose path may be absolute. A walk through a tree
/// starts each path from a descriptor, and so runs at the kernel's own speed.
fn trace_paths(table: &mut RuleTable, traced: TracedCallOptions) {
    for &(call, operation, positions) in PATH_CALLS {
        let is_always = operation == PathOperation::MakeSymlink
            || (traced.has_exceptions && operation.needs_landlock_right());
        let conditions = positions.iter().map(|(folder, _)| match folder {
            Some(folder) if !is_always => vec![is(*folder as u32, AT_FDCWD as u32)],
            _ => Vec::new(),
        });
        let conditions: Vec<_> = conditions.collect();
        let CallRule { cases, otherwise } = table.rule_for(call);
        let mut rule = CallRule::from(otherwise);
        for (tests, action) in cases.into_iter().chain([(Vec::new(), otherwise)]) {
            if action == FilterAction::Allow {
                rule.cases.extend(
                    conditions
                        .iter()
                        .map(|more| ([&tests[..], more].concat(), TRACE)),
                );
            }
            rule.cases.push((tests, action));
        }
        table.set(&[call], rule);
    }
}

/// The sockets that stand for TCP have none of its options.
fn emulate_tcp_options(table: &mut RuleTable) {
    let levels = [IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP].map(|level| vec![is(1, level as u32)]);
    let reuses_port = vec![is(1, SOL_SOCKET as u32), is(2, SO_REUSEPORT as u32)];
    let mut setting = table.rule_for(SYS_setsockopt);
    let pretended = levels.iter().chain([&reuses_port]);
    setting
        .cases
        .extend(pretended.map(|tests| (tests.clone(), PRETEND)));
    table.set(&[SYS_setsockopt], setting);
    let getting = CallRule {
        cases: levels.map(|tests| (tests, TRACE)).into(),
        otherwise: FilterAction::Allow,
    };
    table.set(&[SYS_getsockopt], getting);
}

fn amend_files_and_processes(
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
        set(&[SYS_utime, SYS_utimes, SYS_futimesat], ABSENT.into());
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
    let hand_over = CallRule {
        cases: vec![(vec![is(1, HAND_OVER_DESCRIPTOR)], FilterAction::Notify)],
        otherwise: FilterAction::Allow,
    };
    set(&[SYS_dup3], hand_over);
}

fn amend_sockets(table: &mut RuleTable, traced: TracedCallOptions) {
    let refused = FilterAction::Fail(EACCES);
    let has_kind = |kind: c_int| ArgumentTest {
        mask: 0xF,
        ..is(1, kind as u32)
    };
    // A datagram socket, even one of a pair, sends to any socket of the host by a name that is in its memory.
    let connected =
        [SOCK_STREAM, SOCK_SEQPACKET].map(|kind| vec![is(0, AF_UNIX as u32), has_kind(kind)]);
    table.set(&[SYS_socketpair], only_if(connected.clone(), refused));
    // What the base rules refuse keeps its error. Of what they allow, only the cases below are left.
    table.replace(SYS_socket, FilterAction::Allow, refused);
    let base = table.rule_for(SYS_socket);
    if traced.open_network && traced.deny_truncating_reads {
        // Before Linux 6.1.2, one of a pair of packet sockets could become free to connect again.
        let [stream, _packets] = connected.clone();
        table.set(&[SYS_socketpair], only_if([stream], refused));
    }
    if traced.open_network {
        // The kernel makes each connection, and a Unix socket would reach the host's.
        let mut making = only_if(rules::network_kinds(), base.otherwise);
        making.cases.extend(base.cases);
        table.set(&[SYS_socket], making);
        return;
    }
    let mut making = only_if(connected, base.otherwise);
    for family in [AF_INET, AF_INET6] {
        for protocol in [0, IPPROTO_TCP] {
            let is_tcp = vec![
                is(0, family as u32),
                has_kind(SOCK_STREAM),
                is(2, protocol as u32),
            ];
            making.cases.push((is_tcp, TRACE));
        }
    }
    making.cases.extend(base.cases);
    table.set(&[SYS_socket], making);
    table.set(
        &[
            SYS_bind,
            SYS_connect,
            SYS_listen,
            SYS_getsockname,
            SYS_getpeername,
        ],
        TRACE,
    );
    let wants_no_address = vec![
        is(1, 0),
        ArgumentTest {
            high: true,
            ..is(1, 0)
        },
    ];
    table.set(
        &[SYS_accept, SYS_accept4],
        only_if([wants_no_address], TRACE),
    );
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
    let is_plain = lacks(0, NAMESPACES | CLONE_UNTRACED);
    // The tracer must know which task shares the guest's memory.
    let waits_for_exec = ArgumentTest {
        mask: CLONE_VFORK as u32,
        ..is(0, CLONE_VFORK as u32)
    };
    set(
        &[SYS_clone],
        CallRule {
            cases: vec![
                (vec![is_plain, waits_for_exec], TRACE),
                (vec![is_plain], fork),
            ],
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
    rule.cases.push((vec![is(1, TIOCGPTPEER as u32)], TRACE));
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
