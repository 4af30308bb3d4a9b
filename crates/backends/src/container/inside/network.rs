//! Whether a container can reach anything.

use std::io;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use crate::container::messages::Canary;

const CONNECT_TIMEOUT: Duration = Duration::from_millis(250);
/// A lost packet does not show isolation. This outlasts the kernel's second try to find a neighbour.
const SILENCE: Duration = Duration::from_millis(1500);
const PAUSE: Duration = Duration::from_millis(50);
/// Devices that some kernels put in every network namespace. They are down, and lead nowhere.
const PLACEHOLDERS: [&str; 10] = [
    "lo", "tunl0", "sit0", "gre0", "gretap0", "erspan0", "ip_vti0", "ip6_vti0", "ip6tnl0",
    "ip6gre0",
];

pub(super) fn has_only_loopback() -> io::Result<bool> {
    let devices = std::fs::read_to_string("/proc/net/dev")?;
    Ok(devices
        .lines()
        .filter_map(|line| line.split_once(':'))
        .all(|(name, _)| PLACEHOLDERS.contains(&name.trim())))
}

/// Tries the canary until it answers as expected or the time is up. Returns whether it answered.
pub(super) fn answers(canary: Canary) -> bool {
    let Canary {
        address,
        should_answer,
        timeout,
    } = canary;
    let max_silence = if should_answer { timeout } else { SILENCE };
    let started = Instant::now();
    let mut silent_since = started;
    loop {
        let attempted = Instant::now();
        if TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).is_ok() {
            if should_answer || started.elapsed() >= timeout {
                return true;
            }
            silent_since = Instant::now();
        } else if attempted - silent_since >= max_silence {
            return false;
        }
        std::thread::sleep(PAUSE);
    }
}
