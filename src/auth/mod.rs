//! Decides what a user may do.

mod access;

pub use self::access::{Access, Permission, Resource};
