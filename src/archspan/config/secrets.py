"""How a secret is told from other text."""

import re
from collections.abc import Mapping

SECRET = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|(API|ACCESS)_?KEY)(_|$)|_KEY$", re.IGNORECASE)  # a variable's name
ISSUED = r"\b(?:hf_[a-z0-9]{20,}|(?:sk-|nvapi-|gh[pous]_|glpat-)[\w-]{20,})"  # keys, by their issuers' prefixes
SHORTEST_SECRET = 8  # HF_HUB_DISABLE_IMPLICIT_TOKEN=1 does not make every 1 a secret
_PLAIN = rf"""[\\"']*(?![/~])[^\s$"'`\\]{{{SHORTEST_SECRET}}}"""  # neither a path nor a variable


def secret_in(text: str, env: Mapping[str, str]) -> str | None:
    """What it is, without its value."""
    names = [name for name, value in env.items() if re.match(_PLAIN, value) and value in text]
    names += re.findall(rf"\b([A-Z][A-Z0-9_]*)={_PLAIN}", text)
    if name := next(filter(SECRET.search, names), None):
        return f"the value of {name}"
    given = rf"{ISSUED}|(?:--(?:token|password|api[-_]key)[ =]|wandb login (?!-)){_PLAIN}"
    return "a key" if re.search(given, text, re.IGNORECASE) else None
