//! The signals that a tenant may send, by name or number.

use std::str::FromStr;

use shutfast_api::Error;
use shutfast_api::text::quoted;

/// In the order of their numbers, from 1, which is the same on x86-64 and ARM.
const NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RunSignal(usize);

impl RunSignal {
    pub const KILL: Self = Self(9);
    pub const TERM: Self = Self(15);

    pub fn number(self) -> i32 {
        self.0 as i32
    }

    /// Without `SIG`.
    pub fn name(self) -> &'static str {
        NAMES[self.0 - 1]
    }
}

impl FromStr for RunSignal {
    type Err = Error;

    /// Takes a number, or a name in any letter case, with or without `SIG`.
    fn from_str(text: &str) -> Result<Self, Error> {
        let upper = text.trim().to_ascii_uppercase();
        let name = upper.strip_prefix("SIG").unwrap_or(&upper);
        let mut signals = (1..=NAMES.len()).map(Self);
        let found = signals.find(|signal| signal.name() == name || upper.parse() == Ok(signal.0));
        found.ok_or_else(|| {
            Error::invalid(
                format!("there is no signal {}", quoted(text)),
                "give a name such as TERM, INT or KILL, or a number from 1 to 31",
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use rustix::process::Signal;

    use super::*;

    #[test]
    fn names_have_the_kernels_numbers() {
        for (text, signal) in [
            ("hup", Signal::HUP),
            ("9", Signal::KILL),
            ("SIGUSR1", Signal::USR1),
            ("SigTerm", Signal::TERM),
            ("STOP", Signal::STOP),
            ("WINCH", Signal::WINCH),
            ("SYS", Signal::SYS),
        ] {
            assert_eq!(text.parse::<RunSignal>().unwrap().number(), signal.as_raw());
        }
        for text in ["", "0", "32", "-9", "SIG9", "SIG", "TERMINATE"] {
            assert!(text.parse::<RunSignal>().is_err(), "{text}");
        }
    }
}
