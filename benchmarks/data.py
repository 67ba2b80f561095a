"""The benchmark's inputs, each made when it is first asked for."""

import os
import shutil

import ml_dtypes
import numpy as np

import qtool
from tests.support import layout_generators as layouts


class Data:
    """`size` is the bytes of a model as 16-bit floats; every input is about that much work."""

    def __init__(self, folder, size, threads):
        self.folder, self.size, self.threads = folder, size, threads
        self.out = folder / "out"
        self.width = 4096 if size >= 1 << 30 else 256
        self.inner = self.width * 3
        self.layers = -(-size // (2 * self.width * (4 * self.width + 3 * self.inner)))
        folder.mkdir(parents=True, exist_ok=True)

    def made(self, name, make):
        path = self.folder / name
        if not path.exists():
            self.clear()
            make(self.out / name)
            (self.out / name).rename(path)
            os.sync()
        return path

    def clear(self):
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir()

    def weights(self, rows, columns):
        values = np.random.default_rng(0).standard_normal((rows, columns), np.float32) * 0.02
        return values.astype(ml_dtypes.bfloat16)

    def llama(self):
        """Normally distributed weights, in the shapes and under the names of a Llama model."""
        square, tall = self.weights(self.width, self.width), self.weights(self.inner, self.width)
        layer = {f"self_attn.{part}_proj": square for part in "qkvo"}
        layer |= {
            "mlp.gate_proj": tall,
            "mlp.up_proj": tall,
            "mlp.down_proj": tall.reshape(self.width, -1),
        }
        layer |= {"input_layernorm": square[0], "post_attention_layernorm": square[0]}
        tensors = {"model.embed_tokens.weight": square[:256], "model.norm.weight": square[0]}
        for number in range(self.layers):
            tensors |= {f"model.layers.{number}.{name}.weight": t for name, t in layer.items()}
        return tensors

    def floats(self):
        return self.made("float.safetensors", lambda path: qtool.save(path, self.llama()))

    def float_bytes(self):
        return self.floats().stat().st_size

    def quantized(self, name, source=None, **options):
        source = source or self.floats()
        return self.made(
            f"{name}.safetensors", lambda p: qtool.files.quantize(source, p, **options)
        )

    def published(self, layout):
        """A sharded model folder."""
        shapes = {} if self.width == 4096 else {"shape": (2, 256, 256)[layout != "gpt-oss" :]}
        return self.made(
            layout, lambda p: layouts.GENERATORS[layout](p, self.float_bytes(), **shapes)
        )

    def narrow(self):
        """Rows of 16 values."""
        matrix = self.weights(self.width, self.width).reshape(-1, 16)
        tensors = {f"t{n}": matrix for n in range(self.float_bytes() // matrix.nbytes)}
        return self.made("narrow.safetensors", lambda path: qtool.save(path, tensors))

    def gguf(self):
        from tests.support.llama_gguf import write_llama_gguf

        config = {
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.width // 128,
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "vocab_size": 256,
        }
        return self.made("f16.gguf", lambda p: write_llama_gguf(p, self.llama().items(), config))
