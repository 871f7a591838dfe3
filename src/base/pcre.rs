//! Rewrites a regular expression from the syntax of PCRE, which RabbitMQ uses, into that of
//! `fancy_regex`. What has no counterpart is left as it is, for that engine to refuse.

use std::fmt::Write;

use fancy_regex::Regex;

/// Spelling a property out is slow, so any beyond this many are left as they are.
const MAX_PROPERTIES: u32 = 32;

const HORIZONTAL_SPACE: &str = r"\t\x20\xA0";
const VERTICAL_SPACE: &str = r"\x0A-\x0D\x85";

/// Options at the start of a pattern that change nothing about matching a name.
const IDLE_OPTIONS: &[&str] = &[
    "(*CR)",
    "(*LF)",
    "(*CRLF)",
    "(*ANY)",
    "(*ANYCRLF)",
    "(*BSR_ANYCRLF)",
    "(*BSR_UNICODE)",
    "(*NO_START_OPT)",
    "(*NO_AUTO_POSSESS)",
];
const UNICODE_OPTIONS: &[&str] = &["(*UTF8)", "(*UTF)", "(*UCP)"];

/// Pieces that are spelt differently, or that have no effect.
const REPLACEMENTS: &[(&str, &str)] = &[
    ("[[:<:]]", r"\b(?=\w)"),
    ("[[:>:]]", r"\b(?<=\w)"),
    ("(?|", "(?:"),
    ("(?)", ""),
    ("(?J)", ""),
    ("(?X)", ""),
    (r"\E", ""),
];

pub(crate) struct Translated {
    pub(crate) expression: String,
    /// Whether it works on characters. Otherwise it works on bytes.
    pub(crate) is_unicode: bool,
}

struct Translator<'a> {
    rest: &'a str,
    is_unicode: bool,
    /// How many capturing groups have begun.
    group_count: u32,
    /// How many classes have been spelt out for `\p` and `\P`.
    property_count: u32,
}

/// What an escape stands for, or one item of a character class.
enum Item {
    /// A byte, or in Unicode mode a character.
    Literal(u32),
    /// Text that means the same inside a class and outside one.
    Set(String),
}

pub(crate) fn translate(pattern: &str) -> Translated {
    let mut translator = Translator {
        rest: pattern,
        is_unicode: false,
        group_count: 0,
        property_count: 0,
    };
    loop {
        if translator.skip_any(UNICODE_OPTIONS) {
            translator.is_unicode = true;
        } else if !translator.skip_any(IDLE_OPTIONS) {
            break;
        }
    }
    let mut expression = String::new();
    while !translator.rest.is_empty() {
        expression += &translator.next_piece();
    }
    Translated {
        expression,
        is_unicode: translator.is_unicode,
    }
}

impl<'a> Translator<'a> {
    /// Translates the next piece outside a character class.
    fn next_piece(&mut self) -> String {
        if let Some((_, new)) = REPLACEMENTS.iter().find(|(old, _)| self.skip(old)) {
            return (*new).into();
        }
        if self.skip(r"\Q") {
            let quoted = self.take_quoted();
            return fancy_regex::escape(quoted).replace(' ', r"\x20");
        }
        if let Some(comment) = self.take_enclosed("(?#", ')') {
            return format!("(?#{comment})");
        }
        match self.take_char() {
            Some('\\') => self.escape(),
            Some('[') => self.class(),
            Some('{') if !starts_repeat(self.rest) => r"\{".into(),
            Some('(') => {
                self.group_count += u32::from(!self.rest.starts_with(['?', '*']));
                "(".into()
            }
            other => other.map(String::from).unwrap_or_default(),
        }
    }

    /// Translates what follows a backslash outside a character class.
    fn escape(&mut self) -> String {
        if let Some(group) = self.take_back_reference() {
            return format!(r"\k<{group}>");
        }
        if self.skip_any(&["C", "X"]) {
            return "(?s:.)".into();
        }
        let mut ahead = self.rest.chars();
        match ahead.next() {
            Some(letter) if "AbBGgKkNRZz".contains(letter) => {
                self.rest = ahead.as_str();
                format!(r"\{letter}")
            }
            // Outside a class a character stays whole, as it does without a backslash.
            Some(other) if !other.is_ascii() => String::new(),
            Some(_) => self.escaped_item().to_text(),
            None => r"\".into(),
        }
    }

    /// The number or name in `\1`, `\g1`, `\g{1}` or `\k{name}`, after the backslash.
    fn take_back_reference(&mut self) -> Option<&'a str> {
        let enclosed = self.take_enclosed("g{", '}');
        if let Some(group) = enclosed.or_else(|| self.take_enclosed("k{", '}')) {
            return Some(group);
        }
        let after_g = self.rest.strip_prefix('g');
        let text = after_g.unwrap_or(self.rest);
        let after = text.trim_start_matches(|c: char| c.is_ascii_digit());
        let digits = &text[..text.len() - after.len()];
        let number: u32 = digits.parse().ok()?;
        // Any other number is the octal code of a byte.
        let is_reference =
            after_g.is_some() || (!digits.starts_with('0') && number <= self.group_count.max(7));
        is_reference.then(|| {
            self.rest = after;
            digits
        })
    }

    /// Translates what follows a `[`. Every literal is written as its code, since the other engine
    /// gives a meaning to `[`, `&&`, `--` and `~~` in a class.
    fn class(&mut self) -> String {
        let mut text = String::from(if self.skip("^") { "[^" } else { "[" });
        let mut is_first = true;
        // Whether the last item is a literal that can begin a range.
        let mut may_begin_range = false;
        let mut is_in_range = false;
        while !self.rest.is_empty() {
            if !is_first && self.skip("]") {
                return text + "]";
            }
            is_first = false;
            if may_begin_range && !self.rest.starts_with("-]") && self.skip("-") {
                may_begin_range = false;
                is_in_range = true;
            }
            for item in self.class_items() {
                let is_literal = matches!(item, Item::Literal(_));
                if is_in_range {
                    text += if is_literal { "-" } else { r"\x2D" };
                }
                text += &item.to_text();
                may_begin_range = is_literal && !is_in_range;
                is_in_range = false;
            }
        }
        text
    }

    /// The next item of a class, or the several that one character or one quotation makes.
    fn class_items(&mut self) -> Vec<Item> {
        let before = self.rest;
        if let Some(name) = self.take_enclosed("[:", ']')
            && name.ends_with(':')
        {
            return vec![Item::Set(format!("[:{name}]"))];
        }
        self.rest = before;
        if self.skip(r"\Q") {
            let quoted = self.take_quoted();
            return self.literals(quoted);
        }
        if self.skip(r"\E") {
            return Vec::new();
        }
        if self.skip(r"\b") {
            return vec![Item::Literal(8)];
        }
        if self.skip(r"\") && self.rest.starts_with(|c: char| c.is_ascii()) {
            return vec![self.escaped_item()];
        }
        let character = self.take_char().map(String::from);
        self.literals(&character.unwrap_or_default())
    }

    fn literals(&self, text: &str) -> Vec<Item> {
        if self.is_unicode {
            text.chars().map(|c| Item::Literal(c.into())).collect()
        } else {
            text.bytes().map(|b| Item::Literal(b.into())).collect()
        }
    }

    /// Reads an escape that means the same inside a class and outside one, after its backslash.
    fn escaped_item(&mut self) -> Item {
        for (opening, radix) in [("x{", 16), ("o{", 8)] {
            if let Some(digits) = self.take_enclosed(opening, '}') {
                let code = u32::from_str_radix(digits, radix);
                return Item::Literal(code.unwrap_or(u32::MAX));
            }
        }
        if self.rest.starts_with(|c: char| c.is_digit(8)) {
            return Item::Literal(self.take_number(8, 3));
        }
        match self.take_char().unwrap_or('\\') {
            'x' => Item::Literal(self.take_number(16, 2)),
            'c' => {
                let letter = self.take_char().unwrap_or_default().to_ascii_uppercase();
                Item::Literal(u32::from(letter) ^ 0x40)
            }
            'a' => Item::Literal(0x07),
            't' => Item::Literal(0x09),
            'n' => Item::Literal(0x0A),
            'f' => Item::Literal(0x0C),
            'r' => Item::Literal(0x0D),
            'e' => Item::Literal(0x1B),
            'h' => Item::Set(format!("[{HORIZONTAL_SPACE}]")),
            'H' => Item::Set(format!("[^{HORIZONTAL_SPACE}]")),
            'v' => Item::Set(format!("[{VERTICAL_SPACE}]")),
            'V' => Item::Set(format!("[^{VERTICAL_SPACE}]")),
            letter @ ('p' | 'P') => self.property(letter == 'P'),
            letter if "dDsSwWuU".contains(letter) => Item::Set(format!(r"\{letter}")),
            other => Item::Literal(other.into()),
        }
    }

    /// Reads what follows `\p` or `\P`. On bytes, PCRE gives each the properties that it has in
    /// Latin-1.
    fn property(&mut self, is_negated: bool) -> Item {
        let name = match self.take_enclosed("{", '}') {
            Some(name) => name.to_owned(),
            None => self.take_char().map(String::from).unwrap_or_default(),
        };
        let letter = if is_negated == name.starts_with('^') {
            'p'
        } else {
            'P'
        };
        let property = format!(r"\{letter}{{{}}}", name.trim_start_matches('^'));
        self.property_count += 1;
        if self.property_count > MAX_PROPERTIES {
            return Item::Set(property);
        }
        let regex = match Regex::new(&property) {
            Ok(regex) if !self.is_unicode => regex,
            _ => return Item::Set(property),
        };
        // A class may not be empty, so it begins with one that matches nothing.
        let mut class = String::from(r"[[^\x00-\xFF]");
        for byte in 0..=u8::MAX {
            if regex
                .is_match(&char::from(byte).to_string())
                .unwrap_or(false)
            {
                _ = write!(class, r"\x{byte:02X}");
            }
        }
        Item::Set(class + "]")
    }

    fn skip(&mut self, prefix: &str) -> bool {
        let rest = self.rest.strip_prefix(prefix);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    fn skip_any(&mut self, prefixes: &[&str]) -> bool {
        prefixes.iter().any(|prefix| self.skip(prefix))
    }

    fn take_char(&mut self) -> Option<char> {
        let mut characters = self.rest.chars();
        let next = characters.next();
        self.rest = characters.as_str();
        next
    }

    fn take_enclosed(&mut self, opening: &str, closing: char) -> Option<&'a str> {
        let (inside, rest) = self.rest.strip_prefix(opening)?.split_once(closing)?;
        self.rest = rest;
        Some(inside)
    }

    /// The text after a `\Q`, up to its `\E` or the end.
    fn take_quoted(&mut self) -> &'a str {
        let (quoted, rest) = self.rest.split_once(r"\E").unwrap_or((self.rest, ""));
        self.rest = rest;
        quoted
    }

    /// It is 0 if there are no digits.
    fn take_number(&mut self, radix: u32, max_digits: usize) -> u32 {
        let digits = self.rest.chars().take(max_digits);
        let mut number = 0;
        for digit in digits.map_while(|c| c.to_digit(radix)) {
            number = number * radix + digit;
            self.take_char();
        }
        number
    }
}

impl Item {
    fn to_text(&self) -> String {
        match self {
            Self::Literal(code @ ..=0xFF) => format!(r"\x{code:02X}"),
            Self::Literal(code) => format!(r"\x{{{code:X}}}"),
            Self::Set(text) => text.clone(),
        }
    }
}

/// Whether what follows a `{` makes it `{2}`, `{2,}` or `{2,3}`. Any other brace is a literal.
fn starts_repeat(text: &str) -> bool {
    let is_digit = |c: char| c.is_ascii_digit();
    let after_min = text.trim_start_matches(is_digit);
    let after_max = match after_min.strip_prefix(',') {
        Some(rest) => rest.trim_start_matches(is_digit),
        None => after_min,
    };
    after_min.len() < text.len() && after_max.starts_with('}')
}
