"""Users' data files as records, whatever their format. A new format is one reader and a line in `files.py`."""

from harness.readers.data_file import DataFile, file_type_of
from harness.readers.record import Reading, Record, folded

__all__ = ["DataFile", "Reading", "Record", "file_type_of", "folded"]
