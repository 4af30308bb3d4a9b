//! File operations. Each runs in a child of the guest, inside the instance, and so can do just what code can.
//! `unforked` is the exception, for an instance that is at a limit.

mod archive_input;
mod delete;
mod make_folder;
mod open;
mod operations;
mod pack;
mod status;
pub(crate) mod unforked;
mod unpack;
mod write;

pub use make_folder::LEADING_FOLDER_MODE;
pub(crate) use operations::{errno, is_out_of_reach, open_listing, run};
pub(crate) use status::status_of;
pub(crate) use write::{CREATING_SUFFIX, REPLACING_SUFFIX, TEMPORARY_PREFIX};
