//! Keeps a static binary from loading the host's name-service modules, which would crash it.

/// Has users and hosts looked up only by what the C library has built in. Call it before any thread starts.
pub fn use_built_in_name_service() {
    #[cfg(target_env = "gnu")]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(
                database: *const libc::c_char,
                services: *const libc::c_char,
            ) -> libc::c_int;
        }
        // SAFETY: it only reads. A static binary has no loader.
        if unsafe { libc::getauxval(libc::AT_BASE) } == 0 {
            for (database, services) in [(c"passwd", c"files"), (c"hosts", c"files dns")] {
                // SAFETY: both are strings that last. It fails only for want of memory.
                unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
            }
        }
    }
}
