"""The tests that every architecture must pass, run over tiny random models.

To test an architecture, add a module to `families/` with a list named `CASES`:

    from tests.architectures.case import TINY, Case, Converter
    from tests.architectures.settings import HEAD_SIZES, ROPES, USUAL

    CASES = [
        Case(
            name="olmo2",
            architecture="olmo2",
            model_class="Olmo2ForCausalLM",
            config=TINY | {"rope_theta": 5e5},
            draws=USUAL | {"window": [{"sliding_window": 24}]},
        ),
    ]

Nothing else lists it. `case.py` explains each field: how published checkpoints are saved, the
tokenizer, which builds of llama.cpp run it, where the converter is wrong, vision towers and
embedders. Shape the first case like the family's main release, and add one for each release that
differs in kind. Give every scalar a value that is not its default, and make windows shorter than
96 tokens, or a mistake cannot show. A case should cost a few seconds in all.

    pytest --peers tests/architectures -k olmo2                    # everything for these cases
    pytest --peers tests/architectures -k "olmo2 and predictions"  # one test
    pytest --peers tests/architectures -k olmo2 --basetemp /tmp/x  # keep the files, in /tmp/x/olmo2

| Module              | What must hold                                                           |
|---------------------|--------------------------------------------------------------------------|
| `test_table`        | Every architecture has a case, and converts both ways. Needs no torch.   |
| `test_llama_cpp`    | llama.cpp's logits, ids, text and stop tokens are those of transformers. |
| `test_converter`    | Tensors and keys are the converter's, and types are llama-quantize's.    |
| `test_commands`     | `check`, `compare`, `calibrate`, `evaluate` and a budget work quietly.   |
| `test_back_again`   | qtool's file and the converter's come back as the same model.            |
| `test_releases`     | The configs in a family's `RELEASES` are accepted. Needs no torch.        |
| `test_drawn`        | Each setting in `draws` gives a right file or a refusal.                 |

The tests know qtool only through `qtool.files`. `specimen.py` makes each model and its files,
once in a session; a test that only one family needs can ask the `specimens` fixture for them.
`tests/support/llama_cpp.py` says where llama.cpp is looked for. QTOOL_SEED draws other
combinations of settings.
"""

import pytest

pytest.register_assert_rewrite("tests.architectures.specimen", "tests.support.judging")
