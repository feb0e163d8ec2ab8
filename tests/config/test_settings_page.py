"""docs/settings.md lists the schema. `python tests/config/test_settings_page.py` writes its tables anew."""

import json
from itertools import groupby
from pathlib import Path

from pydantic import TypeAdapter

from archspan.config.load import setting_fields

PAGE = Path(__file__).parents[2] / "docs/settings.md"
MARK = "<!-- What follows is written by `python tests/config/test_settings_page.py`. -->\n"


def values(schema):
    """What a key takes, in words, from its JSON schema."""
    if "anyOf" in schema:
        return ", ".join(values(member) for member in schema["anyOf"] if member.get("type") != "null")
    if "enum" in schema:
        return ", ".join(f"`{choice}`" for choice in schema["enum"])
    return {"string": "text", "boolean": "`true`, `false`", "array": "list", "object": "table"}.get(
        schema["type"], schema["type"]
    )


def row(key, field):
    kind, default = values(TypeAdapter(field.annotation).json_schema()), field.get_default(call_default_factory=True)
    shown = "" if default in (None, (), {}) else f"`{json.dumps(default)}`"
    return f"| `{key}` | {kind} | {shown} | {' '.join((field.description or '').split())} |\n"


def tables():
    text = ""
    for table, fields in groupby(setting_fields(), lambda item: item[0].rpartition(".")[0].partition(".")[0]):
        text += f"\n## {f'[{table}]' if table else 'Top level'}\n\n"
        text += "| key | takes | default | meaning |\n| --- | --- | --- | --- |\n"
        text += "".join(row(*item) for item in fields)
    return text


def test_every_setting_says_what_it_means():
    assert [key for key, field in setting_fields() if not field.description] == []


def test_the_page_is_current():
    assert PAGE.read_text().partition(MARK)[2] == tables(), "Run python tests/config/test_settings_page.py"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + tables())
