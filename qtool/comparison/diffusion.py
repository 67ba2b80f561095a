"""Pairing a diffusion model with the checkpoint that it was taken out of."""

from qtool.checkpoints.checkpoint import Checkpoint
from qtool.errors import Finding, listing
from qtool.models.diffusion.recognising import diffusion_model_of
from qtool.schemes.tensor import Tensor


def pair_diffusion(
    a: Checkpoint, b: Checkpoint
) -> tuple[dict[str, Tensor], dict[str, Tensor], list[Finding]] | None:
    """Both sides' tensors under A's names. None unless one side is the diffusion model alone.

    Two checkpoints with one prefix are compared whole, so that a lost VAE is found.
    """
    ours, theirs = diffusion_model_of(a.tensors), diffusion_model_of(b.tensors)
    if not ours or not theirs:
        return None
    if ours.prefix == theirs.prefix and "gguf" not in (a.container, b.container):
        return None
    sides = (a, ours), (b, theirs)
    others = [[name for name in side.tensors if not model.owns(name)] for side, model in sides]
    is_alone = not all(others)
    of_a, of_b = (
        {
            ours.prefix + name.removeprefix(model.prefix) if model.owns(name) else name: tensor
            for name, tensor in side.tensors.items()
            if (model.owns(name) or not is_alone) and not model.is_unused(name)
        }
        for side, model in sides
    )
    notes = []
    if is_alone and any(others):
        parts = dict.fromkeys(name.partition(".")[0] for names in others for name in names)
        message = f"compared the diffusion model alone ({ours.family.title}), without "
        notes.append(Finding("renamed", "note", message + listing(parts, 6)))
    return of_a, of_b, notes
