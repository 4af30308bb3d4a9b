//! What lies between a parent and a process that sets itself up: starting it ([`spawn`], [`siblings`]),
//! naming the [`descriptors`] that it is sent, wording a failed step ([`error`]),
//! and carrying that back ([`reply`]). [`machine`] is plain data that travels with a plan.

pub mod descriptors;
pub mod error;
pub mod machine;
pub mod reply;
pub mod siblings;
pub mod spawn;
