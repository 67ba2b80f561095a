"""The settings in which two models of known architectures differ."""

from typing import NamedTuple

from qtool.models.rules.architecture import Architecture
from qtool.models.rules.keys import Setting, are_alike


class SettingDifference(NamedTuple):
    name: str
    in_a: str
    in_b: str
    #: Whether the two agree all the same on texts that fit in a sliding window.
    beyond_window: bool = False


def setting_differences(
    a: Architecture, b: Architecture, both_are_folders: bool
) -> list[SettingDifference]:
    """What makes the two compute something else on texts that fit the shorter context.

    A setting that GGUF folds into weights counts only between two folders. Otherwise it shows
    when the tensors are compared.
    """
    if a.name != b.name:
        return [SettingDifference("the architecture", a.name, b.name)]
    context = min(a.config.context, b.config.context)
    of_b = {setting.name: setting for setting in b.settings(context)}
    return [
        SettingDifference(ours.name, _shown(ours), _shown(theirs), ours.beyond_window)
        for ours in a.settings(context)
        if (theirs := of_b.get(ours.name)) and (both_are_folders or not ours.folded)
        if not are_alike(ours.value, theirs.value)
    ]


def _shown(setting: Setting) -> str:
    return setting.shown or ("none" if setting.value is None else f"{setting.value!r:.200}")
