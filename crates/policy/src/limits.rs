use std::fmt::Display;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shutfast_api::{
    Count, Cpus, Enforcement, Error, Guarantee, HumanDuration, PolicyOption, Size, policy_advice,
};

/// Below this the sandbox's own set-up would be what runs out of memory.
const MIN_MEMORY: Size = Size(8 << 20);
/// Room for the few files that every sandbox starts with.
const MIN_DISK: Size = Size(1 << 20);
/// The kernel's shortest quota is 1 ms in each 100 ms.
const MIN_CPUS: Cpus = Cpus(10);
/// Captured output is held in memory.
const MAX_OUTPUT: Size = Size(4 << 30);
/// What a sandbox may add to granted host folders when no disk limit is set.
const DEFAULT_DISK_IN_GRANTS: Size = Size(32 << 30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Limits {
    pub timeout: HumanDuration,
    pub memory: Size,
    pub pids: Count,
    pub disk: Size,
    pub output: Size,
    pub cpus: Option<Cpus>,
    /// For each run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_time: Option<HumanDuration>,
    /// `disk` was chosen by the operator or a request, so it also covers granted host folders.
    #[serde(skip)]
    pub is_disk_set: bool,
}

impl Limits {
    /// The limits in words, apart from those that the report does not confirm.
    pub fn as_held_by(&self, enforcement: &Enforcement) -> String {
        let held = |guarantee, limit: String, noun: &str| match enforcement.holds(guarantee) {
            true => limit,
            false => format!("no {noun} limit"),
        };
        let mut limits = vec![
            match self.timeout {
                HumanDuration::MAX => "no time limit".into(),
                timeout => timeout.to_string(),
            },
            held(
                Guarantee::Memory,
                format!("{} of memory", self.memory),
                "memory",
            ),
            held(Guarantee::Disk, format!("{} of disk", self.disk), "disk"),
            held(
                Guarantee::Pids,
                format!("{} processes", self.pids),
                "process",
            ),
        ];
        if let Some(cpus) = self.cpus {
            limits.push(held(Guarantee::Cpu, format!("{cpus} CPUs"), "CPU"));
        }
        if let Some(cpu_time) = self.cpu_time {
            limits.push(format!("{cpu_time} of CPU time"));
        }
        limits.join(", ")
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            timeout: HumanDuration(Duration::from_secs(60)),
            memory: Size(1 << 30),
            pids: Count(256),
            disk: Size(512 << 20),
            output: Size(16 << 20),
            cpus: None,
            cpu_time: None,
            is_disk_set: false,
        }
    }
}

/// The limits that a file, a command line or a request mentions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LimitChanges {
    pub timeout: Option<HumanDuration>,
    pub memory: Option<Size>,
    pub pids: Option<Count>,
    pub disk: Option<Size>,
    pub output: Option<Size>,
    pub cpus: Option<Cpus>,
    // A server that is older than this limit refuses the field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_time: Option<HumanDuration>,
}

impl Limits {
    /// The most that a sandbox may add to granted host folders.
    pub fn disk_in_grants(&self) -> Size {
        if self.is_disk_set {
            self.disk
        } else {
            DEFAULT_DISK_IN_GRANTS
        }
    }

    /// Applies the operator's changes, which may be any value that a sandbox can run under.
    pub fn with(self, changes: LimitChanges) -> Result<Self, Error> {
        let limits = Self {
            timeout: changes.timeout.unwrap_or(self.timeout),
            memory: changes.memory.unwrap_or(self.memory),
            pids: changes.pids.unwrap_or(self.pids),
            disk: changes.disk.unwrap_or(self.disk),
            output: changes.output.unwrap_or(self.output),
            cpus: changes.cpus.or(self.cpus),
            cpu_time: changes.cpu_time.or(self.cpu_time).filter(is_finite),
            is_disk_set: self.is_disk_set || changes.disk.is_some(),
        };
        for (name, size, min) in [
            ("memory", limits.memory, MIN_MEMORY),
            ("disk", limits.disk, MIN_DISK),
        ] {
            if size < min {
                return Err(Error::invalid(
                    format!("the {name} limit of {size} is too small to start a sandbox"),
                    format!("give at least {min}, with a unit: a bare number is bytes"),
                ));
            }
        }
        if let Some(cpus) = limits.cpus.filter(|cpus| *cpus < MIN_CPUS) {
            let message = format!("the cpus limit of {cpus} is less than the kernel can share out");
            return Err(Error::invalid(message, format!("give at least {MIN_CPUS}")));
        }
        if limits.output > MAX_OUTPUT {
            let message = format!(
                "the output limit of {} is more than can be captured",
                limits.output
            );
            return Err(Error::invalid(
                message,
                format!("give at most {MAX_OUTPUT}, or stream the output"),
            ));
        }
        Ok(limits)
    }

    /// Applies a caller's changes, which may only lower a limit.
    pub fn narrowed(self, changes: LimitChanges) -> Result<Self, Error> {
        fn check<T: PartialOrd + Display>(
            name: &str,
            option: PolicyOption,
            asked: Option<T>,
            max: Option<T>,
        ) -> Result<(), Error> {
            match asked.zip(max) {
                Some((asked, max)) if asked > max => Err(above_the_profile(
                    format!("the {name} limit of {asked} is above the {max} that is allowed"),
                    option,
                )),
                _ => Ok(()),
            }
        }
        for (name, option, asked, max) in [
            (
                "timeout",
                PolicyOption::Timeout,
                changes.timeout,
                Some(self.timeout),
            ),
            (
                "cpu_time",
                PolicyOption::CpuTime,
                changes.cpu_time,
                self.cpu_time,
            ),
        ] {
            if asked == Some(HumanDuration::MAX)
                && let Some(max) = max.filter(is_finite)
            {
                let message = format!("a {name} of `none` is above the {max} that is allowed");
                return Err(above_the_profile(message, option));
            }
            check(name, option, asked, max)?;
        }
        check(
            "memory",
            PolicyOption::Memory,
            changes.memory,
            Some(self.memory),
        )?;
        check("pids", PolicyOption::Pids, changes.pids, Some(self.pids))?;
        check("disk", PolicyOption::Disk, changes.disk, Some(self.disk))?;
        check(
            "output",
            PolicyOption::Output,
            changes.output,
            Some(self.output),
        )?;
        check("cpus", PolicyOption::Cpus, changes.cpus, self.cpus)?;
        self.with(changes)
    }

    /// Applies changes that were allowed once, as far as these limits allow. The limits may since have been lowered.
    pub fn clamped(self, changes: LimitChanges) -> Self {
        fn at_most<T: Ord + Copy>(asked: Option<T>, max: T) -> T {
            asked.map_or(max, |asked| asked.min(max))
        }
        Self {
            timeout: at_most(changes.timeout, self.timeout),
            memory: at_most(changes.memory, self.memory),
            pids: at_most(changes.pids, self.pids),
            disk: at_most(changes.disk, self.disk),
            output: at_most(changes.output, self.output),
            cpus: match self.cpus {
                Some(max) => Some(at_most(changes.cpus, max)),
                None => changes.cpus,
            },
            cpu_time: match self.cpu_time {
                Some(max) => Some(at_most(changes.cpu_time, max)),
                None => changes.cpu_time.filter(is_finite),
            },
            is_disk_set: self.is_disk_set || changes.disk.is_some(),
        }
    }
}

fn is_finite(time: &HumanDuration) -> bool {
    *time < HumanDuration::MAX
}

fn above_the_profile(message: String, option: PolicyOption) -> Error {
    let raise = policy_advice(format_args!("raise it with {option}"));
    let remedy = format!("a request can only lower a limit: ask for less, or {raise}");
    Error::invalid(message, remedy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_without_a_unit_is_refused_by_name() {
        let changes = LimitChanges {
            memory: Some(Size(512)),
            ..LimitChanges::default()
        };
        let error = Limits::default().with(changes).unwrap_err();
        assert!(error.message.contains("memory limit of 512B"), "{error}");
    }
}
