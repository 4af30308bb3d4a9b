//! The programs that run the command in their arguments, and how to find where that command begins.

pub struct Wrapper {
    name: &'static str,
    /// The short options that take a value.
    pub short: &'static str,
    /// The long options that take a value, between spaces.
    pub long: &'static str,
    /// How many operands come before the command.
    pub operands: usize,
}

impl Wrapper {
    const fn new(
        name: &'static str,
        short: &'static str,
        long: &'static str,
        operands: usize,
    ) -> Self {
        Self {
            name,
            short,
            long,
            operands,
        }
    }

    pub fn named(program: &str) -> Option<&'static Self> {
        WRAPPERS.iter().find(|wrapper| wrapper.name == program)
    }
}

const WRAPPERS: &[Wrapper] = &[
    Wrapper::new("builtin", "", "", 0),
    Wrapper::new("busybox", "", "", 0),
    Wrapper::new("chronic", "", "", 0),
    Wrapper::new("chroot", "", "userspec groups", 1),
    Wrapper::new(
        "chrt",
        "TPD",
        "sched-runtime sched-period sched-deadline",
        1,
    ),
    Wrapper::new("command", "", "", 0),
    Wrapper::new("doas", "uCa", "", 0),
    Wrapper::new("eatmydata", "", "", 0),
    Wrapper::new("env", "uCSa", "unset chdir split-string argv0", 0),
    Wrapper::new("exec", "a", "", 0),
    Wrapper::new("fakeroot", "lisb", "lib faked fd-base", 0),
    Wrapper::new("faketime", "p", "date-prog", 1),
    Wrapper::new("flock", "wE", "wait timeout conflict-exit-code", 1),
    Wrapper::new("ionice", "cnpPu", "class classdata pid pgid uid", 0),
    Wrapper::new("ltrace", "aAeFlnopsuwx", "output library indent", 0),
    Wrapper::new("nice", "n", "adjustment", 0),
    Wrapper::new("nohup", "", "", 0),
    Wrapper::new("nsenter", "tSGW", "target setuid setgid", 0),
    Wrapper::new(
        "numactl",
        "iwpPNcCmSfoLMI",
        "interleave weighted-interleave preferred preferred-many cpunodebind cpubind physcpubind membind shm \
         file offset length shmmode shmid",
        0,
    ),
    Wrapper::new("pkexec", "u", "user", 0),
    Wrapper::new("prlimit", "po", "pid output", 0),
    Wrapper::new(
        "setpriv",
        "",
        "reuid regid ruid rgid euid egid groups inh-caps ambient-caps bounding-set pdeathsig",
        0,
    ),
    Wrapper::new("setsid", "", "", 0),
    Wrapper::new("stdbuf", "ioe", "input output error", 0),
    Wrapper::new(
        "strace",
        "abeEIoOpPsSuUX",
        "output trace attach env user string-limit",
        0,
    ),
    Wrapper::new(
        "sudo",
        "CDghpRrtTuU",
        "close-from chdir group host prompt chroot role type command-timeout user other-user",
        0,
    ),
    Wrapper::new("taskset", "", "", 1),
    Wrapper::new("time", "fo", "format output", 0),
    Wrapper::new("timeout", "ks", "kill-after signal", 1),
    Wrapper::new("toybox", "", "", 0),
    Wrapper::new("unbuffer", "", "", 0),
    Wrapper::new(
        "unshare",
        "RwSG",
        "root wd setuid setgid propagation setgroups map-user map-group",
        0,
    ),
    Wrapper::new("valgrind", "", "", 0),
    Wrapper::new("watch", "nq", "interval equexit", 0),
    Wrapper::new(
        "xargs",
        "aEILnPsd",
        "arg-file max-args max-procs max-chars delimiter process-slot-var",
        0,
    ),
    Wrapper::new(
        "xvfb-run",
        "efnpsw",
        "error-file auth-file server-num xauth-protocol server-args wait",
        0,
    ),
];
