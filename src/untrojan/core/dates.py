"""The date, which is the same on every machine."""

from datetime import UTC, date, datetime


def today() -> date:
    return datetime.now(UTC).date()
