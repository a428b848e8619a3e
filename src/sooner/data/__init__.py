"""The one reader of prompt, trace and training files."""

from sooner.data.reader import read_records
from sooner.data.record import Record

__all__ = ["Record", "read_records"]
