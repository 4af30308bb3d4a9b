//! What programs that were built with a sanitizer need to be told.

/// For a sandbox that denies `ptrace`. LeakSanitizer traces its own process as that exits, and fails the program
/// if it cannot. AddressSanitizer reads this variable too, so a workload's `ASAN_OPTIONS` do not undo it.
pub(crate) fn no_leak_check() -> (String, String) {
    ("LSAN_OPTIONS".into(), "detect_leaks=0".into())
}
