"""Chooses the point of a trial with Optuna, just before it runs: `python -m archspan.cluster.search FOLDER JOB`.

The study is made anew from the earlier trials' folders, so it needs no database and survives any requeue.
"""

import json
import sys
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import BaseModel

from archspan.cluster.sweep import Sweep
from archspan.config.load import Table, overridden
from archspan.reports.runs import is_maximized, score
from archspan.submission import JobFiles

POINT, SEARCH = "point.json", "search.json"
RANDOM_TRIALS, MOST_ASKS = 5, 30


class Search(BaseModel):
    sweep: Sweep
    metric: str
    table: Table  # the settings of every trial
    allowed: list[Table]  # the combinations of the lists that were checked, and passed


def choose(search: Search, earlier: list[JobFiles], number: int) -> Table:
    import optuna
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    values, space = search.sweep.values, dict[str, Any]()
    for key, own in values.items():
        if isinstance(own, list):  # by index, since a value may be a list
            space[key] = CategoricalDistribution(range(len(own)))
        else:
            whole = isinstance(own.low, int) and isinstance(own.high, int)
            space[key] = (IntDistribution if whole else FloatDistribution)(own.low, own.high, log=own.log)  # type: ignore[arg-type]
    lists = {key: own for key, own in values.items() if isinstance(own, list)}

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seed = (search.table.get("seed", 0) + number) % 2**32
    direction: Any = (
        "maximize" if is_maximized(search.metric, search.table.get("eval", {}).get("task", "")) else "minimize"
    )
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
    study, tried = optuna.create_study(direction=direction, sampler=sampler), []
    for files in (files for files in earlier if (files.folder / POINT).is_file()):
        tried.append(point := json.loads((files.folder / POINT).read_bytes()))
        if files.last_state() == "finished" and (value := score(files.out, search.metric)) is not None:
            indices = point | {key: own.index(point[key]) for key, own in lists.items()}
            study.add_trial(optuna.trial.create_trial(params=indices, distributions=space, value=value))

    for _ in range(MOST_ASKS):
        trial = study.ask(space)
        point = trial.params | {key: own[trial.params[key]] for key, own in lists.items()}
        if point not in tried and {key: point[key] for key in lists} in search.allowed:
            return point
        study.tell(trial, state=optuna.trial.TrialState.FAIL)
    untried = [point | own for own in search.allowed if point | own not in tried]  # the sampler keeps to a few
    return (untried or [point | search.allowed[0]])[0]


def main(folder: Path, name: str) -> None:
    (step, _, number), files = name.partition("/"), JobFiles(folder, name)
    search = Search.model_validate_json((files.folder / SEARCH).read_bytes())
    if not files.settings.exists():
        trials = [JobFiles(folder, f"{step}/{own}") for own in range(1, int(number))]
        if not (files.folder / POINT).exists():
            (files.folder / POINT).write_text(json.dumps(choose(search, trials, int(number))))
        point = json.loads((files.folder / POINT).read_bytes())
        files.settings.write_text(tomli_w.dumps(overridden(search.table, point | {"out": str(files.out)})), "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
