"""A conversation to the text that its chat template makes of it, and the parts of that text which the assistant says.

Few templates mark those parts, and many (Qwen3, Mistral) render a turn differently once another follows it, so the
start of a conversation doesn't render to the start of its text. Instead the whole conversation is rendered again with
one turn replaced by a marker. What comes before and after the marker shows where that turn lies, whatever it spells.
"""

import bisect
import re
from datetime import datetime
from typing import TYPE_CHECKING

from archspan.data.documents import Conversation, Message
from archspan.data.rows import require_unicode
from archspan.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MARKER = "5f0c1d7e9b2a4c68a3e1"
TODAY = datetime(2025, 1, 1)
"""For templates that print the date. With the real one, a run's samples would change from day to day."""
CURE = "Set data.chat_template to a Jinja file or a model whose template can render it."


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", source: str | dict[str, str] | None, where: str) -> None:
        if not source:
            raise InputError(f"{where}: this is a conversation, but the tokenizer has no chat template. {CURE}")
        self.tokenizer, self.source = tokenizer, source
        question = Conversation(where, [{"role": "user", "content": "?"}], [], None)
        prompt = self._render(question, question.messages, add_generation_prompt=True)
        before, after = self._around(question, 1)
        # What the template writes between its generation prompt and an answer, such as an empty thought.
        self._lead = before[_shared(prompt, before) :]
        ends = sorted((token.content for token in tokenizer.added_tokens_decoder.values()), key=len, reverse=True)
        self._end_of_turn = re.compile(rf"\s*(?:{'|'.join(map(re.escape, ends + after.split()[:1]))})")

    def render(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the span of characters of each learned turn, its end of turn included."""
        text = require_unicode(self._render(conversation, conversation.messages), conversation.where)
        spans, unended = [], []
        for turn in conversation.learned:
            before, after = self._around(conversation, turn)
            before = before.removesuffix(self._lead)
            ending = self._end_of_turn.match(after)
            rest = after[ending.end() :] if ending else after
            start, end = _shared(before, text), len(text) - len(rest)
            if before[start:].strip() or not text.endswith(rest) or start > end:
                raise InputError(f"{conversation.where}: cannot tell where the template puts turn {turn + 1}. {CURE}")
            for call in conversation.messages[turn].get("tool_calls", ()):
                if call["function"]["name"] not in text[start:end]:
                    raise InputError(f"{conversation.where}: the chat template drops tool calls. {CURE}")
            spans.append((start, end))
            unended.append(ending is None)
        if any(tool["function"]["name"] not in text for tool in conversation.tools or ()):
            raise InputError(f"{conversation.where}: the chat template drops the list of tools. {CURE}")
        return self._ended(text, spans, unended)

    def _ended(self, text: str, spans: list[tuple[int, int]], unended: list[bool]) -> tuple[str, list[tuple[int, int]]]:
        """Adds the end token where the template closes a turn with nothing, or the model would never learn to stop."""
        moved, added = [], 0
        for (start, end), missing in zip(spans, unended, strict=True):
            closing = self.tokenizer.eos_token if missing else ""
            text = text[: end + added] + closing + text[end + added :]
            moved.append((start + added, end + added + len(closing)))
            added += len(closing)
        return text, moved

    def _around(self, conversation: Conversation, turn: int) -> tuple[str, str]:
        messages = conversation.messages
        marked = [*messages[:turn], {"role": "assistant", "content": MARKER}, *messages[turn + 1 :]]
        before, *after = self._render(conversation, marked).split(MARKER)
        if len(after) != 1:
            raise InputError(f"{conversation.where}: the chat template drops or repeats the assistant's turns. {CURE}")
        return before, after[0]

    def _render(self, conversation: Conversation, messages: list[Message], add_generation_prompt: bool = False) -> str:
        source = self.source
        if isinstance(source, dict):
            source = source.get("tool_use" if conversation.tools and "tool_use" in source else "default", "")
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=conversation.tools,
                chat_template=source,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                strftime_now=TODAY.strftime,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"{conversation.where}: the chat template fails ({error}). {CURE}") from None


def _shared(first: str, second: str) -> int:
    """The length of the common start."""
    return bisect.bisect(range(1, len(first) + 1), False, key=lambda n: not second.startswith(first[:n]))
