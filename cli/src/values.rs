//! Values on the command line, read as people type them.

use std::time::Duration;

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.trim().trim_end_matches(['s', 'S']).trim_end().parse().ok();
    number
        .and_then(|number| Duration::try_from_secs_f64(number).ok())
        .ok_or("give a number of seconds, such as 30 or 0.5")
}

/// As [`seconds`], for a time that is neither nothing nor unreasonable.
pub fn up_to_an_hour(text: &str) -> Result<Duration, &'static str> {
    let fits = |time: &Duration| (Duration::from_millis(1)..=Duration::from_secs(3600)).contains(time);
    seconds(text).ok().filter(fits).ok_or("give a number of seconds from 0.001 to 3600")
}

/// A provider's name.
pub fn name(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_ascii_lowercase()).filter(|name| !name.is_empty()).ok_or("give a name")
}

/// The one of `names` that `text` is likely to be a slip for.
pub fn likeliest<'a>(text: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let text = text.to_ascii_lowercase();
    let distances = names.into_iter().map(|name| (strsim::osa_distance(&text, &name.to_ascii_lowercase()), name));
    distances.filter(|&(distance, name)| distance <= 2 && 3 * distance <= name.len()).min().map(|(_, name)| name)
}
