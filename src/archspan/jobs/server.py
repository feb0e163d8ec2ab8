"""Asks an OpenAI-compatible server, such as vLLM or SGLang, and starts and ends one."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from archspan.config.generate import GenerateSettings
from archspan.data.prompts import Prompt
from archspan.errors import InputError, RunError
from archspan.jobs.generations import Answer
from archspan.jobs.signals import on_stop_signals

KEY = "ARCHSPAN_SERVER_KEY"
PAUSES = (1, 4, 16)  # seconds before each further try
GRACE_SECONDS = 30


class Server:
    def __init__(self, settings: GenerateSettings) -> None:
        self._settings, self._root = settings, str(settings.server).rstrip("/").removesuffix("/v1")

    @contextmanager
    def running(self) -> Iterator[str]:
        """Gives the name of its model."""
        if (command := self._settings.server_command) is None:
            yield self._model()
            return
        if self._is_healthy():
            raise InputError(f"generate.server: {self._root} answers already. End that one, or unset server_command.")
        try:
            process = subprocess.Popen(shlex.split(command), stdout=sys.__stderr__, start_new_session=True)
        except (OSError, ValueError, IndexError) as error:
            raise InputError(f"generate.server_command cannot be started ({error}). Check its program.") from None
        try:
            with on_stop_signals(_stop):
                self._await(process)
                yield self._model()
        finally:
            for number in (signal.SIGTERM, signal.SIGKILL):  # the whole group, since a server's workers hold the GPUs
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(GRACE_SECONDS)

    def answer(self, model: str, prompt: Prompt, chat: bool, seed: int) -> Answer:
        settings = self._settings
        body = {"model": model, "max_tokens": settings.max_tokens, "temperature": settings.temperature, "seed": seed}
        asked: dict[str, Any] = {"messages": prompt.messages} if chat else {"prompt": prompt.text}
        asked |= {"tools": prompt.tools, "tool_choice": "none"} if chat and prompt.tools else {}  # calls stay text
        reply = self._ask("/v1/chat/completions" if chat else "/v1/completions", body | asked)
        try:
            choice = reply["choices"][0]
            text = (choice["message"]["content"] or "") if chat else choice["text"]
            reasoning = (own := choice.get("message", {})).get("reasoning_content") or own.get("reasoning")
            return Answer(text, choice["finish_reason"] != "length", reply["usage"]["completion_tokens"], 0, reasoning)
        except (LookupError, TypeError):
            raise RunError(f"generate.server: {self._root} sent no completion, but {str(reply)[:200]}") from None

    def _await(self, process: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + 60 * self._settings.server_minutes
        while not self._is_healthy():
            if process.poll() is not None:
                raise RunError(f"generate.server_command exited with status {process.returncode}. Its output is above.")
            if time.monotonic() > deadline:
                minutes = f"generate.server_minutes = {self._settings.server_minutes:g}"
                raise RunError(f"{self._root}/health did not answer within {minutes}. Check the port, or allow longer.")
            time.sleep(0.2)

    def _model(self) -> str:
        try:
            return self._ask("/v1/models", None, pauses=())["data"][0]["id"]
        except (LookupError, TypeError):
            raise RunError(f"generate.server: {self._root} lists no model. Check the address.") from None

    def _is_healthy(self) -> bool:
        with suppress(OSError, HTTPException), urlopen(self._request("/health", None), timeout=5):
            return True
        return False

    def _ask(self, path: str, body: object, pauses: tuple[int, ...] = PAUSES) -> Any:
        try:
            with urlopen(self._request(path, body), timeout=60 * self._settings.server_minutes) as reply:
                return json.load(reply)
        except HTTPError as error:
            problem = f"{error.code} {error.read(300).decode(errors='replace')}"
            if error.code < 500 and error.code != 429:
                cure = f" Put its key in ${KEY}." if error.code in (401, 403) else ""
                raise InputError(f"generate.server: {self._root}{path} refused: {problem}{cure}") from None
        except (OSError, HTTPException, ValueError) as error:
            problem = str(error)
        if not pauses:
            raise RunError(f"generate.server: {self._root}{path} failed: {problem}. With `out`, a rerun carries on.")
        time.sleep(pauses[0])
        return self._ask(path, body, pauses[1:])

    def _request(self, path: str, body: object) -> Request:
        content = None if body is None else json.dumps(body).encode()
        request = Request(self._root + path, content, {"Content-Type": "application/json"})
        if key := os.environ.get(KEY):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        return request


def _stop(number: int) -> None:
    raise RunError(f"{signal.Signals(number).name} ended the job, and its server.")
