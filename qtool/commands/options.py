"""Parsing the options that describe tensors: `--params`, `--rules`, and flags such as `--type`."""

from collections.abc import Mapping
from typing import Any

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.checkpoints.reading.like import resolve_like
from qtool.checkpoints.sources import Sources
from qtool.schemes.settings import SOURCE_KEYS, JsonSource, Rules, Settings, load_json


class OptionParser:
    """It needs the command's sources because `like` takes its parameters from another file."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._by_path: dict[str, Checkpoint] = {}

    def params(self, source: JsonSource | Rules | None, option: str = "--params") -> Rules:
        return source if isinstance(source, Rules) else self.rules(source, option, SOURCE_KEYS)

    def rules(self, source: JsonSource | None, option: str, keys: tuple[str, ...]) -> Rules:
        document = load_json(source, option)
        entries = Rules.parse(document, option, keys).entries
        return Rules({glob: self._resolved(entry, keys) for glob, entry in entries.items()}, option)

    def settings(self, options: Mapping[str, Any], keys: tuple[str, ...]) -> Settings:
        return self._resolved(Settings.parse(options, keys), keys)

    def _resolved(self, settings: Settings, keys: tuple[str, ...]) -> Settings:
        return resolve_like(settings, self._open_once, of_source="shape" in keys)

    def _open_once(self, path: str) -> Checkpoint:
        if path not in self._by_path:
            self._by_path[path] = self._sources.survey(path)
        return self._by_path[path]
