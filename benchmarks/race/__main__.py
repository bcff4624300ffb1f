"""Run the race: `python -m benchmarks.race [WORD ...]` takes the jobs with a word in their name.

A whole race also draws docs/race.svg.
"""

import sys
from pathlib import Path

from benchmarks.race import chart, files, pipelines, state, tables
from benchmarks.race.job import compete, grow

ratios = {}
for job in pipelines.JOBS + state.JOBS + files.JOBS + tables.JOBS:
    if not sys.argv[1:] or any(word in job.name for word in sys.argv[1:]):
        ratios[job.name] = compete(job)
        grow(job)
if not sys.argv[1:]:
    chart.draw(ratios, Path(__file__).parents[2] / "docs" / "race.svg")
