//! Finds interpreters and compilers on the host, and the least that a sandbox must see to run them.
//!
//! Everything is decided by reading files. Nothing is run on the host, since a shim or a venv may
//! hold what an earlier workload wrote.

mod caller;
mod files;
#[cfg(test)]
mod fixture;
mod install;
mod java;
mod javascript;
mod layout;
mod pyenv;
mod python;
mod recipe;
mod rustup;
mod search;
mod toolchain;
mod venv;
mod writable;

pub use caller::HostEnvironment;
pub use recipe::{recipe, shell_text};
pub use toolchain::Toolchain;
