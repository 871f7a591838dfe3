//! Decides who a client is, and what it may do.
//!
//! [`Credentials`] are checked once, and yield a [`Principal`]. A principal has an [`Access`] for
//! each vhost that it may use, and every permission check goes through that. Nothing here does I/O.

mod access;
mod credentials;
mod principal;

pub(crate) use self::access::{Access, Permission, Resource};
pub(crate) use self::credentials::Credentials;
pub(crate) use self::principal::Principal;
