//! Finds the configuration files and reads their lines. It knows the syntax of `rabbitmq.conf` and
//! none of its keys. A line may hold a password, so no message quotes a value.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::problem::Origin;
use super::settings::Settings;
use super::{Environment, erlang, unsupported_keys};

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_KEY_BYTES: usize = 512;
/// Stands around a value of several lines.
const LONG_QUOTE: &str = "'''";
const EXPECTED_LINE: &str = "expected `key = value`";

/// Reads the main file and then `conf.d` in name order, so that later files win, and then
/// RabbitMQ's other files. Returns those of the first two kinds.
pub(super) fn read_all(
    flag: Option<&Path>,
    env: &Environment,
    settings: &mut Settings,
) -> Vec<PathBuf> {
    let main = main_file(flag, env);
    let mut files = Vec::new();
    match &main {
        // RabbitMQ's variable names the place for a file, and is often set where there is none.
        Some(path) if flag.is_none() && matches!(path.try_exists(), Ok(false)) => {
            settings.warn_at(
                Origin::File(path.as_path().into()),
                "RABBITMQ_CONFIG_FILE names no file".to_owned(),
            );
        }
        Some(path) => files.push(path.clone()),
        None => {}
    }
    match extra_files(main.as_deref(), env) {
        Ok(paths) => files.extend(paths.into_iter().filter(|path| Some(path) != main.as_ref())),
        Err(error) => settings.fail_at(
            Origin::Nowhere,
            format!("cannot list the extra configuration files: {error}"),
        ),
    }
    for path in &files {
        read_conf_file(path, env, settings);
    }
    read_other_formats(main.as_deref(), env, settings);
    files
}

pub(super) fn main_file(flag: Option<&Path>, env: &Environment) -> Option<PathBuf> {
    flag.map(Path::to_owned)
        .or_else(|| env.get("RABBITMQ_CONFIG_FILE").map(with_optional_extension))
}

/// The files that `RABBITMQ_CONFIG_FILES` names, or else those in `conf.d` beside the main file.
fn extra_files(main: Option<&Path>, env: &Environment) -> io::Result<Vec<PathBuf>> {
    match (env.get("RABBITMQ_CONFIG_FILES"), main) {
        (Some(directory), _) if Path::new(directory).is_dir() => {
            conf_files_in(Path::new(directory))
        }
        (Some(pattern), _) => files_matching(pattern),
        (None, Some(main)) => conf_files_in(&main.with_file_name("conf.d")),
        (None, None) => Ok(Vec::new()),
    }
}

/// Reads `rabbitmq.config`, `advanced.config` and `rabbitmq-env.conf`, where they exist.
fn read_other_formats(main: Option<&Path>, env: &Environment, settings: &mut Settings) {
    let named_or_beside = |variable, name| {
        let named = env.get(variable).map(PathBuf::from);
        named.or_else(|| main.map(|path| path.with_file_name(name)))
    };
    // RabbitMQ takes the older form of the main file, in Erlang terms, if it finds one.
    let older = main
        .map(|path| path.with_extension("config"))
        .filter(|path| Some(path.as_path()) != main);
    let advanced = named_or_beside("RABBITMQ_ADVANCED_CONFIG_FILE", "advanced.config");
    for path in [older, advanced].into_iter().flatten() {
        if let Some(text) = read_if_present(&path, settings) {
            erlang::read_file(&text, &Origin::File(path.into()), settings);
        }
    }
    if let Some(path) = named_or_beside("RABBITMQ_CONF_ENV_FILE", "rabbitmq-env.conf")
        && let Some(text) = read_if_present(&path, settings)
    {
        env.check_env_file(&text, &path, settings);
    }
}

/// It is an error if the file may exist but cannot be read, since its settings may bear on safety.
fn read_if_present(path: &Path, settings: &mut Settings) -> Option<String> {
    match path.try_exists() {
        Ok(false) => None,
        Ok(true) | Err(_) => read_text(path, settings),
    }
}

fn with_optional_extension(name: &str) -> PathBuf {
    let extended = PathBuf::from(format!("{name}.conf"));
    if !Path::new(name).is_file() && extended.exists() {
        extended
    } else {
        name.into()
    }
}

fn conf_files_in(directory: &Path) -> io::Result<Vec<PathBuf>> {
    files_matching(&format!(
        "{}/*.conf",
        glob::Pattern::escape(&directory.to_string_lossy())
    ))
}

fn files_matching(pattern: &str) -> io::Result<Vec<PathBuf>> {
    // Editors and macOS leave hidden files that end in `.conf`.
    let options = glob::MatchOptions {
        require_literal_leading_dot: true,
        ..glob::MatchOptions::new()
    };
    glob::glob_with(pattern, options)
        .map_err(io::Error::other)?
        .collect::<Result<_, _>>()
        .map_err(io::Error::other)
}

fn read_text(path: &Path, settings: &mut Settings) -> Option<String> {
    let mut bytes = Vec::new();
    let problem = match File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
    {
        Err(error) => format!("cannot read the file: {error}"),
        Ok(length) if length as u64 > MAX_FILE_BYTES => {
            "a configuration file may be at most 1 MiB".to_owned()
        }
        Ok(_) => return Some(encoding_rs::UTF_8.decode(&bytes).0.into_owned()),
    };
    settings.fail_at(Origin::File(path.into()), problem);
    None
}

fn read_conf_file(path: &Path, env: &Environment, settings: &mut Settings) {
    let Some(text) = read_text(path, settings) else {
        return;
    };
    let path: Arc<Path> = path.into();
    if text.contains('\0') {
        return settings.fail_at(
            Origin::File(path),
            "this is not UTF-8 text: save the file as UTF-8".to_owned(),
        );
    }
    let lines = text
        .lines()
        .flat_map(|line| line.trim_end_matches('\r').split('\r'));
    let mut lines = lines.enumerate();
    while let Some((index, line)) = lines.next() {
        let origin = Origin::Line(path.clone(), index + 1);
        // Joining files leaves their byte order marks in the middle, and copying from a page leaves
        // zero-width spaces.
        let line =
            line.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}'));
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        if line.starts_with(['[', '{', '%']) {
            let text = "this looks like Erlang terms, JSON or an INI section, but Lepus reads only `key = value` lines";
            return settings.fail_at(origin, text.to_owned());
        }
        let result = match start_of_long_value(line) {
            Some((key, first)) => long_value(key, first, lines.by_ref().map(|(_, line)| line))
                .and_then(|value| read_setting(Line::new(key, &value)?, &origin, env, settings)),
            None => Line::parse(line).and_then(|line| read_setting(line, &origin, env, settings)),
        };
        if let Err(text) = result {
            settings.fail_at(origin, text);
        }
    }
}

/// The key, and what follows the quotes, of a line `key = '''`.
fn start_of_long_value(line: &str) -> Option<(&str, &str)> {
    let (key, rest) = line.split_once('=')?;
    Some((key.trim_end(), rest.trim_start().strip_prefix(LONG_QUOTE)?))
}

/// The text up to the closing quotes, which may be on any later line.
fn long_value<'a>(
    key: &str,
    first: &'a str,
    later: impl Iterator<Item = &'a str>,
) -> Result<String, String> {
    let mut value = String::new();
    for line in [first].into_iter().chain(later) {
        if let Some((last, _comment)) = line.split_once(LONG_QUOTE) {
            value.push_str(last);
            return Ok(value.trim().to_owned());
        }
        value.extend([line, "\n"]);
    }
    Err(format!(
        "the {LONG_QUOTE} around {key:.80}'s value is not closed"
    ))
}

/// Adds the setting of one line.
fn read_setting(
    line: Line,
    origin: &Origin,
    env: &Environment,
    settings: &mut Settings,
) -> Result<(), String> {
    let value = substitute(&line, env)?;
    let key = line.key;
    if line.comment_touches_value {
        let text =
            format!("the value of {key} ends at the #; put it in single quotes to keep the rest");
        settings.warn_at(origin.clone(), text);
    }
    settings.insert(key, &value, origin.clone());
    // A backend checks its own passwords, and only if it is in use.
    let is_password = key.ends_with("_pass") || key.ends_with(".password");
    if is_password && !key.starts_with("auth_") && !unsupported_keys::is_ignored(key) {
        settings.refuse_encrypted(key, &value);
    }
    Ok(())
}

struct Line<'a> {
    key: &'a str,
    value: &'a str,
    /// A `#` follows the value with no space between, so it may have been meant as part of the
    /// value.
    comment_touches_value: bool,
}

impl<'a> Line<'a> {
    fn new(key: &'a str, value: &'a str) -> Result<Line<'a>, String> {
        if !is_key(key) {
            return Err(EXPECTED_LINE.to_owned());
        }
        if key.contains(char::REPLACEMENT_CHARACTER) || value.contains(char::REPLACEMENT_CHARACTER)
        {
            return Err("this line is not UTF-8: save the file as UTF-8".to_owned());
        }
        Ok(Line {
            key,
            value,
            comment_touches_value: false,
        })
    }

    fn parse(line: &'a str) -> Result<Line<'a>, String> {
        if line.starts_with(';') || line.starts_with("//") {
            return Err("a comment must start with #".to_owned());
        }
        let (key, rest) = line
            .split_once('=')
            .map(|(key, rest)| (key.trim_end(), rest.trim_start()))
            .filter(|(key, _)| is_key(key))
            .ok_or(EXPECTED_LINE)?;

        let mut comment_touches_value = false;
        let value = if let Some(quoted) = rest.strip_prefix('\'') {
            until_closing_quote(quoted)
                .ok_or_else(|| format!("the quote around {key}'s value is not closed"))?
        } else if rest.is_empty() || rest.starts_with('#') {
            return Err(format!("{key} has no value"));
        } else if let Some((value, _comment)) = rest.split_once('#') {
            comment_touches_value = !value.ends_with(char::is_whitespace);
            value.trim_end()
        } else {
            rest.trim_end()
        };
        Ok(Line {
            comment_touches_value,
            ..Line::new(key, value)?
        })
    }
}

fn is_key(key: &str) -> bool {
    let is_forbidden = |c: char| c.is_whitespace() || c.is_control() || matches!(c, '#' | ':');
    (1..=MAX_KEY_BYTES).contains(&key.len()) && !key.contains(is_forbidden)
}

/// The text up to the first quote that only a comment follows.
fn until_closing_quote(text: &str) -> Option<&str> {
    let closes =
        |at: &usize| matches!(text[at + 1..].trim_start().chars().next(), None | Some('#'));
    text.match_indices('\'')
        .map(|(at, _)| at)
        .find(closes)
        .map(|at| &text[..at])
}

/// Replaces each `$(NAME)`. What a variable holds is not searched again.
fn substitute(line: &Line, env: &Environment) -> Result<String, String> {
    let mut value = String::new();
    let mut rest = line.value;
    while let Some((before, reference)) = rest.split_once("$(")
        && let Some((name, after)) = reference.split_once(')')
    {
        let name = name.trim();
        let unset = || {
            format!(
                "{} uses the environment variable {name}, which is unset or empty",
                line.key
            )
        };
        value.extend([before, env.get(name).ok_or_else(unset)?]);
        if value.len() as u64 > MAX_FILE_BYTES {
            return Err(format!("the value of {} is over 1 MiB", line.key));
        }
        rest = after;
    }
    Ok(value + rest)
}
