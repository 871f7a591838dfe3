//! The kinds of value that a setting can have, and how each is read from text and written back.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use url::Url;

/// A type that a setting can have.
pub(super) trait Value: Sized {
    /// Whether every character counts. Otherwise, double quotes and spaces around the value are
    /// dropped.
    const VERBATIM: bool = false;

    /// The error says what was expected.
    fn parse(text: &str) -> Result<Self, String>;
    fn show(&self) -> String;
}

/// Implements [`Value`] for an enum whose variants are words, in any case. A variant's first word
/// is the one that is shown, and the others are aliases.
macro_rules! keywords {
    ($type:ident { $($variant:ident = $word:literal $(| $alias:literal)*),+ $(,)? }) => {
        impl $crate::config::value::Value for $type {
            fn parse(text: &str) -> Result<Self, String> {
                $(if [$word $(, $alias)*].iter().any(|word| word.eq_ignore_ascii_case(text)) {
                    return Ok(Self::$variant);
                })+
                Err(format!("one of {}", [$($word),+].join(", ")))
            }

            fn show(&self) -> String {
                match self { $(Self::$variant => $word),+ }.to_owned()
            }
        }
    };
}
pub(super) use keywords;

/// A password. It has no `Display`, and its `Debug` shows nothing of it.
#[derive(Clone)]
pub(crate) struct Secret(String);

impl Secret {
    pub(crate) fn new(text: impl Into<String>) -> Secret {
        Secret(text.into())
    }

    pub(crate) fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.show())
    }
}

impl Value for Secret {
    const VERBATIM: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        Ok(Secret::new(text))
    }

    fn show(&self) -> String {
        "<hidden>".to_owned()
    }
}

impl Value for String {
    const VERBATIM: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.to_owned())
    }

    fn show(&self) -> String {
        self.clone()
    }
}

/// A keyword in lower case. Whoever reads it checks that it is one of theirs.
pub(super) struct Word(pub String);

impl Value for Word {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(Word(text.to_ascii_lowercase()))
    }

    fn show(&self) -> String {
        self.0.clone()
    }
}

/// Text without the spaces and double quotes around it.
pub(super) struct Bare(pub String);

impl Value for Bare {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(Bare(text.to_owned()))
    }

    fn show(&self) -> String {
        self.0.clone()
    }
}

impl Value for Url {
    fn parse(text: &str) -> Result<Self, String> {
        let url = Url::parse(text).ok();
        url.filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or_else(|| "a URL that starts with http:// or https://".to_owned())
    }

    fn show(&self) -> String {
        let mut shown = self.clone();
        if shown.password().is_some() {
            _ = shown.set_password(Some("hidden"));
        }
        shown.into()
    }
}

impl Value for PathBuf {
    fn parse(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            Err("a path".to_owned())
        } else {
            Ok(text.into())
        }
    }

    fn show(&self) -> String {
        self.display().to_string()
    }
}

impl Value for bool {
    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "on" | "yes" => Ok(true),
            "false" | "off" | "no" => Ok(false),
            _ => Err("true or false".to_owned()),
        }
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

macro_rules! whole_numbers {
    ($($type:ty),+) => {$(
        impl Value for $type {
            fn parse(text: &str) -> Result<Self, String> {
                text.parse().map_err(|_| format!("a whole number from 0 to {}, in digits alone", <$type>::MAX))
            }

            fn show(&self) -> String {
                self.to_string()
            }
        }
    )+};
}
whole_numbers!(u8, u16, u32);

impl Value for f64 {
    fn parse(text: &str) -> Result<Self, String> {
        let number = text
            .parse()
            .ok()
            .filter(|number: &f64| number.is_finite() && *number >= 0.0);
        number.ok_or_else(|| "a number such as 0.6, with a decimal point".to_owned())
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

/// Thirty years, which keeps every deadline far from overflow.
pub(super) const MAX_MILLIS: u64 = 999_999_999_999;

pub(super) struct Millis(pub u64);

impl Value for Millis {
    fn parse(text: &str) -> Result<Self, String> {
        let millis = text
            .parse()
            .ok()
            .filter(|millis| (1..=MAX_MILLIS).contains(millis));
        millis
            .map(Millis)
            .ok_or_else(|| "a whole number of milliseconds above 0, such as 30000".to_owned())
    }

    fn show(&self) -> String {
        self.0.to_string()
    }
}

pub(super) struct Limit(pub Option<u64>);

impl Value for Limit {
    fn parse(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("infinity") {
            return Ok(Limit(None));
        }
        text.parse()
            .map(|most| Limit(Some(most)))
            .map_err(|_| "a whole number, or infinity".to_owned())
    }

    fn show(&self) -> String {
        self.0
            .map_or_else(|| "infinity".to_owned(), |most| most.to_string())
    }
}

pub(super) struct Size(pub u64);

impl Value for Size {
    fn parse(text: &str) -> Result<Self, String> {
        parse_size(text)
            .map(Size)
            .ok_or_else(|| "a size such as 50000000, 50MB or 2GiB".to_owned())
    }

    fn show(&self) -> String {
        self.0.to_string()
    }
}

/// Reads bytes from a size with an optional unit, in any case: `MB` or `M` is a power of 1000,
/// `MiB` or `Mi` of 1024.
pub(crate) fn parse_size(text: &str) -> Option<u64> {
    let text = text.trim();
    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    let unit = unit.trim_start().to_ascii_lowercase();
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    let (prefix, base) = match unit.strip_suffix('i') {
        Some(prefix) if !prefix.is_empty() => (prefix, 1024_u64),
        _ => (unit, 1000),
    };
    let power = ["", "k", "m", "g", "t", "p"]
        .iter()
        .position(|known| *known == prefix)?;
    let unit_bytes = base.pow(power as u32);

    match number.split_once('.') {
        None => number.parse::<u64>().ok()?.checked_mul(unit_bytes),
        // Refuses a fraction of a byte, and `1.500MB`, which in many countries means 1500 MB.
        Some((_, fraction)) if power == 0 || fraction.len() == 3 => None,
        Some(_) => {
            let bytes = (number.parse::<f64>().ok()? * unit_bytes as f64).round();
            (bytes < u64::MAX as f64).then_some(bytes as u64)
        }
    }
}

/// Every interface, IPv6 and IPv4.
pub(super) const ANY: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

impl Value for IpAddr {
    fn parse(text: &str) -> Result<Self, String> {
        let host = text
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
            .unwrap_or(text);
        // The resolver would take `127.1` or `5672` for an address, when it is surely a mistake.
        let is_name = host.contains(|c: char| c.is_ascii_alphabetic());
        let resolve = || {
            (host, 0)
                .to_socket_addrs()
                .ok()?
                .map(|address| address.ip())
                .min_by_key(IpAddr::is_ipv6)
        };
        let address = host
            .parse()
            .ok()
            .or_else(|| is_name.then(resolve).flatten());
        address.ok_or_else(|| "an IP address, or a host name that resolves".to_owned())
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

impl Value for SocketAddr {
    fn parse(text: &str) -> Result<Self, String> {
        let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
        let port = port
            .parse()
            .map_err(|_| "PORT, IP:PORT or HOST:PORT, with a port up to 65535".to_owned())?;
        let ip = if host.is_empty() {
            ANY
        } else {
            <IpAddr as Value>::parse(host)?
        };
        Ok(SocketAddr::new(ip, port))
    }

    fn show(&self) -> String {
        if self.ip() == ANY {
            self.port().to_string()
        } else {
            format!("{}:{}", self.ip(), self.port())
        }
    }
}
