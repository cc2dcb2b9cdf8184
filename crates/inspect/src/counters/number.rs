//! Reads a count as `rocprofv3` or a spreadsheet spells it, and refuses to guess.

/// A count is an integer, which resolves most ambiguous spellings. For example, `16,384` cannot
/// mean 16.384.
pub(super) fn count(text: &str) -> Result<u64, String> {
    let lowered = text.to_ascii_lowercase();
    let (mantissa, exponent) = match lowered.split_once('e') {
        Some((mantissa, exponent)) => (mantissa, exponent.parse().ok()),
        None => (lowered.as_str(), Some(0)),
    };
    let read = |mark| read_with_decimal_mark(mantissa, exponent?, mark);
    match (read('.'), read(',')) {
        (Some(Reading::Exact(a)), Some(Reading::Exact(b))) if a != b => Err(format!(
            "`{text}` could be {} or {}; save the file without thousands separators",
            a.min(b),
            a.max(b)
        )),
        (Some(Reading::Exact(count)), _) | (_, Some(Reading::Exact(count))) => Ok(count),
        (None, None) => Err(format!("`{text}` is not a whole number from 0 to 2^64")),
        _ => Err(format!(
            "`{text}` has lost its last digits, as in a spreadsheet; use the file that rocprofv3 \
             wrote"
        )),
    }
}

enum Reading {
    Exact(u64),
    Rounded,
}

fn read_with_decimal_mark(mantissa: &str, exponent: isize, mark: char) -> Option<Reading> {
    let (whole, fraction) = mantissa.split_once(mark).unwrap_or((mantissa, ""));
    let groups: Vec<_> = whole
        .split(['.', ',', ' ', '\'', '\u{a0}', '\u{202f}'])
        .collect();
    let grouped = groups.len() == 1
        || (exponent == 0
            && (1..=3).contains(&groups[0].len())
            && !groups[0].starts_with('0')
            && groups[1..].iter().all(|group| group.len() == 3));
    let whole = groups.concat();
    let digits = format!("{whole}{fraction}");
    if !grouped || whole.is_empty() || !digits.bytes().all(|digit| digit.is_ascii_digit()) {
        return None;
    }
    if digits.bytes().all(|digit| digit == b'0') {
        return Some(Reading::Exact(0));
    }
    let point = whole.len().checked_add_signed(exponent)?;
    let Some((count, rest)) = digits.split_at_checked(point) else {
        return Some(Reading::Rounded);
    };
    let count = count.parse().ok()?;
    (rest.bytes().all(|digit| digit == b'0')).then_some(Reading::Exact(count))
}
