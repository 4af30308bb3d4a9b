//! Host and user lookups for the static binary.
//!
//! glibc's own would load the modules that the host's `nsswitch.conf` names, which can crash a static binary.
//! So its link sends every call of `getaddrinfo` and `getpwuid_r` here instead (`--wrap`, in the `shutfast`
//! crate's build script). That covers the standard library and every dependency. A dynamic binary uses none of this.

mod addrinfo;
mod dns;
mod hosts;
mod users;
