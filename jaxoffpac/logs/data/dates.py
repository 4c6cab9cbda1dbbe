"""Dates and times of day, from days since 1970 or since midnight back to text."""

import math
from datetime import timedelta

from jaxoffpac.logs.predict import EPOCH, SECONDS_PER_DAY, TIME_OF_DAY


def iso_text(days: float, form: str) -> str:
    """The last whole second that is not after `days`: 2024-01-31 14:05:00, or 14:05:00."""
    seconds = math.floor(round(days * SECONDS_PER_DAY, 3))
    text = (EPOCH + timedelta(seconds=seconds)).isoformat(" ")[:19]
    return text[11:] if form == TIME_OF_DAY else text


def readable(days: float, form: str) -> str:
    """`iso_text`, without a time of midnight."""
    return iso_text(days, form).removesuffix(" 00:00:00")
