"""Users' data files as records, whatever their format."""

from harness.readers.data_file import DataFile, file_type_of
from harness.readers.record import Reading, Record, folded

__all__ = ["DataFile", "Reading", "Record", "file_type_of", "folded"]
