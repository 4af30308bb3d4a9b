//! Decides how much memory all sandboxes together may use before runs wait, and before a sandbox is ended.

use shutfast_api::Size;
use shutfast_backends::MemorySupply;

/// One part in this many of the machine is kept free. Sandboxes may have as much however full the machine is.
const MARGIN_PARTS: u64 = 16;
/// What programs can allocate between two looks at the machine: at least, and for each CPU.
const MIN_RESERVE_BYTES: u64 = 128 << 20;
const RESERVE_BYTES_PER_CPU: u64 = 64 << 20;
/// Sandboxes that have grown by less than this are not the cause of a shortage.
const MIN_GROWTH_BYTES: u64 = 16 << 20;

/// The operator's budget, or else what sandboxes use now and what is still available, less a margin. So the
/// default gives way to the host's other programs, and does not depend on how exactly `used` was measured.
pub(crate) fn memory_budget(configured: Option<Size>, supply: MemorySupply, used: u64) -> u64 {
    match configured {
        Some(size) => size.0,
        None => leaving_free(margin(supply), supply, used),
    }
}

/// How much of the machine the default budget keeps free.
pub(crate) fn margin(supply: MemorySupply) -> u64 {
    let part = supply.total / MARGIN_PARTS;
    part.max(MIN_RESERVE_BYTES).min(supply.total / 4)
}

fn leaving_free(kept_free: u64, supply: MemorySupply, used: u64) -> u64 {
    let room = (used + supply.available).saturating_sub(kept_free);
    room.max(supply.total / MARGIN_PARTS)
}

/// The use above which a sandbox is ended. By default that happens only if the machine is about to run out and
/// the sandboxes are growing, so another program's use never costs a sandbox what it already has.
pub(crate) struct MemoryCeiling {
    reserve: u64,
    /// What sandboxes used when the machine last had its reserve, or less if they have shrunk since.
    used_before_shortage: u64,
}

impl MemoryCeiling {
    pub fn new(cpus: usize) -> Self {
        Self {
            reserve: (cpus as u64 * RESERVE_BYTES_PER_CPU).max(MIN_RESERVE_BYTES),
            used_before_shortage: 0,
        }
    }

    /// Takes the latest figures, and returns the ceiling.
    pub fn update(&mut self, configured: Option<Size>, supply: MemorySupply, used: u64) -> u64 {
        let reserve = self.reserve.min(margin(supply));
        let fitting = leaving_free(reserve.saturating_sub(supply.free_swap), supply, used);
        if used <= fitting || used < self.used_before_shortage {
            self.used_before_shortage = used;
        }
        match configured {
            Some(size) => size.0,
            None => fitting.max(self.used_before_shortage + MIN_GROWTH_BYTES),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const GIB: u64 = 1 << 30;

    fn machine(available: u64, free_swap: u64) -> MemorySupply {
        MemorySupply {
            total: 16 * GIB,
            available,
            free_swap,
        }
    }

    #[test]
    fn the_default_gives_way_to_other_programs_but_not_to_sandboxes() {
        let default_with = |available, used| memory_budget(None, machine(available, 0), used);
        assert_eq!(default_with(15 * GIB, 0), 14 * GIB);
        assert_eq!(default_with(5 * GIB, 10 * GIB), 14 * GIB);
        assert_eq!(default_with(5 * GIB, 0), 4 * GIB);
        assert_eq!(default_with(0, 0), GIB);
    }

    #[test]
    fn the_ceiling_is_passed_only_by_growth_on_a_machine_that_is_running_out() {
        let mut ceiling = MemoryCeiling::new(4);
        let mut is_passed = |supply, used| used > ceiling.update(None, supply, used);
        assert!(!is_passed(machine(8 * GIB, 0), 2 * GIB));
        assert!(!is_passed(machine(500 * MIB, 0), 3 * GIB));
        assert!(!is_passed(machine(10 * MIB, GIB), 4 * GIB));
        assert!(!is_passed(machine(10 * MIB, 0), 4 * GIB));
        assert!(is_passed(machine(10 * MIB, 0), 4 * GIB + 20 * MIB));
        assert!(!is_passed(machine(10 * MIB, 0), 2 * GIB));
        assert!(is_passed(machine(10 * MIB, 0), 2 * GIB + 20 * MIB));
    }
}
