"""`archspan train --preview`: the first samples of a run, with the learned tokens marked."""

import itertools
import re
from collections.abc import Callable

import numpy as np
from rich.console import Console
from rich.text import Text

from archspan.config.schema import Settings
from archspan.data.sample import IGNORED, Sample
from archspan.errors import InputError
from archspan.jobs.inputs import Inputs, open_inputs
from archspan.jobs.progress import messages

SAMPLES, SPANS = 3, 3
OPEN, CLOSE = "⟦", "⟧"
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@messages(shown=True)
def preview(settings: Settings) -> None:
    inputs = open_inputs(settings)
    state, decode = inputs.data_state, _decoder(inputs)
    stream = inputs.data.stream(state.first_sample, state.first_positions)
    console = Console(soft_wrap=True, highlight=False, markup=False)
    epoch = f"{inputs.data.epoch:,} samples an epoch" if inputs.data.epoch else "Endless data"
    console.print(f"{epoch}. The model learns the tokens {OPEN}in these brackets{CLOSE}.")
    for number in range(state.first_sample, state.first_sample + SAMPLES):
        sample = stream[number]
        counts = f"{len(sample.tokens):,} tokens, {np.count_nonzero(sample.targets != IGNORED):,} learned"
        console.print(f"\nSample {number}: {counts}", style="bold")
        for span, (start, end) in enumerate(itertools.pairwise(np.cumsum([0, *sample.lengths[:SPANS]])), 1):
            if len(sample.lengths) > 1:
                console.print(f"-- document {span} of {len(sample.lengths)}", style="bold")
            console.print(_marked(sample, start, end, decode))


def _marked(sample: Sample, start: int, end: int, decode: Callable[[list[int]], str]) -> Text:
    """A token is learned if it is the target of the one before, so the last target is shown after the tokens."""
    targets = sample.targets[start:end]
    ids = [*sample.tokens[start:end].tolist(), *targets[-1:][targets[-1:] != IGNORED].tolist()]
    text = Text()
    for learned, run in itertools.groupby(zip(ids, [False, *(targets != IGNORED)], strict=False), lambda pair: pair[1]):
        words = CONTROL.sub(lambda found: repr(found[0])[1:-1], decode([token for token, _ in run]))
        text.append(f"{OPEN}{words}{CLOSE}" if learned else words, "green" if learned else "dim")
    return text


def _decoder(inputs: Inputs) -> Callable[[list[int]], str]:
    try:
        tokenizer = inputs.tokenizer()
    except InputError:  # mock and indexed data train without one
        return lambda ids: " ".join(map(str, ids))
    return lambda ids: tokenizer.decode(ids, clean_up_tokenization_spaces=False)
