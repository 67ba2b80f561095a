"""Undoing what conversion to GGUF does, so that a file pairs with its Hugging Face original."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from qtool.arrays import InMemory
from qtool.conversion.converted import GgufFile
from qtool.errors import Finding, QtoolError, blame, listing
from qtool.formats.base import Contents
from qtool.formats.gguf.values import Keys, value_of
from qtool.jsontext import Json
from qtool.models.architectures import ARCHITECTURES
from qtool.models.gguf_names import EMBEDDING, HEAD
from qtool.models.identify import ARCHITECTURE_KEY, model_of_folder, model_of_gguf
from qtool.models.identify_tower import tower_of_gguf
from qtool.models.roles import Role, role_of
from qtool.models.rules.architecture import Architecture
from qtool.models.rules.config import MAX_LAYERS
from qtool.models.rules.rope import FREQUENCY_TABLE, LONG_TABLE, SHORT_TABLE
from qtool.models.rules.steps import InterleaveHalves, Permute, Transpose
from qtool.models.rules.tensors import TensorRule, ZeroTensor, zeros
from qtool.models.rules.tower import is_of_audio
from qtool.schemes.tensor import Tensor

_LAYER = re.compile(r"blk\.(\d{1,9})\.")
#: Tensors that stand for settings, which are compared as such.
_TABLES = (FREQUENCY_TABLE, LONG_TABLE, SHORT_TABLE)


@dataclass
class PairedSide:
    """One side's tensors under the names by which they pair. Each keeps its own `name`."""

    tensors: dict[str, Tensor]
    notes: list[Finding] = field(default_factory=list)

    def note(self, message: str) -> None:
        self.notes.append(Finding("renamed", "note", message))


def pair_with_gguf(
    file: Contents,
    converted: dict[str, Tensor],
    config: Json,
    originals: dict[str, Tensor],
    projector: GgufFile | None = None,
) -> tuple[PairedSide, PairedSide]:
    """The GGUF file's side and the checkpoint's, both under the checkpoint's names.

    The `projector` that fits the file joins its side, if the checkpoint has that tower too.
    """
    gguf_side, original_side = PairedSide(converted), PairedSide(originals)
    with blame(file.file.label):
        model = pairing_model(file.facts.keys(), converted, config, originals)
        if model is None:
            if not len(converted) == len(originals) == 1:
                gguf_side.notes.append(_unknown_architecture(file))
            return gguf_side, original_side
        tower_rules, of_tower = _shared_tower(projector, model, originals)
        constants = _shared_constants(file, converted, model, originals)
        pairing = _Pairing(model, converted | of_tower, originals, tower_rules, constants)
    if pairing.gguf.tensors.keys().isdisjoint(originals):
        return gguf_side, original_side
    undone = f"undid llama.cpp's renaming{_other_changes(model)} ({model.name})"
    pairing.gguf.notes.insert(0, Finding("renamed", "note", f"{file.file.label}: {undone}"))
    return pairing.gguf, pairing.original


def _shared_tower(
    projector: GgufFile | None, model: Architecture, originals: Mapping[str, object]
) -> tuple[list[TensorRule], dict[str, Tensor]]:
    """The rules of a vision tower that both sides have, and the projector's tensors of it."""
    reading = projector and tower_of_gguf(projector.keys, projector.tensors)
    if not projector or not reading:
        return [], {}
    tower = reading.tower
    if not any(tower.owns(model.standard_name(name)) for name in originals):
        return [], {}
    return tower.rules, {
        name: tensor
        for name, tensor in projector.tensors.items()
        if name not in tower.embedding_rows and not is_of_audio(name)
    }


def _shared_constants(
    file: Contents, converted: dict[str, Tensor], model: Architecture, originals: Iterable[str]
) -> dict[str, Tensor]:
    """The checkpoint's tensors that the file has as keys, with the file's values."""
    reading = model.constant_tensors() and model_of_gguf(file.facts.keys(), converted)
    constants = reading.model.constant_tensors() if reading else {}
    return {
        name: Tensor.plain(name, InMemory(constants[standard]))
        for name in originals
        if constants and (standard := model.standard_name(name)) in constants
    }


def pairing_model(
    keys: Keys, converted: Mapping[str, Tensor], config: Json, originals: Mapping[str, object]
) -> Architecture | None:
    """The model whose rules lead from one side to the other.

    The checkpoint's config is preferred, as only it tells what was folded into the file's weights.
    """
    name = keys[ARCHITECTURE_KEY].plain if ARCHITECTURE_KEY in keys else None
    try:
        model = model_of_folder(config, originals, in_gguf=converted)
        if model and model.name == name and model.layout:
            return model
    except QtoolError:
        pass  # The file's keys will do, and `check` says what is wrong with the config.
    weights = {name: tensor for name, tensor in converted.items() if name not in _TABLES}
    reading = model_of_gguf(_implied_counts(str(name), weights) | keys, weights, originals)
    return reading.model if reading else None


def _implied_counts(architecture: str, tensors: Mapping[str, Tensor]) -> Keys:
    """A file of a few tensors may lack the keys that say how many layers and experts there are."""
    layers = [int(found[1]) + 1 for name in tensors if (found := _LAYER.match(name))]
    stacks = [
        t.shape[0]
        for name, t in tensors.items()
        if role_of(name) is Role.STACKED_EXPERTS and len(t.shape) == 3
    ]
    counts = {"block_count": min(max(layers, default=1), MAX_LAYERS)}
    if stacks:
        counts |= {"expert_count": stacks[0], "expert_used_count": 1}
    return {f"{architecture}.{key}": value_of(count) for key, count in counts.items()}


class _Pairing:
    def __init__(
        self,
        model: Architecture,
        converted: dict[str, Tensor],
        originals: dict[str, Tensor],
        tower_rules: list[TensorRule],
        constants: dict[str, Tensor],
    ) -> None:
        self.model = model
        self.gguf, self.original = PairedSide(constants), PairedSide(dict(originals))
        self._converted = converted
        self._unpaired = dict(converted)
        self._first_target: dict[str, str] = {}
        self._stored_names = {model.standard_name(name): name for name in originals}
        self._embedding = self._stored_names.get(f"{model.embedding_module}.weight")
        self._head = self._stored_names.get(f"{model.head_module}.weight")
        for rule in (*model.layout, *tower_rules):
            if isinstance(rule, ZeroTensor):
                self._expect_zeros(rule)
            elif rule.targets != (HEAD,):
                self._undo(rule)
        self._pair_heads()
        self._leave_out_spares()
        self.gguf.tensors |= self._unpaired
        self._restore_order()

    def _restore_order(self) -> None:
        """List the file's tensors as it has them, and not as the rules do."""
        position = {name: number for number, name in enumerate(self._converted)}

        def place(entry: tuple[str, Tensor]) -> int:
            name, tensor = entry
            return position.get(self._first_target.get(name, tensor.name), len(position))

        self.gguf.tensors = dict(sorted(self.gguf.tensors.items(), key=place))

    def _stored_name(self, name: str) -> str:
        return self._stored_names.get(name, name)

    def _undo(self, rule: TensorRule) -> None:
        targets = [self._converted[name] for name in rule.targets if name in self._converted]
        sources = [self._stored_name(name) for name in rule.sources]
        if len(targets) < len(rule.targets):
            return
        if rule.draft and self.original.tensors.keys().isdisjoint(sources):
            return
        for name in rule.targets:
            del self._unpaired[name]
        self._first_target |= dict.fromkeys(sources, rule.targets[0])
        if unreadable := next((tensor for tensor in targets if tensor.problem), None):
            self.gguf.tensors |= dict.fromkeys(sources, unreadable)
            return
        own_name = "+".join(rule.targets)
        restored = zip(sources, rule.backward(targets).values(), strict=True)
        for number, (name, tensor) in enumerate(restored):
            tensor.name = f"{own_name}[{number}]" if len(sources) > 1 else own_name
            self.gguf.tensors[name] = tensor
        if rule.changes_values:
            self._round_as_converted(rule, sources)

    def _round_as_converted(self, rule: TensorRule, names: list[str]) -> None:
        """The steps round to float32, so the last bits that they lose are no difference."""
        tensors = [self.original.tensors[name] for name in names if name in self.original.tensors]
        is_readable = all(tensor.real and not tensor.problem for tensor in tensors)
        if is_readable and [tensor.shape for tensor in tensors] == list(rule.sources.values()):
            again = rule.backward(list(rule.forward(tensors).values())).values()
            for name, tensor, rounded in zip(names, tensors, again, strict=True):
                self.original.tensors[name] = replace(tensor, data=rounded.data)

    def _expect_zeros(self, rule: ZeroTensor) -> None:
        if rule.target in self._converted:
            self.original.tensors[rule.target] = zeros(rule.target, rule.shape)

    def _pair_heads(self) -> None:
        """A head that is tied to the embedding may be stored by either side, or both."""
        standard = f"{self.model.head_module}.weight"
        if head := self._unpaired.pop(HEAD, None):
            self.gguf.tensors[self._head or standard] = head
            has_last_layers = any(name in self.original.tensors for name in self._final_norms())
            if self._embedding and not self._head and has_last_layers:
                self.original.tensors[standard] = self.original.tensors[self._embedding]
                self.original.note(_also_the_head(self._embedding, HEAD))
        elif self._head and EMBEDDING in self._converted:
            self.gguf.tensors[self._head] = self._converted[EMBEDDING]
            self.gguf.note(_also_the_head(EMBEDDING, self._head))
        if self._head and not self._embedding and self.model.is_tied:
            embedding = f"{self.model.embedding_module}.weight"
            self.original.tensors[embedding] = self.original.tensors[self._head]

    def _final_norms(self) -> list[str]:
        rules = (rule for rule in self.model.rules if "output_norm.weight" in rule.targets)
        return [self._stored_name(name) for rule in rules for name in rule.sources]

    def _leave_out_spares(self) -> None:
        """What follows from the config, towers, and draft layers that only one side has."""
        drafts = [rule for rule in self.model.rules if rule.draft]
        draft_sources = {name for rule in drafts for name in rule.sources}
        draft_targets = {name for rule in drafts for name in rule.targets}
        of_original = [
            stored
            for name, stored in self._stored_names.items()
            if stored not in self.gguf.tensors
            if name in draft_sources or self.model.spare(name) or name.endswith(".input_scale")
        ]
        tables = set(_TABLES)
        with suppress(QtoolError):  # `check` says what is wrong with the settings
            tables.update(self.model.header().tables)
        of_gguf = [
            name
            for name in self._unpaired
            if name in tables or name in draft_targets or name.endswith(".input_scale")
        ]
        for side, tensors, names in (
            (self.original, self.original.tensors, of_original),
            (self.gguf, self._unpaired, of_gguf),
        ):
            for name in names:
                del tensors[name]
            if names:
                side.note(f"left out {listing(names)}, as no weight of the text model")


def _also_the_head(embedding: str, head: str) -> str:
    return f"compared '{embedding}' with '{head}' too, as it is also the head"


def _other_changes(model: Architecture) -> str:
    steps = [step for rule in model.rules for step in rule.steps]
    changes = {
        "order of query and key rows": any(isinstance(s, InterleaveHalves) for s in steps),
        "order of rows": any(isinstance(step, Permute) for step in steps),
        "transposing of matrices": any(isinstance(step, Transpose) for step in steps),
        "changes to values, such as those of norms": any(step.changes_values for step in steps),
    }
    return "".join(f" and its {words}" for words, applies in changes.items() if applies)


def _unknown_architecture(file: Contents) -> Finding:
    message = (
        f"{file.file.label}: the architecture '{file.facts.values.get(ARCHITECTURE_KEY, '')}' is "
        f"not known, so its tensors keep llama.cpp's names and row order; qtool knows "
        f"{', '.join(ARCHITECTURES)}; for others, pair the names with --rename"
    )
    return Finding("unknown_architecture", "warning", message)
