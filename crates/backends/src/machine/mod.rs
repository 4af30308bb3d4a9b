//! The size of machine that a sandbox's programs see, so that they fit their heaps and thread pools to its limits.
//! `size` decides the memory and the CPUs, and `files` words them as the kernel's files do.

mod files;
mod size;

pub(crate) use files::view;
pub(crate) use size::{MachineSize, choose_cpus, cpus_that_fit};
