"""What `inspect` says of a model."""

from contextlib import suppress
from dataclasses import asdict

from qtool.description.reading import Description
from qtool.errors import QtoolError
from qtool.results.records import Record


def model_record(description: Description) -> Record | None:
    """None if it describes neither a model nor a tokenizer. What is not stated is None."""
    if not description.states_a_model and not description.tokenizer:
        return None
    outline, tokenizer = description.outline, description.tokenizer
    with suppress(QtoolError):  # `check` says what is wrong with the settings
        if description.states_a_model and (model := description.model):
            outline = outline._replace(context=model.config.context)
    return Record(outline._asdict(), tokenizer=tokenizer and Record(asdict(tokenizer.summary)))
