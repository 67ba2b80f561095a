"""A model's description: its architecture, settings, tokenizer, stop tokens and chat template.

`reading` takes it from a folder or a GGUF file, `checking` holds the tensors against it, and
`comparing` sets two side by side. No value of a weight is read, and torch is never needed.
"""

from qtool.checkpoints.checkpoint import Checkpoint


def may_be_a_model(checkpoint: Checkpoint) -> bool:
    """Whether it can have a description: it is a whole folder, or a whole GGUF file.

    Ask before importing the other modules, which load every architecture.
    """
    is_whole = not (checkpoint.single or checkpoint.damage)
    return is_whole and (checkpoint.is_folder or checkpoint.container == "gguf")
