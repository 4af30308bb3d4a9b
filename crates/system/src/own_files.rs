//! The files in /etc that describe the sandbox. They take the place of the host's.

use shutfast_launcher::{HOME, HOSTNAME, INSIDE_ID, USER};

/// The host's own is written here when the sandbox is on the host's network. A copy of /etc serves both cases.
pub(crate) const RESOLVER_CONFIG: &str = "/run/shutfast/resolv.conf";
pub(crate) const OWN_LINKS: [(&str, &str); 2] = [
    ("/etc/mtab", "/proc/self/mounts"),
    ("/etc/resolv.conf", RESOLVER_CONFIG),
];
/// Where the distribution's /etc/profile is shown.
pub(crate) const SHIPPED_PROFILE: &str = "/etc/profile.distribution";

/// D-Bus needs one. The host's would identify the host.
const MACHINE_ID: &str = "73687574666173742073616e64626f78\n";
/// openSUSE keeps its lists of services and protocols in /usr/etc, where the module `usrfiles` reads them.
const NAME_SERVICES: &str = "passwd: files\ngroup: files\nhosts: files dns\n\
                             services: files usrfiles\nprotocols: files usrfiles\n";
/// A distribution's profile replaces the PATH, which would cost a login shell the sandbox's toolchains.
const PROFILE: &str = r#"sandbox_path=$PATH
if [ -r /etc/profile.distribution ]; then
    . /etc/profile.distribution
fi
added_path=$PATH:
PATH=$sandbox_path
while [ -n "$added_path" ]; do
    case :$PATH: in
        *:"${added_path%%:*}":*) ;;
        *) PATH=$PATH:${added_path%%:*} ;;
    esac
    added_path=${added_path#*:}
done
export PATH
unset sandbox_path added_path
"#;

/// The files that give the workload's user its name and home.
pub fn user_files(name: &str, home: &str) -> [(&'static str, String); 2] {
    let nobody = "nobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin";
    let passwd = format!(
        "root:x:0:0::/root:/bin/sh\n{name}:x:{INSIDE_ID}:{INSIDE_ID}::{home}:/bin/sh\n{nobody}\n"
    );
    let group = format!("root:x:0:\n{name}:x:{INSIDE_ID}:\nnogroup:x:65534:\n");
    [("/etc/group", group), ("/etc/passwd", passwd)]
}

pub(crate) fn own_files() -> [(&'static str, String); 8] {
    let [group, passwd] = user_files(USER, HOME);
    [
        ("/etc/gitconfig", git_identity()),
        group,
        ("/etc/hostname", format!("{HOSTNAME}\n")),
        ("/etc/hosts", hosts()),
        ("/etc/machine-id", MACHINE_ID.into()),
        ("/etc/nsswitch.conf", NAME_SERVICES.into()),
        passwd,
        ("/etc/profile", PROFILE.into()),
    ]
}

pub fn git_identity() -> String {
    format!("[user]\n\tname = {USER}\n\temail = {USER}@localhost\n")
}

pub(crate) fn hosts() -> String {
    format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost ip6-localhost\n")
}
