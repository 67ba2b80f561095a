"""Which layers a config's `config_groups` give stored scales for their inputs."""

from qtool.layouts.shared.declared import Declared, Patterns


class StaticInputs:
    """compressed-tensors and ModelOpt both say so with `input_activations.dynamic`."""

    def __init__(self, config: Declared) -> None:
        self._named: dict[str, bool] = {}
        patterns: dict[bool, list[str]] = {False: [], True: []}
        groups = config.section("config_groups")
        for key in [key for key, value in groups.values.items() if isinstance(value, dict)]:
            group = groups.section(key)
            inputs = group.values.get("input_activations")
            # NVFP4's "local" finds each block's scale as it runs, under a stored global one.
            static = isinstance(inputs, dict) and inputs.get("dynamic") in (False, "local")
            for target in group.texts("targets"):
                if target.startswith("re:"):
                    patterns[static].append(target[3:])
                else:
                    self._named[target] = static
        self._patterns = {key: Patterns(texts, config.source) for key, texts in patterns.items()}

    def covers(self, layer: str) -> bool:
        """By name, else by pattern, else by class."""
        if layer in self._named:
            return self._named[layer]
        for static, patterns in self._patterns.items():
            if patterns.match(layer):
                return static
        from qtool.models.roles import EMBEDDINGS, role_of  # whose patterns take time to compile

        is_embedding = role_of(f"{layer}.weight") in EMBEDDINGS
        return self._named.get("Embedding" if is_embedding else "Linear", False)
