"""What the encoders share: they see the whole text at once, and predict no tokens."""

import re
from typing import ClassVar

from qtool.models.rules.architecture import Rules, Spare
from qtool.models.rules.decoder import Decoder
from qtool.models.rules.keys import ComputedKey

BIDIRECTIONAL = ComputedKey("attention.causal", lambda config: False)


class TextEncoder(Decoder):
    """A restored folder has the class without a head, whose names lack the `root`."""

    #: The standard names of what was only for training, such as the head that fills in masks.
    training_heads: ClassVar[re.Pattern[str]]

    @property
    def needs_head(self) -> bool:
        return False

    def head_rules(self) -> Rules:
        return iter(())

    def saved_name(self, name: str) -> str:
        return name.removeprefix(f"{self.root}.")

    def spare(self, name: str) -> Spare | None:
        return "head" if self.training_heads.match(name) else super().spare(name)
