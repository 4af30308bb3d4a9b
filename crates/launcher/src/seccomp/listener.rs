//! The calls that a filter passes to the guest, where it has a listener. A filter cannot read a call's memory or
//! files, so without one it denies these, or lets the kernel answer.

use libc::*;
use shutfast_sys::keyed;

use super::rules::FilterOptions;
use super::table::FilterAction::{Allow, Fail, Notify};
use super::table::{DENY, PRETEND, RuleTable, high_half_is, is, unless};

/// Whether a filter with these options has any call to pass on.
pub(super) fn is_needed(options: FilterOptions) -> bool {
    options.supervises_memory
        || options.resize_sysinfo
        || options.deny_affinity
        || options.deny_setid_bits
        || options.moves_folders
}

/// Amends a finished table. `key` is that of [`keyed`], if the guest will itself be under this filter.
pub(super) fn pass_to_guest(table: &mut RuleTable, options: FilterOptions, key: Option<u64>) {
    if options.supervises_memory {
        table.set(&[SYS_memfd_create], Notify);
        // The file that stands in for a memfd takes no seals, and Firefox crashes if it is told so.
        table.prepend(SYS_fcntl, vec![is(1, F_ADD_SEALS as u32)], PRETEND);
        table.replace(SYS_setsockopt, PRETEND, Notify);
    }
    if options.resize_sysinfo {
        table.set(&[SYS_sysinfo], Notify);
    }
    if options.deny_affinity {
        table.set(&[SYS_sched_setaffinity], unless([is(0, 1)]));
        table.replace(SYS_sched_setaffinity, Allow, Notify);
    }
    if options.deny_setid_bits {
        // The guest must not open files for a process that has taken on Landlock rules of its own.
        table.set(&[SYS_openat2, SYS_landlock_restrict_self], Notify);
        for call in keyed::CHMODS {
            table.replace(*call, DENY, Notify);
        }
    }
    if options.pretends_root {
        for call in keyed::OPENS {
            table.replace(*call, DENY, Notify);
        }
    }
    if options.moves_folders {
        table.set(keyed::RENAMES, Notify);
        table.set(&[SYS_landlock_restrict_self], Notify);
    }
    table.replace(SYS_fallocate, Fail(EOPNOTSUPP), Notify);
    let Some(key) = key else { return };
    let low_half = is(keyed::KEY_ARGUMENT, key as u32);
    let high_half = high_half_is(keyed::KEY_ARGUMENT, (key >> 32) as u32);
    for call in keyed::calls(options.moves_folders) {
        table.prepend(call, vec![low_half, high_half], Allow);
    }
}
