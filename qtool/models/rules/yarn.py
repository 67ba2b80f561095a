"""YaRN settings that a family's published models have, and that llama.cpp does not read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from qtool.models.rules.header import HeaderReader, HeaderWriter
from qtool.models.rules.rope import Rope
from qtool.models.rules.rotary import Rotary

_STATED = ("beta_fast", "beta_slow", "truncate")


@dataclass(frozen=True)
class RopeWithYarnHabit(Rope):
    """The file states these settings all the same, so that they come back with the model."""

    #: The values that are written with a note. Others that llama.cpp would ignore are refused.
    published: Mapping[str, object] = field(default_factory=dict)
    #: The note.
    habit: str = ""

    def has_yarn_keys_for(self, rotary: Rotary) -> bool:
        given = rotary.parameters
        excused = [name for name, value in self.published.items() if given.get(name) == value]
        return super().has_yarn_keys_for(rotary.but(**dict.fromkeys(excused)))

    def write_yarn(self, rotary: Rotary, header: HeaderWriter) -> None:
        super().write_yarn(rotary, header)
        self.write_stated(rotary, header)

    def write_stated(self, rotary: Rotary, header: HeaderWriter) -> None:
        given = rotary.parameters
        for name in _STATED:
            if name == "truncate" and name in given:
                header.put(_key(name), bool(given.get(name)))
            elif given.get(name):
                header.put(_key(name), given.number(name))
        if self._meets_habit(rotary):
            header.note_habit(self.habit)

    def read_scaling(self, header: HeaderReader, plain: Rotary) -> Rotary:
        rotary = super().read_scaling(header, plain)
        if rotary.kind != "yarn":
            return rotary
        for name, value in self.published.items():
            if header.get(_key(name), self.assumed(rotary, name)) == value:
                rotary = rotary.but(**{name: value})
        if self._meets_habit(rotary):
            header.note_habit(self.habit)
        return rotary

    def assumed(self, rotary: Rotary, name: str) -> object:
        """What a file that lacks the key for a setting is taken to mean."""
        return None

    def _meets_habit(self, rotary: Rotary) -> bool:
        return self.has_yarn_keys_for(rotary) and not super().has_yarn_keys_for(rotary)


def _key(name: str) -> str:
    return f"rope.scaling.yarn_{name}"
