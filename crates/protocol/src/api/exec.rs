//! A command inside a running job. Each request may be repeated.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use sunward_domain::JobId;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExecRequest {
    pub id: JobId,
    /// Which of a gang's nodes.
    #[serde(default)]
    pub rank: u16,
    /// Made up by the caller, and the same in each request about one command.
    pub session: String,
    pub step: ExecStep,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum ExecStep {
    /// With no command, a shell.
    Open {
        command: Vec<String>,
        terminal: Option<Terminal>,
    },
    /// Inputs are numbered from 0, and taken once each.
    Write {
        number: u64,
        input: ExecInput,
    },
    /// Outputs from this number on. It waits a second for one. A session that is not read for 30 s is ended.
    Read {
        from: u64,
    },
    Close,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Terminal {
    /// For `TERM`.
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
    /// The last one.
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
