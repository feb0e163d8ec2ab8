"""A report as one HTML page, which runs no script and loads nothing."""

from collections.abc import Sequence

from jinja2 import Environment

from archspan.reports.plots import pen, plots
from archspan.reports.runs import Metrics
from archspan.reports.tables import Report, sections, verdict

TEMPLATE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
body { font: 14px/1.45 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 1240px; margin: auto;
  padding: 24px; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 0 }
h2 { font-size: 15px; margin: 24px 0 6px }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(520px, 100%), 1fr)); column-gap: 40px }
section { overflow-x: auto }
.wide { grid-column: 1 / -1 }
svg { width: 100%; height: auto }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: 4px 8px; border-bottom: 1px solid #e6e8eb }
th, .note { color: #59636e; font-weight: normal }
td { white-space: pre-wrap; min-width: 6em }
tr > :first-child { min-width: 9em }
.wide tr > :first-child { width: 24% }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; min-width: 0 }
.best { background: #e7f6ea }
p.best { padding: 10px 14px; border-left: 4px solid #2a9440 }
.failed .state, .killed .state, .gate_missed .state, .refused .state { color: #c4232d }
.state { white-space: nowrap; width: 7em }
.legend { display: flex; flex-wrap: wrap; gap: 2px 18px; margin-top: 16px }
tbody tr:hover, .legend span:hover { background: #eef2f7 }
i { display: inline-block; width: 22px; margin-right: 7px; vertical-align: middle }
{% for number, (color, dashes) in pens.items() %}
.run-{{ number }} i { border-top: 3px {{ dashes }} {{ color }} }
body:has(.run-{{ number }}:hover) g[id^=run-]:not([id^=run-{{ number }}-]) { opacity: 0.1 }
{% endfor %}
</style>
<h1>{{ title }}</h1>
<div class="note">{{ runs | length }} run{{ "s" if runs | length > 1 }}:
{% for state, own in runs | groupby("state") %}{{ own | length }} {{ state }}{{ ", " if not loop.last }}{% endfor %}
</div>
{% for text, found in verdicts %}<p class="{{ 'best' if found }}">{{ text }}</p>{% endfor %}
<main>
{% if pictures %}
<div class="legend wide">
{% for number in pens %}<span class="run-{{ number }}"><i></i>{{ runs[number].name }}</span>{% endfor %}
</div>
{% for name, svg in pictures %}<section><h2>{{ name }}</h2>{{ svg | safe }}</section>{% endfor %}
{% endif %}
{% for section in sections if section.rows %}
{% set texts = section.header | length - section.numbers %}
<section class="{{ 'wide' if texts }}">
<h2>{{ section.title }}</h2>
<table>
<thead><tr><th>run</th>
{% for name in section.header %}<th class="{{ 'number' if loop.index > texts }}">{{ name }}</th>{% endfor %}
</tr></thead>
{% for run, cells in section.rows %}
<tr class="run-{{ runs.index(run) }} {{ run.state }} {{ 'best' if run.best }}">
<td>{% if pictures %}<i></i>{% endif %}{{ run.name }}</td>
{% for cell in cells %}
<td class="{{ 'number' if loop.index > texts else 'state' if section.header[loop.index0] == 'state' }}">{{ cell }}</td>
{% endfor %}
</tr>
{% endfor %}
</table>
{% if section.note %}<p class="note">{{ section.note }}</p>{% endif %}
</section>
{% endfor %}
</main>
</html>
"""


def page(report: Report, metrics: Sequence[Metrics]) -> str:
    """`metrics` are those of the report's runs, in their order."""
    curves = {number: own for number, own in enumerate(metrics) if len(own.get("step", ()))}
    template = Environment(autoescape=True, trim_blocks=True).from_string(TEMPLATE)
    return template.render(
        title=report["name"] or "Runs",
        runs=report["runs"],
        verdicts=[(verdict(sweep), sweep["best"]) for sweep in report["sweeps"]],
        pens={number: pen(order) for order, number in enumerate(curves)},
        pictures=list(plots(curves)),
        sections=sections(report, setting_columns=8),
    )
