//! What an instance holds now, to be shown to a person. No limit depends on it.

use std::io;

use shutfast_api::ProcessUsage;

use crate::cpu_time::ProcessTimes;
use crate::meter::Meter;

pub struct Footprint {
    pub memory_bytes: u64,
    /// In files on the instance's own file system.
    pub root_bytes: u64,
    /// Every process but the guest.
    pub processes: Vec<ProcessUsage>,
}

impl Meter {
    /// It reads no command line, since that would wait for a lock that the process can hold.
    pub fn footprint(&self) -> io::Result<Footprint> {
        let mut footprint = Footprint {
            memory_bytes: self.stored_bytes()?,
            root_bytes: self.root_bytes()?,
            processes: Vec::new(),
        };
        for (pid, size) in self.workloads.sizes()? {
            footprint.memory_bytes += size.private;
            if pid == self.workloads.guest {
                continue;
            }
            let stat = self.workloads.read(&pid.to_string(), "stat")?;
            // The text is empty if the process has just ended.
            let Some((name, _)) = stat
                .split_once('(')
                .and_then(|(_, rest)| rest.rsplit_once(')'))
            else {
                continue;
            };
            footprint.processes.push(ProcessUsage {
                pid,
                name: name.into(),
                cpu_ms: ProcessTimes::parse(&stat).own.as_millis() as u64,
                memory_bytes: size.private + size.shared,
            });
        }
        Ok(footprint)
    }
}
