//! Exec sessions, which run a command inside a running job. Every request is safe to repeat.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use sunward_domain::JobId;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExecRequest {
    pub id: JobId,
    /// The rank (node) of a gang on which to run the command.
    #[serde(default)]
    pub rank: u16,
    /// The session's id. The caller chooses it, and sends the same id in every request about one command.
    pub session: String,
    pub step: ExecStep,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum ExecStep {
    /// Starts the command, or a shell if the command is empty.
    Open {
        command: Vec<String>,
        terminal: Option<Terminal>,
    },
    /// Sends input to the command. Inputs are numbered from 0, and a repeated number is ignored.
    Write {
        number: u64,
        input: ExecInput,
    },
    /// Reads the outputs from number `from` on, waiting up to a second for one. A session that is not read
    /// for 30 seconds is closed.
    Read {
        from: u64,
    },
    Close,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Terminal {
    /// The value of the `TERM` variable.
    pub kind: String,
    pub size: TerminalSize,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum ExecInput {
    Stdin(Base64),
    Resize(TerminalSize),
    End,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct ExecReply {
    pub outputs: Vec<ExecOutput>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ExecOutput {
    Stdout(Base64),
    Stderr(Base64),
    /// The command's exit code, which is always the last output.
    Exit(i32),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Base64(pub Vec<u8>);

impl TryFrom<String> for Base64 {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        BASE64_STANDARD.decode(text).map(Self)
    }
}

impl From<Base64> for String {
    fn from(Base64(bytes): Base64) -> Self {
        BASE64_STANDARD.encode(bytes)
    }
}
