//! The variables that every workload starts with.

use shutfast_launcher::USER;

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(crate) fn environment(home: &str, private_bin: &str) -> Vec<(String, String)> {
    let path = format!("{SYSTEM_PATH}:{private_bin}");
    let env = [
        ("PATH", &*path),
        ("HOME", home),
        ("USER", USER),
        ("LOGNAME", USER),
    ];
    env.map(|(name, value)| (name.into(), value.into())).into()
}
