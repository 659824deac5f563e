//! A command line, written in files as a list of arguments or as one string for the shell.

use std::fmt;

use schemars::JsonSchema;
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};

/// A program and its arguments.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Command(pub Vec<String>);

impl Command {
    /// The script, if the command has the form `sh -c SCRIPT`. A command that was given as one string has
    /// that form.
    pub fn shell_script(&self) -> Option<&str> {
        match &self.0[..] {
            [shell, flag, script] if shell == "sh" && flag == "-c" => Some(script),
            _ => None,
        }
    }
}

impl<'de> Deserialize<'de> for Command {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(CommandVisitor)
    }
}

struct CommandVisitor;

impl<'de> Visitor<'de> for CommandVisitor {
    type Value = Command;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of words, or one string for the shell")
    }

    fn visit_str<E: de::Error>(self, script: &str) -> Result<Command, E> {
        Ok(Command(vec!["sh".into(), "-c".into(), script.into()]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, words: A) -> Result<Command, A::Error> {
        let words = Box::<[String]>::deserialize(de::value::SeqAccessDeserializer::new(words))?;
        Ok(Command(words.into()))
    }
}

impl JsonSchema for Command {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Command".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": ["array", "string"], "items": { "type": "string" } })
    }
}
