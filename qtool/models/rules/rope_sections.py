"""The key rule for Qwen's interleaved multimodal rope (M-RoPE).

A token has a position in time, height and width, and for text the three are the same. The pairs of
a head's values take turns to follow them. Once height and width have had as many pairs as their
sections say, transformers gives the rest to time. llama.cpp instead starts the pattern anew after
the sum of the sections, and until then does not rotate a pair whose own section is used up.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from qtool.jsontext import Json
from qtool.models.rules.config import ModelConfig
from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.keys import KeyRule, Setting, set_setting
from qtool.models.rules.rope import Rope
from qtool.models.rules.rotary import Rotary

_KEY, _SETTING = "rope.dimension_sections", "rope_parameters.mrope_section"
_TIME, _HEIGHT, _WIDTH, _UNROTATED = range(4)
#: In radians a token. A slower pair hardly turns between the edges of an image.
_SLOW = 1e-3


@dataclass(frozen=True)
class RopeSections(KeyRule):
    """It comes after the `rope` itself."""

    rope: Rope
    #: What transformers assumes where a config is silent.
    default: tuple[int, int, int]

    def sections(self, config: ModelConfig) -> list[int]:
        sections = config.get(_SETTING, list(self.default))
        if not _are_counts(sections) or len(sections) < 3:
            raise config.wrong(_SETTING, "a list of three whole numbers")
        return list(sections[:3])

    def write(self, config: ModelConfig, header: HeaderWriter) -> None:
        rotary, sections = self.rope.rotary(config), self.sections(config)
        pairs = rotary.dims // 2
        wanted = _axes_in_transformers(sections, pairs)
        if not 0 < sum(sections) <= rotary.dims or _axes_in_llama_cpp(sections, pairs) != wanted:
            # With sections of one length, every pair is rotated, so text is exact.
            height, width = wanted.count(_HEIGHT), wanted.count(_WIDTH)
            sections = [max(height, width, 1), height, width]
        header.put(_KEY, [*sections, 0])
        axes = _axes_in_llama_cpp(sections, pairs)
        if _UNROTATED in axes or _fastest_difference(rotary, axes, wanted) > _SLOW:
            header.refuse(
                f"mrope_section in config.json is {self.sections(config)}, but llama.cpp cannot "
                "share the rope among time, height and width in that way"
            )

    def read(self, header: HeaderReader, config: Json) -> None:
        rotary, sections = self.rope.rotary(ModelConfig(config)), header.get(_KEY)
        if not _are_counts(sections) or len(sections) != 4 or not any(sections[:3]):
            header.reject(f"the key {header.full_name(_KEY)} is missing, or is not four counts")
            sections = [*self.default, 0]
        pairs, (_, height, width, _) = rotary.dims // 2, sections
        axes, wanted = _axes_in_llama_cpp(sections, pairs), _axes_in_transformers(sections, pairs)
        found = f"{header.full_name(_KEY)} is {sections}"
        if _fastest_difference(rotary, axes, wanted) > _SLOW:
            header.refuse(f"{found}, which transformers would apply in another way")
        elif unrotated := axes.count(_UNROTATED):
            header.note_habit(f"{found}, so llama.cpp leaves {unrotated} slow pairs unrotated")
        set_setting(config, _SETTING, [max(pairs - height - width, 0), height, width])
        set_setting(config, "rope_parameters.mrope_interleaved", True)

    def settings(self, config: ModelConfig, context: int) -> Iterator[Setting]:
        sections = self.sections(config)
        axes = _axes_in_transformers(sections, self.rope.rotary(config).dims // 2)
        yield Setting("mrope_section", axes, str(sections))


def _are_counts(sections: object) -> bool:
    return isinstance(sections, list) and all(type(n) is int and 0 <= n < 1 << 16 for n in sections)


def _axes_in_transformers(sections: Sequence[int], pairs: int) -> list[int]:
    """The position that each pair follows."""
    return [pair % 3 if pair // 3 < sections[pair % 3] else _TIME for pair in range(pairs)]


def _axes_in_llama_cpp(sections: Sequence[int], pairs: int) -> list[int]:
    places = (pair % sum(sections) for pair in range(pairs))
    return [place % 3 if place // 3 < sections[place % 3] else _UNROTATED for place in places]


def _fastest_difference(rotary: Rotary, first: list[int], second: list[int]) -> float:
    """The highest frequency among the pairs that follow different positions, before any scaling."""
    differing = [pair for pair, axis in enumerate(first) if axis != second[pair]]
    return float(rotary.base ** (-2 * differing[0] / rotary.dims)) if differing else 0.0
