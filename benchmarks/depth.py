"""Peak memory and CPU time of `calibrate` and `quantize --tune`, on a shallow and a deep model.

    python -m benchmarks.depth FOLDER [--width 512] [--tokens 2048]

The models are random Llamas that differ only in their number of layers. This needs the `models`
extra, and Linux or macOS.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

DEPTHS = (6, 48)


def make_models(folder: Path, width: int) -> None:
    import tokenizers
    import transformers

    bytewise = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {letter: number for number, letter in enumerate(sorted(bytewise.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = bytewise()
    for layers in DEPTHS:
        config = transformers.LlamaConfig(
            vocab_size=len(vocabulary),
            hidden_size=width,
            intermediate_size=2 * width,
            num_attention_heads=width // 64,
            num_hidden_layers=layers,
        )
        place = folder / f"{layers}-layers"
        transformers.LlamaForCausalLM(config).save_pretrained(place)
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(place)


def measured(*arguments: object) -> str:
    command = [sys.executable, "-m", "qtool", *map(str, arguments)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return f"{megabytes:,.0f} MB, {usage.ru_utime + usage.ru_stime:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=2048)
    given = parser.parse_args()
    # In a process of its own, since a child's peak memory starts from its parent's.
    maker = multiprocessing.Process(target=make_models, args=(given.folder, given.width))
    maker.start()
    maker.join()
    options = "--text", argparse.__file__, "--tokens", given.tokens, "--threads=1", "--quiet"
    for layers in DEPTHS:
        model, stats = given.folder / f"{layers}-layers", given.folder / "stats.safetensors"
        print(f"{layers} layers, calibrate: {measured('calibrate', model, stats, *options)}")
        output, tuning = given.folder / "tuned.safetensors", ("--tune", "--calibration", stats)
        figures = measured("quantize", model, output, "--type=int4", *tuning, *options)
        print(f"{layers} layers, --tune: {figures}", flush=True)


if __name__ == "__main__":
    main()
