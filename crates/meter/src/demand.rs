//! What an instance asks of the machine at one moment, by which a server decides whether more may start.

use std::io;

use crate::cpu_demand::thread_folders;
use crate::meter::Meter;

/// Running or ready to run, waiting for a disk, and waiting for a tracer.
const BUSY_STATES: [char; 3] = ['R', 'D', 't'];

#[derive(Clone, Copy, Debug, Default)]
pub struct DemandSample {
    pub memory_bytes: u64,
    pub busy_threads: u32,
}

impl Meter {
    /// How many of the instance's threads are not asleep.
    pub fn busy_threads(&self) -> io::Result<u32> {
        let mut count = 0;
        for (_, folder) in thread_folders(&self.workloads)? {
            let stat = self.workloads.read(&folder, "stat")?;
            // The state follows the program's name, which can hold brackets.
            let after_name = stat.rsplit_once(") ").map_or("", |(_, rest)| rest);
            if after_name.starts_with(BUSY_STATES) {
                count += 1;
            }
        }
        Ok(count)
    }

    /// The memory of the instance's processes and files. A page that processes share counts for each of them.
    pub fn held_bytes(&self) -> io::Result<u64> {
        let sizes = self.workloads.sizes()?;
        let resident: u64 = sizes.values().map(|size| size.private + size.shared).sum();
        Ok(resident + self.stored_bytes()?)
    }
}
