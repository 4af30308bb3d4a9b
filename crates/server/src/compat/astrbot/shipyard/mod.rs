//! Shipyard v1, which calls a sandbox a ship.

mod operations;
mod routes;

pub(crate) use self::routes::SHIPYARD;
