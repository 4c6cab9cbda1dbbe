"""Dates and times of day as quantities: days since 1970, or since midnight."""

import functools
import math
import re
from datetime import UTC, datetime, timedelta

ISO, TIME_OF_DAY = "ISO", "time of day"
"""Two of the forms in which a column is written. Any other is the day's `strptime` format."""
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
SECONDS_PER_DAY = 86_400
ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d")
CLOCK = re.compile(r"(?:^| )(\d\d?):([0-5]\d)(?::([0-5]\d)(?:\.\d+)?)? ?([AP]M)?$", re.IGNORECASE)


def in_days(text: str, form: str) -> float:
    """To the whole second, or NaN if `text` is neither in that form nor in ISO's."""
    try:
        if ISO_DAY.match(text) and form != TIME_OF_DAY:
            moment = datetime.fromisoformat(text.removesuffix("UTC").removesuffix("GMT").rstrip())
            since = moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH
            return (since // timedelta(seconds=1)) / SECONDS_PER_DAY
        seconds = 0
        if clock := CLOCK.search(text):
            hour, minute, second = (int(part or 0) for part in clock.groups()[:3])
            hour = hour % 12 + 12 * (clock[4].upper() == "PM") if clock[4] else hour
            text, seconds = text[: clock.start()], 3_600 * hour + 60 * minute + second
        day = 0 if form == TIME_OF_DAY and clock and not text else _day(text, form)
    except ValueError:
        return math.nan
    return (day * SECONDS_PER_DAY + seconds) / SECONDS_PER_DAY


def iso_text(days: float, form: str) -> str:
    """The last whole second that is not after `days`: 2024-01-31 14:05:00, or 14:05:00."""
    seconds = math.floor(round(days * SECONDS_PER_DAY, 3))
    text = (EPOCH + timedelta(seconds=seconds)).isoformat(" ")[:19]
    return text[11:] if form == TIME_OF_DAY else text


def readable(days: float, form: str) -> str:
    """`iso_text`, without a time of midnight."""
    return iso_text(days, form).removesuffix(" 00:00:00")


@functools.lru_cache(2**16)
def _day(text: str, form: str) -> int:
    return (datetime.strptime(text, form).replace(tzinfo=UTC) - EPOCH).days
