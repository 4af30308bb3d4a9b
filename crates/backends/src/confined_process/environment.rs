//! The variables that every workload starts with.

use shutfast_launcher::USER;
use shutfast_system::locale;
use shutfast_system::search_path::system_path;

pub(crate) fn environment(home: &str, private_bin: &str) -> Vec<(String, String)> {
    let path = format!("{}:{private_bin}", system_path());
    let env = [
        ("PATH", &*path),
        ("HOME", home),
        ("USER", USER),
        ("LOGNAME", USER),
    ];
    let mut env = Vec::from(env.map(|(name, value)| (name.into(), value.into())));
    env.extend(locale::data_locations());
    env
}
