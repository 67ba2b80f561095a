"""The key rule for a rope: each kind by the keys or tables that llama.cpp really reads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from qtool.jsontext import Json
from qtool.kernels.operands import Data
from qtool.models.rules.config import FULL, SLIDING, ModelConfig
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import KeyRule, Setting, are_alike, set_setting, shortest
from qtool.models.rules.rotary import ORIGINAL_CONTEXT, ROPE_TYPES, Rotary, yarn_magnitude

FREQUENCY_TABLE = "rope_freqs.weight"
LONG_TABLE, SHORT_TABLE = "rope_factors_long.weight", "rope_factors_short.weight"
USUAL_BASE = 10000.0

_DIMS, _ORIGINAL = "rope.dimension_count", "rope.scaling.original_context_length"
_TYPE, _FACTOR = "rope.scaling.type", "rope.scaling.factor"
_MAGNITUDE = "rope.scaling.attn_factor"
_BETAS = {name: f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow")}
#: llama.cpp's converter writes these for any architecture, but few of its loaders read them.
UNREAD_KEYS = (
    *(f"rope.scaling.yarn_{name}" for name in ("ext_factor", "attn_factor", "truncate")),
    *("rope.scaling.yarn_log_multiplier", "rope.scaling.finetuned", *_BETAS.values()),
)


def _whole_head(config: ModelConfig) -> int:
    return config.head_dim


@dataclass(frozen=True)
class Rope(KeyRule):
    """The rope of the layers with full attention. It comes after the rules for the heads."""

    #: Whether the config has a rope for each type of layer.
    by_layer_type: bool = False
    #: The size of the part of a head to which the rope applies.
    head_size: Callable[[ModelConfig], int] = _whole_head
    #: Whether transformers rotates only `partial_rotary_factor` of that.
    is_partial: bool = False
    #: What llama.cpp's loader for the architecture takes: a table of any fixed frequencies, two
    #: tables between which it chooses by the context, and YaRN's `beta_fast` and `beta_slow`.
    reads_table: bool = False
    reads_long_tables: bool = False
    reads_betas: bool = False
    #: Whether the base is left out if it is the one that llama.cpp assumes.
    omits_usual_base: bool = False

    @property
    def path(self) -> str:
        return f"rope_parameters.{FULL}" if self.by_layer_type else "rope_parameters"

    def rotary(self, config: ModelConfig) -> Rotary:
        parameters, dims = ModelConfig(config.part(self.path)), self.head_size(config)
        if self.is_partial:
            dims = int(dims * min(parameters.number("partial_rotary_factor", 1), 1))
        return Rotary(parameters, dims, config.context)

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        rotary = self.rotary(config)
        if rotary.base != USUAL_BASE or not self.omits_usual_base:
            header.put("rope.freq_base", rotary.base)
        if rotary.kind in ("default", "dynamic"):
            return
        if rotary.kind == "linear":
            header.put(_TYPE, "linear")
            header.put(_FACTOR, rotary.factor)
        elif rotary.kind == "yarn" and self.has_yarn_keys_for(rotary):
            self.write_yarn(rotary, header)
        elif rotary.kind == "longrope" and self.reads_long_tables:
            self._write_long_tables(rotary, header)
        elif self.reads_table and _has_fixed_frequencies(rotary):
            header.tables[FREQUENCY_TABLE] = rotary.divisors().astype(np.float32)
            if not are_alike(rotary.magnitude, 1.0):
                header.put(_MAGNITUDE, rotary.magnitude)
        else:
            names = ("rope_type", "beta_fast", "beta_slow", "truncate")
            given = rotary.parameters
            stated = ", ".join(f"{n} {given.get(n)!r:.30}" for n in names if n in given)
            header.refuse(
                f"the rope in config.json has {stated}, which llama.cpp cannot do for this "
                "architecture, so the file would load and be wrong"
            )
            if rotary.kind == "yarn":
                self.write_yarn(rotary, header)

    def has_yarn_keys_for(self, rotary: Rotary) -> bool:
        """Whether llama.cpp's own YaRN gives these frequencies."""
        unread = ("truncate",) if self.reads_betas else ("truncate", *_BETAS)
        return are_alike(rotary.divisors(), rotary.but(**dict.fromkeys(unread)).divisors())

    def write_yarn(self, rotary: Rotary, header: HeaderWriter) -> None:
        header.put(_TYPE, "yarn")
        header.put(_FACTOR, rotary.factor)
        header.put(_ORIGINAL, rotary.original_context)
        for name, key in _BETAS.items():
            if self.reads_betas and rotary.parameters.get(name):
                header.put(key, rotary.parameters.number(name))
        beyond_usual = rotary.magnitude / yarn_magnitude(rotary.factor)
        if not are_alike(beyond_usual, 1.0):
            header.put(_MAGNITUDE, beyond_usual)

    def _write_long_tables(self, rotary: Rotary, header: HeaderWriter) -> None:
        header.put(_MAGNITUDE, rotary.magnitude)
        header.tables[LONG_TABLE] = rotary.divisors(long=True)
        header.tables[SHORT_TABLE] = rotary.divisors()
        if not _has_fixed_frequencies(rotary):
            header.note_habit(
                f"llama.cpp uses the long rope factors throughout if its -c is over "
                f"{rotary.original_context:,}; transformers goes by the length of the text"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        header.ignore(*UNREAD_KEYS)
        head_size = self.head_size(ModelConfig(config))
        dims = header.get(_DIMS, head_size)
        base = shortest(header.get("rope.freq_base", USUAL_BASE))
        rope = {"rope_type": "default", "rope_theta": base}
        if self.is_partial and isinstance(dims, int) and 0 < dims <= head_size:
            rope["partial_rotary_factor"] = _share(dims, head_size)
        elif dims != head_size:
            header.reject(f"{header.full_name(_DIMS)} is {dims!r:.20}, but must be {head_size}")
            dims = head_size
        plain = Rotary(ModelConfig(rope), dims, ModelConfig(config).context)
        set_setting(config, self.path, self.read_scaling(header, plain).parameters.entries)

    def read_scaling(self, header: HeaderReader, plain: Rotary) -> Rotary:
        given = ModelConfig(
            {
                "factor": header.get(_FACTOR, header.get("rope.scale_linear")) or 1.0,
                "attn_factor": header.get(_MAGNITUDE, 1.0),
                ORIGINAL_CONTEXT: header.get(_ORIGINAL, plain.context),
            }
        )
        kind, original = header.get(_TYPE, "linear"), given.count(ORIGINAL_CONTEXT)
        factor = 1.0 if kind == "none" else shortest(given.number("factor"))
        magnitude = shortest(given.number("attn_factor"))
        rotary = plain
        if kind not in ("none", "linear", "yarn", "longrope"):
            header.reject(f"{header.full_name(_TYPE)} is {kind!r:.30}, which llama.cpp rejects")
        elif kind == "yarn":
            betas = {name: header.get(key) for name, key in _BETAS.items() if key in header}
            stated = {ORIGINAL_CONTEXT: original} | (betas if self.reads_betas else {})
            rotary = plain.but(rope_type="yarn", factor=factor, **stated)
        elif factor != 1:
            rotary = plain.but(rope_type="linear", factor=factor)
        if (tables := self._tables(header, plain.dims // 2)) is not None:
            return _with_tables(rotary, *tables, magnitude * rotary.magnitude, original)
        if are_alike(magnitude, 1.0):
            return rotary
        if kind == "yarn":
            return rotary.but(attention_factor=magnitude * rotary.magnitude)
        ones = np.ones(plain.dims // 2, np.float32)
        return _with_tables(rotary, ones, ones, magnitude, original)

    def _tables(self, header: HeaderReader, pairs: int) -> tuple[Data, Data] | None:
        """The divisors for a short text and for a long one."""
        if self.reads_table and (fixed := header.table(FREQUENCY_TABLE, pairs)) is not None:
            return fixed, fixed
        if self.reads_long_tables or (self.reads_table and header.get(_TYPE) == "longrope"):
            short, long = header.table(SHORT_TABLE, pairs), header.table(LONG_TABLE, pairs)
            if short is not None and long is not None:
                return short, long
        return None

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        if FULL in config.layer_types or not self.by_layer_type:
            yield rope_setting("rope", self.rotary(config))


class SlidingRope(KeyRule):
    """A second rope, for the layers with a sliding window. llama.cpp takes only its base."""

    _PATH = f"rope_parameters.{SLIDING}"

    def rotary(self, config: ModelConfig) -> Rotary:
        return Rotary(ModelConfig(config.part(self._PATH)), config.head_dim, config.context)

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        rotary = self.rotary(config)
        header.put("rope.freq_base_swa", rotary.base)
        if SLIDING not in config.layer_types:
            return
        if rotary.kind not in ("default", "dynamic"):
            header.refuse(
                f"the rope of the sliding layers in config.json has rope_type {rotary.kind!r:.30}, "
                "but llama.cpp scales only that of the other layers"
            )
        elif f"{header.architecture}.{_MAGNITUDE}" in header.keys:
            header.refuse(
                "the rope in config.json has an attention factor of its own, which llama.cpp "
                "would apply to the sliding layers too"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        base = shortest(header.get("rope.freq_base_swa", USUAL_BASE))
        set_setting(config, self._PATH, {"rope_type": "default", "rope_theta": base})
        if not are_alike(header.get(_MAGNITUDE, 1.0), 1.0):
            header.refuse(f"{header.full_name(_MAGNITUDE)} would apply to the sliding layers too")

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        sliding = [n for n, kind in enumerate(config.layer_types) if kind == SLIDING]
        yield Setting("the layers with the sliding rope", sliding)
        if sliding:
            yield rope_setting("the sliding layers' rope", self.rotary(config))


def rope_setting(name: str, rotary: Rotary) -> Setting:
    """A rope by what it does, since the same frequencies can be spelled in several ways."""
    if rotary.kind not in ROPE_TYPES:
        return Setting(name, rotary.parameters.entries, str(rotary))
    switch = None if _has_fixed_frequencies(rotary) else rotary.original_context
    effect = (rotary.frequencies(), rotary.frequencies(long=True), switch, rotary.magnitude)
    return Setting(name, effect, str(rotary))


def _has_fixed_frequencies(rotary: Rotary) -> bool:
    return rotary.kind in ROPE_TYPES and are_alike(rotary.divisors(), rotary.divisors(long=True))


def _share(dims: int, head_size: int) -> float:
    """A `partial_rotary_factor` that gives `dims`, though transformers rounds the product down."""
    share = dims / head_size
    return share if int(head_size * share) == dims else float(np.nextafter(share, 1))


def _with_tables(
    rotary: Rotary, short: Data, long: Data, magnitude: float, original: int
) -> Rotary:
    """Llama 3's scaling if the tables are that. Otherwise `longrope`, which can hold any."""
    short, long = short * rotary.divisors(), long * rotary.divisors()
    kept = ("rope_theta", "partial_rotary_factor")
    entries = {name: value for name, value in rotary.parameters.entries.items() if name in kept}
    plain = Rotary(ModelConfig(entries), rotary.dims, rotary.context)
    general = plain.but(
        rope_type="longrope",
        short_factor=[shortest(float(each)) for each in short],
        long_factor=[shortest(float(each)) for each in long],
        attention_factor=magnitude,
        factor=max(rotary.context / original, 1.0),
        **{ORIGINAL_CONTEXT: original},
    )
    llama3 = plain.but(
        rope_type="llama3",
        factor=shortest(float(long.max())),
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        **{ORIGINAL_CONTEXT: 8192},
    )
    is_llama3 = are_alike(rope_setting("", general).value, rope_setting("", llama3).value)
    return llama3 if is_llama3 and long.max() > 1 else general
