//! Passwords, stored as RabbitMQ stores them so that exported users work on either broker: four
//! bytes of salt, then the digest of the salt and the password.

use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::Digest;
use subtle::ConstantTimeEq;

const SALT_BYTES: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Hashing {
    #[default]
    Sha256,
    Sha512,
    Md5,
}

impl Hashing {
    /// Takes the name of RabbitMQ's module, or just its end, in any case.
    pub(crate) fn from_name(name: &str) -> Option<Self> {
        match name
            .to_ascii_lowercase()
            .trim_start_matches("rabbit_password_hashing_")
        {
            "sha256" | "sha-256" => Some(Self::Sha256),
            "sha512" | "sha-512" => Some(Self::Sha512),
            "md5" => Some(Self::Md5),
            _ => None,
        }
    }

    /// Tells the hash function from the length of a salted hash.
    pub(crate) fn of_hash(hash: &[u8]) -> Option<Self> {
        [Self::Sha256, Self::Sha512, Self::Md5]
            .into_iter()
            .find(|hashing| SALT_BYTES + hashing.digest(b"", b"").len() == hash.len())
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Sha256 => "rabbit_password_hashing_sha256",
            Self::Sha512 => "rabbit_password_hashing_sha512",
            Self::Md5 => "rabbit_password_hashing_md5",
        }
    }

    fn digest(self, salt: &[u8], password: &[u8]) -> Vec<u8> {
        fn digest<D: Digest>(salt: &[u8], password: &[u8]) -> Vec<u8> {
            D::new()
                .chain_update(salt)
                .chain_update(password)
                .finalize()
                .to_vec()
        }
        match self {
            Self::Sha256 => digest::<sha2::Sha256>(salt, password),
            Self::Sha512 => digest::<sha2::Sha512>(salt, password),
            Self::Md5 => digest::<md5::Md5>(salt, password),
        }
    }
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Password {
    pub(crate) hashing: Hashing,
    /// Empty for a user who cannot log in with a password.
    pub(crate) hash: Vec<u8>,
}

impl Password {
    /// Hashes a password with a fresh salt.
    pub(crate) fn new(hashing: Hashing, password: &[u8]) -> Self {
        let salt: [u8; SALT_BYTES] = getrandom::u32()
            .expect("the kernel gives random bytes")
            .to_le_bytes();
        Self {
            hashing,
            hash: [&salt[..], &hashing.digest(&salt, password)].concat(),
        }
    }

    /// A password that nothing matches.
    pub(crate) fn none(hashing: Hashing) -> Self {
        Self {
            hashing,
            hash: Vec::new(),
        }
    }

    /// Compares in constant time. As in RabbitMQ, an empty password is never right.
    pub(crate) fn matches(&self, password: &[u8]) -> bool {
        let (salt, digest) = self.hash.split_at_checked(SALT_BYTES).unwrap_or_default();
        bool::from(self.hashing.digest(salt, password).ct_eq(digest)) && !password.is_empty()
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Password")
            .field("hashing", &self.hashing)
            .finish_non_exhaustive()
    }
}
