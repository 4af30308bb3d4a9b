//! The value of `--publish`.

use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PortMapping {
    /// 0 stands for any free port.
    pub host_port: u16,
    pub port: u16,
}

impl FromStr for PortMapping {
    type Err = &'static str;

    /// It also takes Docker's `127.0.0.1:8080:80/tcp`.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let given = text.trim().to_ascii_lowercase();
        if given.ends_with("/udp") {
            return Err("only TCP can be published");
        }
        let parts: Vec<_> = given.trim_end_matches("/tcp").split(':').collect();
        let (host_port, port) = match parts[..] {
            [port] | ["127.0.0.1" | "localhost", port] => (port, port),
            ["127.0.0.1" | "localhost", "", port] => ("0", port),
            ["127.0.0.1" | "localhost", host_port, port] => (host_port, port),
            [host_port, port] if !host_port.contains('.') => (host_port, port),
            _ => return Err("a port is published only on 127.0.0.1, so write [HOST_PORT:]PORT"),
        };
        match (host_port.parse(), port.parse()) {
            (Ok(host_port), Ok(port @ 1..)) => Ok(Self { host_port, port }),
            _ => Err("write [HOST_PORT:]PORT, such as 3000 or 8080:3000, with ports up to 65535"),
        }
    }
}
