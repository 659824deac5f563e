"""Finds and reads a client file."""

import json
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nats.aio.client import RawCredentials

from sunward._errors import SunwardError


@dataclass(frozen=True)
class Login:
    urls: list[str]
    subject_prefix: str
    options: dict[str, Any] = field(repr=False)


def find() -> Path:
    if named := os.environ.get("SUNWARD_CLIENT"):
        return Path(named)
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    if running := list(state.glob("sunward/running/*/client.json")):
        return max(running, key=lambda file: file.parent.lstat().st_mtime)
    hint = "start one with `sunward up`, or set SUNWARD_CLIENT to a client file"
    raise SunwardError("bad_login", f"no fleet to talk to; {hint}")


def read(path: Path) -> Login:
    def unusable(problem: str) -> SunwardError:
        return SunwardError("bad_login", f"{path}: {problem}")

    def text_or_file(value: str) -> str:
        return value if "-----BEGIN" in value else (path.parent / value).read_text()

    # The errors below omit their cause (`from None`), because the cause may quote the password.
    try:
        file = json.loads(path.read_bytes())
        if file.get("version", 1) != 1:
            raise unusable("it is from a newer Sunward; upgrade this package")
        options = {"inbox_prefix": file["inbox_prefix"]}
        if file.get("creds"):
            options["user_credentials"] = RawCredentials(text_or_file(file["creds"]))
        else:
            options |= {"user": file["user"], "password": file["password"]}
        if file.get("ca"):
            options["tls"] = ssl.create_default_context(cadata=text_or_file(file["ca"]))
        return Login(file["urls"], file["subject_prefix"], options)
    except KeyError as missing:
        raise unusable(f"it has no {missing}; use a client file from `sunward init`") from None
    except ssl.SSLError:
        raise unusable("`ca` holds no certificate in PEM") from None
    except OSError as error:
        what = "it" if error.filename == str(path) else "the file that `ca` or `creds` names"
        raise unusable(f"{what} cannot be read: {error.strerror}") from None
    except (ValueError, TypeError, AttributeError):
        raise unusable("it is not a client file; use one from `sunward init`") from None
