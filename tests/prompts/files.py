"""Writes records in each format, with other code than reads them."""

import csv
import gzip
import io
import json

import openpyxl
import pandas as pd
import yaml

from harness.prompts import read_source, select_prompts
from harness.settings import PromptSettings

SUFFIXES = ("jsonl", "json", "csv", "tsv", "xlsx", "parquet", "yaml")


def select(scoring=False, **settings):
    return select_prompts(read_source(PromptSettings(**settings), scoring).prompts, PromptSettings(**settings))


def read(path, data, scoring=False, **settings):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return select(scoring, path=str(path), **settings)


def notes_on(path, **settings):
    return "\n".join(read_source(PromptSettings(path=str(path), **settings), False).notes)


def json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if isinstance(cell.value, str)):
            cell.data_type = "s"
    data = io.BytesIO()
    book.save(data)
    return data.getvalue()


def encoded(records, suffix):
    if suffix.endswith(".gz"):
        return gzip.compress(encoded(records, suffix.removesuffix(".gz")))
    rows = [list(records[0]), *(list(record.values()) for record in records)]
    if suffix in ("csv", "tsv"):
        text = io.StringIO()
        csv.writer(text, dialect="excel" if suffix == "csv" else "excel-tab").writerows(rows)
        return text.getvalue().encode()
    return {
        "jsonl": lambda: "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode(),
        "json": lambda: json.dumps(records, indent=2).encode(),
        "yaml": lambda: yaml.safe_dump(records, default_style='"').encode(),
        "parquet": lambda: pd.DataFrame(records).to_parquet(),
        "xlsx": lambda: workbook(Prompts=rows),
    }[suffix]()
