"""Users' data files as records, whatever their format."""

from harness.readers.base import Reading, Record, folded
from harness.readers.data_file import DataFile, file_type_of

__all__ = ["DataFile", "Reading", "Record", "file_type_of", "folded"]
