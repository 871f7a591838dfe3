//! Numbers as people read them.

/// `1,234,567`, with decimals only where they matter.
pub fn count(value: f64) -> String {
    if value < 10.0 && value.fract() != 0.0 {
        return digits(value);
    }
    indicatif::HumanCount(value.round() as u64).to_string()
}

/// `1.23M`
pub fn compact(value: f64) -> String {
    match value {
        999_500.0.. => format!("{}M", digits(value / 1e6)),
        999.5.. => format!("{}k", digits(value / 1e3)),
        _ => digits(value),
    }
}

pub fn microseconds(value: f64) -> String {
    match value {
        999_500.0.. => format!("{} s", digits(value / 1e6)),
        999.5.. => format!("{} ms", digits(value / 1e3)),
        _ => format!("{} µs", digits(value)),
    }
}

pub fn bytes(value: f64) -> String {
    match value {
        1_048_576.0.. => format!("{} MiB", digits(value / 1_048_576.0)),
        1024.0.. => format!("{} KiB", digits(value / 1024.0)),
        _ => format!("{value} B"),
    }
}

pub fn plural(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn percent(value: f64) -> String {
    format!("{value:.0}%")
}

pub fn or_dash<T>(value: Option<T>, format: impl FnOnce(T) -> String) -> String {
    value.map_or("-".into(), format)
}

pub fn ratio(value: f64) -> String {
    format!("{}×", digits(value))
}

/// Three significant digits, without trailing zeros.
pub fn digits(value: f64) -> String {
    let scale = 10f64.powi((2.0 - value.log10().floor()).clamp(0.0, 6.0) as i32);
    ((value * scale).round() / scale).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_three_digits_across_units() {
        assert_eq!(
            [0.0, 0.1234, 41.26, 999.7, 2.5e6].map(microseconds),
            ["0 µs", "0.123 µs", "41.3 µs", "1 ms", "2.5 s"]
        );
        assert_eq!([0.5, 1_234_567.4].map(count), ["0.5", "1,234,567"]);
    }
}
