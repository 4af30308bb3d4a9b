//! Warm starts on the `native` back end. A template is a Python process that has done its imports.
//!
//! An instance is built and verified as usual. A fork of the template then joins it and takes on the same
//! restrictions as its guest. The host verifies that the two are equal before the fork is given any work.
//!
//! A process can join only user namespaces beneath its own, so the template and its instances all come from one
//! resident launcher, whose namespaces the template shares.

mod adopt;
mod opener;
mod setup;
mod template;

pub(crate) use adopt::{adopt, await_child};
pub(crate) use opener::IdleOpener;
pub(crate) use setup::ENTRY_POINT;
pub use template::{Preload, Template};
