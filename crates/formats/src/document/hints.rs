//! Hints that turn a parser's error message into one that tells a person how to fix the file.

use sunward_domain::Policy;
use sunward_domain::validation::nearest;

use super::Malformed;

/// Builds the error for a parser's `message` about a `line` of `text`, with a hint if one applies.
pub(super) fn with_hint(text: &str, line: Option<u64>, message: &str) -> Malformed {
    let typed = line.and_then(|line| text.lines().nth((line as usize).checked_sub(1)?)).unwrap_or_default();
    let message = reworded(message).unwrap_or_else(|| with_suggestion(message));
    match hint_for(typed, &message) {
        Some(hint) => Malformed::new(line, format!("{message}; {hint}")),
        None => Malformed::new(line, message),
    }
}

/// Replaces the error for a policy setting that an earlier release had with the step that upgrades the file.
pub(super) fn with_upgrade_step(error: Malformed) -> Malformed {
    let is_named = |name: &str| error.message.starts_with(&format!("unknown field `{name}`"));
    match Policy::REMOVED_SETTINGS.iter().find(|(name, _)| is_named(name)) {
        Some((name, why)) => {
            Malformed::new(error.line, format!("`{name}` is no longer a setting, because {why}; delete it"))
        }
        None => error,
    }
}

/// A plain replacement for a parser's message that was written for programmers, if `message` is one of those.
fn reworded(message: &str) -> Option<String> {
    if let Some(rest) = message.strip_prefix("duplicate mapping key: ") {
        return Some(format!("`{}` is there twice; keep one", rest.split(", set ").next()?));
    }
    if message.starts_with("multiple YAML documents") {
        return Some("a second document begins here; keep one in a file".into());
    }
    message.starts_with("tabs disallowed").then(|| "YAML allows no tab here; indent with spaces".into())
}

/// A hint for a common mistake in the line `typed`, such as a character pasted from a web page or a word
/// processor, or a decimal comma.
fn hint_for(typed: &str, message: &str) -> Option<&'static str> {
    let setting = typed.split('#').next()?;
    let value = setting.split_once(['=', ':']).map_or("", |(_, value)| value.trim());
    let is_number = |text: &str| text.parse::<f64>().is_ok();
    let is_quoted_number = !is_number(value) && is_number(value.trim_matches(['"', '\'']));
    let has_comma = value.split_once(',').is_some_and(|(whole, rest)| is_number(whole) && is_number(rest));
    let is_scalar = ["integer", "floating point", "boolean"]
        .iter()
        .any(|kind| message.starts_with(&format!("invalid type: {kind}")));
    let hints = [
        (setting.starts_with("```"), "remove the code fence"),
        (setting.contains('\u{a0}'), "the line has a no-break space, so replace it with an ordinary space"),
        (value.starts_with(['“', '”', '„', '‘', '’']), "use straight quotes"),
        (
            has_comma && !message.starts_with("unknown field"),
            "write a number with a decimal point, and without grouping",
        ),
        (is_scalar && message.ends_with("expected a string"), "put the value in quotes"),
        (is_quoted_number && message.starts_with("invalid"), "write the number without quotes"),
    ];
    hints.into_iter().find_map(|(is_there, hint)| is_there.then_some(hint))
}

/// Replaces serde's list of all known fields, in an "unknown field" message, with the most similar one.
pub(super) fn with_suggestion(message: &str) -> String {
    let suggestion = || {
        let (field, known) = message.strip_prefix("unknown field `")?.split_once("`, expected ")?;
        let known = known.trim_start_matches("one of ").split(" at line ").next()?.replace(" or ", ",");
        let nearest = nearest(field, known.split(',').map(|name| name.trim().trim_matches('`')))?;
        Some(format!("unknown field `{}`; the nearest known one is `{nearest}`", field.escape_debug()))
    };
    suggestion().unwrap_or_else(|| message.to_owned())
}
