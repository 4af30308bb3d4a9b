//! Decides how much memory all sandboxes together may use.

use shutfast_api::Size;
use shutfast_backends::MemorySupply;

/// One part in this many of the machine is kept free. Sandboxes may have as much however full the machine is.
const MARGIN_PARTS: u64 = 16;
/// What programs can allocate between two looks at the machine.
const MIN_MARGIN_BYTES: u64 = 128 << 20;

/// The operator's budget, or else what sandboxes use now and what is still available, less a margin. So the
/// default gives way to the host's other programs, and does not depend on how exactly `used` was measured.
pub(crate) fn memory_budget(configured: Option<Size>, supply: MemorySupply, used: u64) -> u64 {
    if let Some(size) = configured {
        return size.0;
    }
    let part = supply.total / MARGIN_PARTS;
    let margin = part.max(MIN_MARGIN_BYTES).min(supply.total / 4);
    (used + supply.available).saturating_sub(margin).max(part)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn default_with(available: u64, used: u64) -> u64 {
        let total = 16 * GIB;
        memory_budget(None, MemorySupply { total, available }, used)
    }

    #[test]
    fn the_default_gives_way_to_other_programs_but_not_to_sandboxes() {
        assert_eq!(default_with(15 * GIB, 0), 14 * GIB);
        assert_eq!(default_with(5 * GIB, 10 * GIB), 14 * GIB);
        assert_eq!(default_with(5 * GIB, 0), 4 * GIB);
        assert_eq!(default_with(0, 0), GIB);
    }
}
