"""Makes users' text fit to pass on: no secrets, and no characters that a terminal would obey."""

import math
import os
import re
from typing import Any

from archspan.config.secrets import ISSUED, SECRET, SHORTEST_SECRET

HIDDEN = "***"
SECRETS = re.compile(
    ISSUED
    + r""" | (?<=://)[^/\s]+(?=@)                                                   # a URL's user and password
    | (?P<name> \bBearer\s+
        | --[\w-]{0,40}(?:token|secret|password|api[-_]?key)\s+
        | (?:token|secret|password|(?:api|access|secret)[-_]?key|signature|credential|[?&](?:sig|key))(?:=|["']?:\s*)
      ) (?:"[^"]*"|'[^']*'|[^\s&"']+)""",
    re.IGNORECASE | re.VERBOSE,
)
UNPRINTABLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def redacted(value: Any) -> Any:
    """A copy that is also valid JSON."""
    if isinstance(value, dict):
        return {redacted(key): HIDDEN if _is_secret(key, own) else redacted(own) for key, own in value.items()}
    if isinstance(value, list):
        return [redacted(own) for own in value]
    if value is None or (isinstance(value, int | float) and math.isfinite(value)):
        return value
    text = UNPRINTABLE.sub("", str(value))
    for name in filter(SECRET.search, os.environ):
        text = text.replace(os.environ[name], HIDDEN) if len(os.environ[name]) >= SHORTEST_SECRET else text
    return SECRETS.sub(lambda found: (found["name"] or "") + HIDDEN, text)


def _is_secret(key: str, value: Any) -> bool:
    return isinstance(value, str) and bool(SECRET.search(key.replace(".", "_")))  # eos_token_id is a number
