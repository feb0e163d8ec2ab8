"""CloudAI's scenario, system and test files for its MegatronBridge workload, as a pipeline. Free of torch."""

import re
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import PositiveInt

from archspan.cluster.cloudai_files import Choices, Keys, find_test
from archspan.cluster.cloudai_job import allocation_of, credentials_of, environment_of, sbatch_options, variables_in
from archspan.cluster.cloudai_training import training_of
from archspan.config.load import Table, overridden, read_toml
from archspan.submission import RESERVED


class Translation(NamedTuple):
    table: Table
    notes: list[str]
    environment: dict[str, str]  # secrets, which reach the jobs by their environment alone


def translate(scenario: Path, system: Path, tests_dir: Path | None, overrides: Mapping[str, Any]) -> Translation:
    """`overrides` only lift the refusals that they cure. The caller applies them."""
    notes: list[str] = []
    secrets: dict[str, str] = {}
    given = [key for key, value in overrides.items() if value is not None]
    site, plot = Keys(notes, (system, read_toml(system))), Keys(notes, (scenario, read_toml(scenario)))
    site.check_refusals()
    site.take("name", str, "")
    if not (title := plot.take("name", str)).strip(". ") or "/" in title:
        plot.fail("name", f"{title!r} cannot be the name of a folder")
    out = Path(site.take("output_path", str)) / title
    cluster = {"scheduler": "slurm", "partition": site.take("default_partition", str)}
    if account := site.take("account", str, ""):
        cluster["account"] = account
    per_node = site.take("gpus_per_node", PositiveInt, None)
    options = sbatch_options(site, "extra_sbatch_args") + sbatch_options(site, "extra_srun_args")
    variables = variables_in(site, "global_env_vars")
    when = "finished" if plot.take("job_status_check", bool, True) else "ended"

    runs: dict[str, list[Table]] = {}
    waits: dict[str, list[str]] = {}
    for entry in plot.take("Tests", list[dict[str, Any]]):
        test = _test(entry, scenario, tests_dir, notes)
        if (label := test.take("id", str)) in runs:
            test.fail("id", f"two tests are called {label!r}")
        name = _as_name(label)
        test.overridden = {key.removeprefix(f"steps.{name}.") for key in given}
        test.check_refusals()
        gpus = test.take("cmd_args.num_gpus", PositiveInt, 8)
        recipe, choices = training_of(test, gpus, 10 if "test_name" in entry else 50)
        choices |= allocation_of(test, gpus, per_node, options) | credentials_of(test, secrets)
        choices |= environment_of(variables | variables_in(test, "extra_env_vars"), secrets)
        count, waits[label] = test.take("iterations", PositiveInt, 1), _dependencies(test)
        names = [name] if count == 1 else [f"{name}-{number + 1}" for number in range(count)]
        runs[label] = [{"name": own, "verb": "train", "base": recipe, "when": when} | _nested(choices) for own in names]
        test.close()
    site.close()
    plot.close()
    table = {"out": str(out), "cluster": cluster, "steps": _in_order(runs, waits, plot)}
    return Translation(table, list(dict.fromkeys(notes)), secrets)


def _test(entry: Table, scenario: Path, tests_dir: Path | None, notes: list[str]) -> Keys:
    name = Keys(notes, (scenario, entry)).take("test_name", str, None)
    test = Keys(notes, *([find_test(name, tests_dir, scenario)] if name else []), (scenario, entry))
    test.files |= dict.fromkeys(("id", "test_name"), scenario)
    if "test_template_name" not in test.left:
        test.fail("test_template_name", "it is missing; a test needs it, or in a scenario test_name")
    for key in ("test_name", "name", "description"):
        test.take(key, str, "")
    return test


def _dependencies(test: Keys) -> list[str]:
    waits = []
    for dependency in test.take("dependencies", list[dict[str, str]], []):
        kind = dependency.get("type") if dependency.keys() == {"type", "id"} else None
        if kind == "start_post_comp":
            waits.append(dependency["id"])
        elif kind in ("start_post_init", "end_post_comp"):
            test.refuse("dependencies", f"{kind} ties a test to one that is running, and a step only waits for an end")
        else:
            test.fail("dependencies", 'each needs an id and type = "start_post_comp", and nothing else')
    return waits


def _in_order(runs: dict[str, list[Table]], waits: dict[str, list[str]], plot: Keys) -> list[Table]:
    """A test's iterations follow each other, and the report follows everything."""
    for label in sorted({label for labels in waits.values() for label in labels} - runs.keys()):
        plot.fail("dependencies", f"no test has the id {label!r}")
    try:
        order = list(TopologicalSorter(waits).static_order())
    except CycleError as error:
        plot.fail("dependencies", f"{' and '.join(dict.fromkeys(error.args[1]))} would wait for ever")
    steps: list[Table] = []
    for label in order:
        after = [runs[other][-1]["name"] for other in waits[label]]
        for step in runs[label]:
            steps.append(step | {"after": after})
            after = [step["name"]]
    names = [step["name"] for step in steps]
    if not names or len(set(names)) < len(names):
        plot.fail("Tests", f"it needs one or more, with ids that give different folders: {', '.join(names) or 'none'}")
    return [*steps, {"name": "report", "verb": "report", "after": names, "when": "ended"}]


def _nested(choices: Choices) -> Table:
    sweep = {setting: values for setting, values in choices.items() if len(values) > 1}
    fixed = {setting: values[0] for setting, values in choices.items() if setting not in sweep}
    return overridden({}, fixed) | ({"sweep": sweep} if sweep else {})


def _as_name(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", text)
    return name if name[:1].isalnum() and name not in (*RESERVED, "report") else f"test-{name}"
