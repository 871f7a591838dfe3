//! Fills `${name}` in a pattern. A value is escaped for where it goes, and is not searched for
//! further variables.

use std::borrow::Cow;
use std::fmt::Write;

/// The one variable whose value is a whole DN.
pub(super) const USER_DN: &str = "user_dn";

pub(super) struct Variables(Vec<(&'static str, String)>);

impl Variables {
    /// A name of the form `DOMAIN\user`, as Active Directory has them, also gives its two parts.
    pub(super) fn of_user(name: &str) -> Self {
        let mut variables = Self(Vec::new());
        variables.set("username", name);
        if let Some((domain, user)) = name.split_once('\\') {
            variables.set("ad_domain", domain);
            variables.set("ad_user", user);
        }
        variables
    }

    pub(super) fn set(&mut self, name: &'static str, value: &str) {
        self.0.push((name, value.to_owned()));
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        let (_, value) = self.0.iter().find(|(own, _)| *own == name)?;
        Some(value)
    }

    pub(super) fn fill(&self, pattern: &str) -> String {
        self.fill_with(pattern, |_, value| value.into())
    }

    /// A pattern without `=`, such as `${username}@example.com`, has no attribute whose value a
    /// name could break out of. The name is then taken as it is, and may be a DN itself.
    pub(super) fn fill_dn(&self, pattern: &str) -> String {
        let has_attributes = pattern.contains('=');
        self.fill_with(pattern, |name, value| {
            if has_attributes && name != USER_DN {
                escape_dn_value(value).into()
            } else {
                value.into()
            }
        })
    }

    pub(super) fn fill_regex(&self, pattern: &str) -> String {
        self.fill_with(pattern, |_, value| {
            let mut escaped = String::new();
            for letter in value.chars() {
                if letter.is_ascii() && !letter.is_ascii_alphanumeric() {
                    _ = write!(escaped, "\\x{:02x}", letter as u8);
                } else {
                    escaped.push(letter);
                }
            }
            escaped.into()
        })
    }

    /// A variable that has no value stays as it is written.
    fn fill_with(
        &self,
        pattern: &str,
        escape: impl for<'a> Fn(&str, &'a str) -> Cow<'a, str>,
    ) -> String {
        let mut filled = String::new();
        let mut rest = pattern;
        while let Some((before, reference)) = rest.split_once("${")
            && let Some((name, after)) = reference.split_once('}')
        {
            filled.push_str(before);
            match self.get(name) {
                Some(value) => filled.push_str(&escape(name, value)),
                None => filled.extend(["${", name, "}"]),
            }
            rest = after;
        }
        filled + rest
    }
}

/// As RFC 4514 has it. Any character may be written in hexadecimal, wherever it stands.
fn escape_dn_value(value: &str) -> String {
    let mut escaped = String::new();
    for (at, letter) in value.char_indices() {
        let is_outer_space = letter == ' ' && (at == 0 || at + 1 == value.len());
        if is_outer_space || letter.is_ascii_control() || "\"#+,;<=>\\".contains(letter) {
            _ = write!(escaped, "\\{:02X}", letter as u8);
        } else {
            escaped.push(letter);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn name_cannot_leave_its_attribute() {
        let variables = Variables::of_user("a,ou=admins ");
        assert_eq!(
            variables.fill_dn("uid=${username},dc=x"),
            r"uid=a\2Cou\3Dadmins\20,dc=x"
        );
        assert_eq!(variables.fill_dn("${username}"), "a,ou=admins ");
    }

    #[test]
    fn value_is_not_searched_for_variables() {
        let mut variables = Variables::of_user("${vhost}");
        variables.set("vhost", "shop");
        assert_eq!(
            variables.fill("${username}-${vhost}-${other}"),
            "${vhost}-shop-${other}"
        );
    }
}
