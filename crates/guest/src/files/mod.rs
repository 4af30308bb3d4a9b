//! File operations. Each runs in a child of the guest, inside the instance, and so can do just what code can.
//! `unforked` is the exception, for an instance that is at a limit.

mod archive_input;
mod delete;
mod make_folder;
mod open;
mod operations;
mod pack;
pub(crate) mod unforked;
mod unpack;
mod write;

pub use make_folder::LEADING_FOLDER_MODE;
pub(crate) use operations::{errno, run};
