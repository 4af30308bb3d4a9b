//! What lies between a parent and a process that sets itself up: starting it ([`spawn`]), naming the
//! [`descriptors`] that it is sent, wording a failed step ([`error`]), and carrying that back ([`reply`]).

pub mod descriptors;
pub mod error;
pub mod reply;
pub mod spawn;
