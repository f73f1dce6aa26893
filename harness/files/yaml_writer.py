"""Writes settings as YAML in which text reads back as text."""

import re

import yaml


class _Dumper(yaml.SafeDumper):
    """Quotes all text but plain words, so that readers of YAML 1.1 and 1.2 agree on it."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        plain = re.fullmatch(r"[A-Za-z_/][\w./-]*", data, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(tree: object) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=float("inf"))
