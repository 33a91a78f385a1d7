"""Fills a page's template. Jinja escapes all but the charts."""

import datetime
import math
from typing import Any

import jinja2

from estimator_harness.storage import search

MAX_CHARTS = 24


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": _number,
        "duration": _duration,
        "value": search.show_value,
        "in_short": search.cause_in_short,
    }
    written = datetime.datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z")
    return environment.get_template(template).render(written=written, **values)


def _number(value: Any) -> str:
    if isinstance(value, list):
        return "an array"
    if isinstance(value, int):
        return f"{value:,}"
    return "" if value is None else "NaN" if math.isnan(value) else f"{value:.5g}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else str(datetime.timedelta(seconds=round(seconds)))
