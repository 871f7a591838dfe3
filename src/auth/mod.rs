//! Decides what a user may do.

mod access;

pub(crate) use self::access::{Access, Permission, Resource};
