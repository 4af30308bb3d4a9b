//! The two protocols of AstrBot's sandbox booters, Shipyard Neo and Shipyard v1.

mod execution;
mod health;
mod neo;
mod paths;
mod shipyard;
mod upload;

pub(super) use self::neo::SHIPYARD_NEO;
pub(super) use self::shipyard::SHIPYARD;
