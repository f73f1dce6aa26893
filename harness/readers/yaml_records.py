"""YAML: a list of records, or a document for each."""

from collections.abc import Iterator
from typing import Any

import yaml

from harness.files.yaml_reader import YamlReader
from harness.readers.base import Reading, Record, as_records, from_columns, wrapped_list


def read_yaml(text: str, reading: Reading) -> Iterator[Record]:
    return as_records(_items(YamlReader(text, reading.path), reading), reading)


def _items(reader: YamlReader, reading: Reading) -> Iterator[tuple[str, Any]]:
    nodes = [node for node in reader.documents if node.value != ""]
    if len(nodes) == 1:
        root = nodes[0]
        if isinstance(root, yaml.MappingNode):
            entries = reader.entries(root)
            shape = {
                name: node.value if isinstance(node, yaml.SequenceNode) else None for name, node in entries.items()
            }
            key = wrapped_list(shape, reading)
            root = entries[key] if key else root
        if isinstance(root, yaml.ScalarNode):  # YAML would fold its lines into one
            raise reader.error(root, "this is one text, and no list. Begin each record with `- `")
        nodes = root.value if isinstance(root, yaml.SequenceNode) else nodes
    items = [(f"line {node.start_mark.line + 1}", reader.value(node, "lossless")) for node in nodes]
    reader.warn_of_cuts(reading.note)
    is_bare = len(nodes) == 1 and nodes[0] in reader.documents
    yield from (is_bare and from_columns(items[0][1], reading)) or items
