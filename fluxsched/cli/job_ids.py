"""Sets of jobs on the command line: ids, ranges such as 8-47, and what `batch` printed."""

from collections.abc import Callable, Iterable
from typing import Any

import click

from fluxsched.api.schema.id_sets import Runs, parse_ids
from fluxsched.cli.connection import Command, job_argument
from fluxsched.formats.errors import FormatError
from fluxsched.formats.job_id import parse_job_id

_MOST_SPELT_OUT = 2**16


def parse_jobs(text: str) -> Runs:
    if not (words := text.replace(",", " ").split()):
        raise FormatError("no job is named: give its id")
    return [
        parse_ids(word)[0] if "-" in word and not word[0].isalpha() else (job := parse_job_id(word), job)
        for word in words
    ]


def jobs_argument(metavar: str = "JOB...", **settings: Any) -> Callable[[Command], Command]:
    def joined(ctx: click.Context, param: click.Parameter, given: Iterable[Runs]) -> Runs:
        return [run for runs in given for run in runs]

    return job_argument("runs", metavar, parse_jobs, nargs=-1, callback=joined, **settings)


def has_ranges(runs: Runs) -> bool:
    return any(first != last for first, last in runs)


def spelt_out(runs: Runs) -> list[int]:
    if sum(last - first for first, last in runs) > _MOST_SPELT_OUT:
        raise click.UsageError(f"ranges may name at most {_MOST_SPELT_OUT} jobs here")
    return [job_id for first, last in runs for job_id in range(first, last + 1)]
