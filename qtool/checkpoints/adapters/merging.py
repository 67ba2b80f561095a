"""From a base's tensors and an adapter's changes to the merged model's tensors and config."""

import re

import numpy as np

from qtool.arrays import Array, Cast
from qtool.checkpoints.adapters.arrays import RowsReplaced
from qtool.checkpoints.adapters.changes import ModuleChange
from qtool.checkpoints.adapters.config import AdapterConfig
from qtool.checkpoints.adapters.names import BaseNames
from qtool.checkpoints.adapters.updates import updated_experts, updated_weight, wrong_base
from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import Finding, QtoolError, Severity
from qtool.jsontext import Json
from qtool.kernels.dtypes import OUTPUT_FLOATS
from qtool.models.config import values_of, with_values
from qtool.schemes.tensor import Tensor

#: The matrices with a row for each token, as `BaseNames.plain_spelling` has them.
_EMBEDDINGS = ("embed_tokens", "wte", "embed_in", "embeddings", "embeddings.word_embeddings")
_HEAD = "lm_head"
_CLASS_WITH_HEAD = re.compile("ForCausalLM|LMHeadModel|ForConditionalGeneration")
_LAYER = re.compile(r"(.*?\.)(\d+)(\..*)")


class Merge:
    """`tensors` has those that the adapter changes or adds, as lazy arrays, by the base's names."""

    def __init__(
        self, base: Checkpoint, changes: dict[str, ModuleChange], adapter: AdapterConfig
    ) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.config: Json = base.config
        #: Signs of a wrong base that `--allow` can overrule.
        self.faults: list[Finding] = []
        self.is_untied = False
        self._base, self._adapter = base, adapter
        self._float_dtype = base.float_dtype()
        self._arrays = {name: tensor.data for name, tensor in base.tensors.items()}
        self._names = BaseNames(base.tensors, base.config)
        found = (self._names.find(f"{module}.weight") for module in _EMBEDDINGS)
        self._embedding = next(filter(None, found), None)
        self._head = self._names.find(f"{_HEAD}.weight")

        remaining = {self._names.plain_spelling(f"{c.module}.weight"): c for c in changes.values()}
        if len(remaining) < len(changes):
            raise QtoolError("ambiguous", "the adapter changes a module under two names")
        if self._embedding:
            pair = self._names.plain_spelling(self._embedding), f"{_HEAD}.weight"
            if remaining.keys() & pair and self._has_tied_head():
                module = self._embedding.removesuffix(".weight")
                embedding = remaining.pop(pair[0], ModuleChange(module))
                head = remaining.pop(pair[1], ModuleChange(_HEAD))
                self._merge_tied(self._embedding, embedding, head)
        for change in remaining.values():
            self._merge(change)
        self._settle_vocabulary()
        self._require_every_layer()

    def _merge(self, change: ModuleChange) -> None:
        module = change.module
        if change.trained_values and not any(
            self._names.find(f"{module}.{leaf}") for leaf in change.trained_values
        ):
            raise QtoolError(
                "wrong_base",
                f"the adapter's modules_to_save has '{module}', which the base lacks; if that is "
                "the head of another task, give a base that was saved for that task",
            )
        for leaf, values in (change.base_values | change.trained_values).items():
            name = self._find(f"{module}.{leaf}")
            self._arrays[name] = self._replacement(name, values)
            self._put(name, self._arrays[name])
        if change.updates and not self._names.find(f"{module}.weight"):
            for name, merged in updated_experts(change, self._arrays, self._names, self._adapter):
                self._put(name, merged)
        elif change.updates or change.token_rows:
            name = self._find(f"{module}.weight")
            self._put(name, self._with_lora(self._with_tokens(self._arrays[name], change), change))

    def _find(self, name: str) -> str:
        if found := self._names.find(name):
            return found
        raise wrong_base(f"the adapter changes '{name}', which the base does not have")

    def _replacement(self, name: str, values: Array) -> Array:
        """Only a tensor that has a row for each token may change its shape, and only in that."""
        shape = self._base.tensors[name].shape
        module = self._names.plain_spelling(name).rpartition(".")[0]
        may_resize = module in (*_EMBEDDINGS, _HEAD) and len(shape) == len(values.shape)
        if values.shape != shape and not (
            may_resize and values.size and values.shape[1:] == shape[1:]
        ):
            shapes = f"{list(shape)} in the base, but {list(values.shape)} in the adapter"
            raise wrong_base(f"'{name}' is {shapes}")
        return values

    def _with_tokens(self, weight: Array, change: ModuleChange, like: str = "") -> Array:
        """`like` is the module whose tokens they are if the config lists none for this one."""
        if change.token_rows is None:
            return weight
        indices = self._adapter.token_indices(change.module)
        indices = (self._adapter.token_indices(like) if indices is None else indices) or []
        if len(weight.shape) != 2 or change.token_rows.shape != (len(indices), weight.shape[1]):
            found = f"{len(indices)} trainable tokens with rows of {list(change.token_rows.shape)}"
            raise wrong_base(f"'{change.module}' is {list(weight.shape)}, but has {found}")
        if beyond := [index for index in indices if not 0 <= index < weight.shape[0]]:
            raise QtoolError(
                "wrong_base",
                f"token {beyond[0]} was trained, but '{change.module}' has {weight.shape[0]:,} "
                "rows; if it was resized, save the adapter with save_embedding_layers=True",
            )
        return RowsReplaced(weight, np.array(indices, np.int64), change.token_rows)

    def _with_lora(self, weight: Array, change: ModuleChange) -> Array:
        if len(change.updates) > 1:
            message = f"qtool does not know which parameters the LoRAs of '{change.module}' are for"
            raise QtoolError("unsupported", message)
        for lora in change.updates:
            weight = updated_weight(weight, change.module, lora, self._adapter, self._base.config)
        return weight

    def _put(self, name: str, values: Array, like: str = "") -> None:
        """Round the values, once, to the dtype of the base's tensor `like`, or of `name`."""
        old = self._base.tensors[like or name]
        if old.problem:
            raise old.problem
        if not old.real:  # such as a counter in a module that was saved whole
            if values.dtype != old.type:
                raise wrong_base(f"'{name}' is {old.type} with no scale, so nothing merges into it")
        else:
            is_float = not old.quantized and old.type in OUTPUT_FLOATS
            dtype = old.type if is_float else old.dtype or self._float_dtype
            values = Cast(values, dtype, advice="the adapter's changes are too large for the base")
        self.tensors[name] = Tensor.plain(name, values, old.file)

    def _has_tied_head(self) -> bool:
        """Whether the model has a head that is its embedding, whether or not a copy is stored."""
        config = self._base.config
        if self._head and self._embedding:
            tied = values_of(config, "tie_word_embeddings")
            pair = self._arrays[self._head], self._arrays[self._embedding]
            return bool(tied and tied[0]) and _are_equal(*pair)
        return bool(_CLASS_WITH_HEAD.search(str(config.get("architectures", "ForCausalLM"))))

    def _merge_tied(self, name: str, embedding: ModuleChange, head: ModuleChange) -> None:
        """Merge the changes of the embedding `name`, and of the head that is tied to it.

        In training a LoRA or a copy belongs to only one of the two, so they may have come apart.
        The merged model then has a head of its own.
        """
        shared = self._arrays[name]
        for change in (head, embedding):
            for leaf in (change.base_values | change.trained_values).keys() - {"weight"}:
                values = (change.base_values | change.trained_values)[leaf]  # such as a bias
                self._merge(ModuleChange(change.module, base_values={leaf: values}))
            if "weight" in change.base_values:
                shared = self._replacement(name, change.base_values["weight"])

        def own_weight(change: ModuleChange) -> Array:
            trained = change.trained_values.get("weight")
            return self._replacement(name, trained) if trained else shared

        inputs = self._with_tokens(own_weight(embedding), embedding)
        if head.token_rows or head.trained_values:
            outputs = self._with_tokens(own_weight(head), head, like=embedding.module)
        elif embedding.trained_values and not self._adapter.ensure_weight_tying:
            outputs = shared
        else:
            outputs = inputs
        is_tied = outputs is inputs and not embedding.updates and not head.updates
        head_name = self._head or _head_name(name, self._base.config)
        self._put(name, self._with_lora(inputs, embedding))
        self._put(head_name, self._with_lora(outputs, head), like=name)
        if is_tied or _are_equal(self.tensors[name].data, self.tensors[head_name].data):
            if not self._head:
                del self.tensors[head_name]
            return
        self._head = head_name
        self.config = with_values(self.config, "tie_word_embeddings", False)
        self.is_untied = True

    def _settle_vocabulary(self) -> None:
        """Give the config the new number of tokens, if the embedding was resized."""
        names = list(filter(None, (self._embedding, self._head)))
        tensors = [self.tensors.get(name) or self._base.tensors[name] for name in names]
        rows = {tensor.name: tensor.shape[:1] for tensor in tensors}
        old_rows = {self._base.tensors[name].shape[:1] for name in names if name in self._arrays}
        if set(rows.values()) <= old_rows:
            return
        if len(set(rows.values())) > 1:
            sizes = " and ".join(f"'{name}' {count[0]:,}" for name, count in rows.items())
            raise wrong_base(f"after the merge, the numbers of rows differ: {sizes}")
        self.config = with_values(self.config, "vocab_size", tensors[0].shape[0])

    def _require_every_layer(self) -> None:
        """An adapter of a shallower model of the same width fits in every tensor that it has."""
        counts = values_of(self._base.config, "num_hidden_layers")
        counts += values_of(self._base.config, "n_layer")
        if not self._adapter.adapts_every_layer or len(counts) != 1 or type(counts[0]) is not int:
            return
        adapted = [match for name in self.tensors if (match := _LAYER.fullmatch(name))]
        kinds = {(match[1], match[3]) for match in adapted}
        last = max((int(match[2]) for match in adapted), default=0)
        for name in self._base.tensors:
            match = _LAYER.fullmatch(name)
            if match and (match[1], match[3]) in kinds and last < int(match[2]) < counts[0]:
                fault = f"the adapter ends at layer {last}, and has nothing for the base's '{name}'"
                # One that peft did not save may have been cut down on purpose.
                severity: Severity = "error" if self._adapter.peft_version else "warning"
                self.faults.append(Finding("tensors", severity, wrong_base(fault).message))
                return


def _head_name(embedding: str, config: Json) -> str:
    """What transformers saves the head as, going by where it saves the embedding."""
    if embedding.startswith("language_model."):
        return f"language_model.{_HEAD}.weight"
    return "embed_out.weight" if config.get("model_type") == "gpt_neox" else f"{_HEAD}.weight"


def _are_equal(first: Array, second: Array) -> bool:
    return first.shape == second.shape and all(
        np.array_equal(first.values(box), second.values(box)) for box in first.pieces()
    )
