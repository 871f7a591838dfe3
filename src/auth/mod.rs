//! Decides who a client is, and what it may do.
//!
//! A [`LoginAttempt`] is checked once, and yields a [`Principal`]. A principal has an [`Access`]
//! for each vhost that it may use, and every permission check goes through that.
//!
//! Only [`backends`] does I/O, on a thread of its own. Whatever needs it is a [`Request`]:
//!
//! - a login that the catalog alone cannot decide;
//! - a check for a user whose permissions are kept by a directory or a web service. Such a check
//!   fails as undecided, and leaves its question in the caller's [`Verdicts`]. The caller sends
//!   that, records the answer, and makes the check again.

mod access;
pub(crate) mod backends;
mod login;
mod principal;
mod request;
mod sasl;
mod scopes;
mod verdicts;

pub(crate) use self::access::{Access, Permission, Resource};
pub use self::backends::BackendService;
pub(crate) use self::login::{LoginAttempt, Proof};
pub use self::principal::Principal;
pub use self::request::{Reply, Request};
pub(crate) use self::verdicts::{Inquiry, Verdicts};
