//! Finds interpreters and compilers on the host, and the least that a sandbox must see to run them.
//!
//! Everything is decided by reading files. Nothing is run on the host, since a shim or a venv may
//! hold what an earlier workload wrote.

mod caller;
mod distributions;
mod env_managers;
mod files;
#[cfg(test)]
mod fixture;
mod install;
mod java;
mod javascript;
mod layout;
mod names;
mod narrowing;
mod needs;
mod on_path;
mod python;
mod recipe;
mod rustup;
mod search;
mod standalone;
mod tool_versions;
mod toolchain;
mod user_packages;
mod venv;
mod versions;
mod volta;
mod writable;

pub use caller::HostEnvironment;
pub use on_path::{Mentions, starts_other_programs};
pub use recipe::{recipe, shell_text};
pub use toolchain::Toolchain;
