"""Key rules for attention: the number and size of heads, and sliding windows."""

from collections.abc import Iterator
from dataclasses import dataclass

from qtool.jsontext import Json
from qtool.models.rules.config import FULL, SLIDING, ModelConfig, periodic_layer_types
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import KeyRule, Setting, one_for_all

WINDOW, WINDOW_PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
_HEAD_SIZES = ("attention.key_length", "attention.value_length")


class KeyValueHeads(KeyRule):
    """Both programs assume as many heads for keys and values as for queries."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        header.put("attention.head_count_kv", config.kv_heads)

    def read(self, header: HeaderReader, config: Json) -> None:
        heads = config.get("num_attention_heads")
        config["num_key_value_heads"] = one_for_all(header.get("attention.head_count_kv", heads))

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield Setting("num_key_value_heads", config.kv_heads)


@dataclass(frozen=True)
class HeadSize(KeyRule):
    """Both programs assume that the heads share the model's width among them."""

    #: Whether llama.cpp can do nothing else for this architecture.
    must_fill_width: bool = False
    #: Whether the keys are written if the config states the size, even if it is the usual one.
    writes_usual: bool = True

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        is_usual = config.head_dim * config.heads == config.width
        if self.must_fill_width and not is_usual:
            header.refuse(
                f"head_dim in config.json is {config.head_dim}, but llama.cpp loads this "
                "architecture only if it is hidden_size over num_attention_heads"
            )
        if "head_dim" in config and (self.writes_usual or not is_usual):
            for key in _HEAD_SIZES:
                header.put(key, config.head_dim)

    def read(self, header: HeaderReader, config: Json) -> None:
        sizes = ModelConfig(config)
        usual = sizes.width // sizes.heads
        of_keys, of_values = (header.get(key, usual) for key in _HEAD_SIZES)
        if of_keys != of_values:
            header.refuse(f"heads of {of_keys!r:.20} for keys have {of_values!r:.20} for values")
        elif self.must_fill_width and of_keys != usual:
            header.reject(f"{header.full_name(_HEAD_SIZES[0])} must be {usual}")
        config["head_dim"] = of_keys

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        yield Setting("head_dim", config.head_dim)


class IgnoredWindow(KeyRule):
    """llama.cpp has no sliding window for the architecture, so is exact only within it."""

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        if config.window:
            header.limit_context(config.window, "llama.cpp lacks this model's sliding window")

    def read(self, header: HeaderReader, config: Json) -> None:
        header.ignore(WINDOW)
        config["sliding_window"] = None

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        return window_settings(config, context)


@dataclass(frozen=True)
class PeriodicWindow(KeyRule):
    """The last layer of each period has full attention, and the others a sliding window."""

    #: What llama.cpp assumes without the keys.
    period: int
    window: int | None = None
    #: Whether full attention is in the first layer of each period instead.
    full_first: bool = False

    def _layer_types(self, layers: int, period: int) -> list[str]:
        return periodic_layer_types(layers, period, full_first=self.full_first)

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        types, layers = config.layer_types, config.layers
        if SLIDING not in types and self.window is None:
            return
        header.put(WINDOW, config.count("sliding_window", config.context))
        periods = (self.period, *range(1, layers + 2))
        period = next((n for n in periods if self._layer_types(layers, n) == types), None)
        if period is None:
            header.refuse(
                "layer_types in config.json has full attention at uneven intervals, which "
                "llama.cpp cannot do for this architecture"
            )
        elif period != self.period:
            header.put(WINDOW_PATTERN, period)

    def read(self, header: HeaderReader, config: Json) -> None:
        layers, window = ModelConfig(config).layers, header.get(WINDOW, self.window)
        pattern = header.get(WINDOW_PATTERN, self.period)
        if not window:
            config["layer_types"] = periodic_layer_types(layers, 1)
            return
        config["sliding_window"] = window
        if isinstance(pattern, list):
            config["layer_types"] = [SLIDING if slides else "full_attention" for slides in pattern]
        else:
            period = ModelConfig({"pattern": pattern or layers + 1}).count("pattern")
            config["layer_types"] = self._layer_types(layers, period)

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        return window_settings(config, context)


@dataclass(frozen=True)
class ListedWindow(KeyRule):
    """The file lists which layers have the sliding window."""

    #: What llama.cpp assumes without the list, as in `PeriodicWindow`. None if it needs the list.
    period: int | None = None

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        if any(kind not in (FULL, SLIDING) for kind in config.layer_types):
            raise config.wrong("layer_types", f"a list of {FULL!r} and {SLIDING!r}")
        header.put(WINDOW, config.count("sliding_window", config.context))
        if SLIDING not in config.layer_types:
            header.refuse("llama.cpp loads this architecture only if a layer has a sliding window")
        header.put(WINDOW_PATTERN, [kind == SLIDING for kind in config.layer_types])

    def read(self, header: HeaderReader, config: Json) -> None:
        layers, pattern = ModelConfig(config).layers, header.get(WINDOW_PATTERN)
        is_listed = isinstance(pattern, list) and len(pattern) == layers
        if not header.get(WINDOW):
            header.reject(f"the key {header.full_name(WINDOW)} is missing")
        elif not is_listed and (self.period is None or isinstance(pattern, list)):
            header.reject(f"{header.full_name(WINDOW_PATTERN)} must have an item for each layer")
        else:
            PeriodicWindow(self.period or 1).read(header, config)

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        return window_settings(config, context)


def window_settings(config: ModelConfig, context: int) -> Iterator[Setting]:
    """Which layers have which window. One that covers the whole context is as good as none."""
    window = config.window if config.window and config.window < context else None
    layers = [n for n, kind in enumerate(config.layer_types) if window and kind == SLIDING]
    shown = f"{window} in {len(layers)} of {config.layers} layers" if window else "none"
    yield Setting("sliding_window", (window, layers), shown, beyond_window=True)
