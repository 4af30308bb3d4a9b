//! File operations. Each runs in a child of the guest, inside the instance, and so can do just what code can.

mod archive_input;
mod delete;
mod open;
mod operations;
mod pack;
mod unpack;
mod write;

pub(crate) use operations::run;
