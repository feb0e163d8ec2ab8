"""A conversation to the text that its chat template makes of it, and the parts of that text which the assistant says.

Few templates mark those parts, and many (Qwen3, Mistral) render a turn differently once another follows it, so the
start of a conversation doesn't render to the start of its text. Instead the whole conversation is rendered again with
one turn replaced by a marker. What comes before and after the marker shows where that turn lies, whatever it spells.
"""

import bisect
import copy
import re
from dataclasses import replace
from datetime import datetime
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from archspan.data.documents import Conversation, Message
from archspan.data.marks import PART, as_parts, as_string
from archspan.data.rows import require_unicode
from archspan.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MARKER = "5f0c1d7e9b2a4c68a3e1"
TODAY = datetime(2025, 1, 1)
"""For templates that print the date. With the real one, a run's samples would change from day to day."""
CURE = "Set data.chat_template to a Jinja file or a model whose template can render it."


class _Turn(NamedTuple):
    start: int
    end: int
    closed: bool  # by an end of turn of the template's own


class ChatTemplate:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        source: str | dict[str, str] | None,
        where: str,
        image_token: str | None = None,
    ) -> None:
        """With an `image_token`, turns may have marks for images, and the text has that token once for each."""
        if not source:
            raise InputError(f"{where}: this is a conversation, but the tokenizer has no chat template. {CURE}")
        self.tokenizer, self.source, self.image_token = tokenizer, source, image_token
        question = Conversation(where, [{"role": "user", "content": "?"}], [], None)
        self._in_parts = image_token is not None and self._takes_parts(question, image_token)
        prompt = self._render(question, question.messages, add_generation_prompt=True)
        before, after = self._around(question, 1)
        # What the template writes between its generation prompt and an answer, such as an empty thought.
        self._lead = before[_shared(prompt, before) :]
        ends = sorted((token.content for token in tokenizer.added_tokens_decoder.values()), key=len, reverse=True)
        self._end_of_turn = re.compile(rf"\s*(?:{'|'.join(map(re.escape, ends + after.split()[:1]))})")

    def render(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the span of characters of each learned turn, its end of turn included."""
        if conversation.cut_off:
            return self._unfinished(conversation)
        text = require_unicode(self._render(conversation, conversation.messages), conversation.where)
        self._require_whole(conversation, text)
        if self.image_token and (count := text.count(self.image_token)) != len(conversation.images):
            raise InputError(
                f"{conversation.where}: under the chat template, this conversation has {self.image_token} {count} "
                f"times for {len(conversation.images)} images. Remove that token from its text, or else: {CURE}"
            )
        turns: list[_Turn] = []
        for number in conversation.learned:
            try:
                turn = self._locate(conversation, number, text)
            except InputError:
                if (found := self._search(conversation, number, text, turns[-1].end if turns else 0)) is None:
                    raise
                turn = found
            turns.append(turn)

        # Where the template closes a turn with nothing, the end token is added, or the model would never stop.
        spans, added = [], 0
        for start, end, closed in turns:
            closing = "" if closed else self.tokenizer.eos_token
            text = text[: end + added] + closing + text[end + added :]
            spans.append((start + added, end + added + len(closing)))
            added += len(closing)
        return text, spans

    def prompt(self, messages: list[Message], where: str, tools: list[dict[str, Any]] | None = None) -> str:
        """The text that the assistant's next turn follows."""
        return self._render(Conversation(where, messages, [], tools), messages, add_generation_prompt=True)

    def _unfinished(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
        """Ends with the last answer as the model wrote it, which may be in the middle of a thought."""
        (*earlier, last), mark = conversation.messages, MARKER[::-1]
        field = "reasoning_content" if last.get("reasoning_content") and not last["content"] else "content"
        text, spans = self.render(replace(conversation, messages=[*earlier, last | {field: mark}], cut_off=False))
        if last.get("reasoning_content") and mark in text:  # a server has split it, and the template joins it again
            start, text = spans[-1][0], text.partition(mark)[0] + last[field]
        else:
            prompt = self._render(conversation, earlier, add_generation_prompt=True)
            start, text = len(prompt), prompt + last["content"]
        return text, [*spans[:-1], (start, len(text))]

    def _takes_parts(self, question: Conversation, image_token: str) -> bool:
        """A vision-language model's template writes the image token for an image part. A language model's fails on
        a list of parts, prints it, or leaves the image out."""
        try:
            text = self._apply(question, [{"role": "user", "content": as_parts(PART + MARKER)}], False)
        except InputError:
            return False
        return text.count(image_token) == text.count(MARKER) == 1

    def _require_whole(self, conversation: Conversation, text: str) -> None:
        """Renders it with a mark on each tool call and on all that the assistant hears, and looks for the marks."""
        marks: dict[str, str] = {}

        def marked(words: str, what: str) -> str:
            marks[mark := f"{MARKER}_{len(marks)}_"] = what
            return words + mark

        messages = copy.deepcopy(conversation.messages)
        for message in messages:
            for call in message.get("tool_calls", ()):
                call["function"]["name"] = marked(call["function"]["name"], "tool calls")
            if message["role"] != "assistant" and message["content"].strip():
                message["content"] = marked(message["content"], f"a {message['role']} turn")
        probe = self._render(conversation, messages)
        dropped = [what for mark, what in marks.items() if mark not in probe]
        if conversation.tools and text == self._render(replace(conversation, tools=None), conversation.messages):
            dropped.append("the list of tools")
        if dropped:
            raise InputError(f"{conversation.where}: the chat template drops {dropped[0]}. {CURE}")

    def _locate(self, conversation: Conversation, number: int, text: str) -> _Turn:
        before, after = self._around(conversation, number)
        before = before.removesuffix(self._lead)
        ending = self._end_of_turn.match(after)
        rest = after[ending.end() :] if ending else after
        start, end = _shared(before, text), len(text) - len(rest)
        # Some templates (Gemma 4) write a tool's result as part of its call, and the marker replaces both.
        results = [turn["content"] for turn in conversation.messages[number + 1 :][:1] if turn["role"] == "tool"]
        swallowed = any(result in text[start:end] and result not in rest for result in results)
        if before[start:].strip() or not text.endswith(rest) or start > end or swallowed:
            raise InputError(f"{conversation.where}: cannot tell where the template puts turn {number + 1}. {CURE}")
        return _Turn(start, end, ending is not None)

    def _search(self, conversation: Conversation, number: int, text: str, after: int) -> _Turn | None:
        """Some templates (Mistral) refuse a tool's result once the marker has replaced its call. There the call is
        located in the conversation that ends with it, and its text is looked for."""
        shorter = replace(conversation, messages=conversation.messages[: number + 1])
        own = self._render(shorter, shorter.messages)
        start, end, closed = self._locate(shorter, number, own)
        found = text.find(own[start:end], after)
        return _Turn(found, found + end - start, closed) if found >= 0 else None

    def _around(self, conversation: Conversation, turn: int) -> tuple[str, str]:
        messages = conversation.messages
        marked = [*messages[:turn], {"role": "assistant", "content": MARKER}, *messages[turn + 1 :]]
        before, *after = self._render(conversation, marked).split(MARKER)
        if len(after) != 1:
            raise InputError(f"{conversation.where}: the chat template drops or repeats the assistant's turns. {CURE}")
        return before, after[0]

    def _render(self, conversation: Conversation, messages: list[Message], add_generation_prompt: bool = False) -> str:
        if (token := self.image_token) is not None:
            shaped = as_parts if self._in_parts else partial(as_string, image_token=token)
            messages = [message | {"content": shaped(message["content"])} for message in messages]
        return self._apply(conversation, messages, add_generation_prompt)

    def _apply(self, conversation: Conversation, messages: list[Message], add_generation_prompt: bool) -> str:
        source = self.source
        if isinstance(source, dict):
            source = source.get("tool_use" if conversation.tools and "tool_use" in source else "default", "")
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=conversation.tools,
                chat_template=_undated(source),
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"{conversation.where}: the chat template fails ({error}). {CURE}") from None


@cache
def _undated(source: str) -> str:
    return re.sub(r"""strftime_now\((["'])(.*?)\1\)""", lambda call: repr(TODAY.strftime(call[2])), source)


def _shared(first: str, second: str) -> int:
    """The length of the common start."""
    return bisect.bisect(range(1, len(first) + 1), False, key=lambda n: not second.startswith(first[:n]))
