//! File operations. Each runs in a child of the guest, inside the instance, and so can do just what code can.

mod archive_input;
mod delete;
mod make_folder;
mod open;
mod operations;
mod pack;
mod unpack;
mod write;

pub use make_folder::LEADING_FOLDER_MODE;
pub(crate) use operations::run;
