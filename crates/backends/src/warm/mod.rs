//! Warm starts. A template is a Python that has done its imports. Its fork joins a sandbox that was made and
//! proved as any other, gives up all that the guest has given up, and is then proved equal to the guest.
//!
//! To join a sandbox it must be in a user namespace above that one's, so those are made beneath the template's.

mod adopt;
mod template;
mod view;

pub(crate) use adopt::{adopt, await_child};
pub use template::{Preload, Template};
pub(crate) use view::ENTRY_POINT;
