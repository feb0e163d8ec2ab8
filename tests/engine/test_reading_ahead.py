"""A sample that one rank cannot read fails the step that needs it, on every rank, and no step before."""

from contextlib import nullcontext

import numpy as np

from archspan import InputError, RunError
from archspan.config.load import load_settings
from archspan.data.sample import Sample
from archspan.engine.batch import Loader
from archspan.engine.tower import LanguageModel
from archspan.jobs.launch import launch
from archspan.parallel.mesh import Mesh


def failures(error, steps_used):
    def read(number):
        if number == 3:  # the second rank's, in the second step
            raise error
        return Sample(np.arange(4), np.arange(4), (4,))

    def work(settings, world, *_):
        loader = Loader([LanguageModel(None, Mesh(dp=2), None)], 1, world)
        batches = loader.batches(read, [range(2), range(2, 4), range(4, 6)])
        try:
            return [next(batches).tokens for _ in range(steps_used)]
        except Exception as raised:
            return type(raised), str(raised)
        finally:
            loader.close()

    return launch(load_settings(None, {"timeout_minutes": 1}), lambda *_: nullcontext(), work)


def test_a_run_can_stop_just_before_it(pool):
    assert pool.run(2, failures, InputError("row 3 is bad"), 1) == [[8], [8]]


def test_every_rank_names_the_cause(pool):
    assert pool.run(2, failures, InputError("row 3 is bad"), 2) == [(InputError, "row 3 is bad")] * 2
    bystander, reader = pool.run(2, failures, KeyError("text"), 2)
    assert bystander == (RunError, "rank 1 cannot read a sample: KeyError('text')")
    assert reader[0] is KeyError
