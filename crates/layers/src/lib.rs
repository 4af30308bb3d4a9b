//! Layers of files, in the form that overlayfs reads with its `userxattr` option.
//!
//! An image, a snapshot and a set of changes are each made of layers. What a layer holds is hostile input, so it
//! is handled by descriptor, with no link followed, and in a confined [`job`].

pub mod copy;
pub mod file_copy;
pub mod job;
pub mod marks;
pub mod measure;
pub mod snapshot;
mod stack;
pub mod stream;
pub mod walk;

pub use stack::{LayerStack, MAX_LAYERS, UpperLayer};
