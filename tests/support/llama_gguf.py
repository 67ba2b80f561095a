"""Writing a Llama-architecture GGUF file that `llama-quantize` accepts, one tensor at a time.

It does to names and rows what llama.cpp's converter does. The file has no vocabulary, so it can
be quantized but cannot generate text.
"""

import re
import shutil
import subprocess

import gguf
import numpy as np


def write_llama_gguf(path, tensors, config, architecture="llama"):
    """Write (Hugging Face name, array) pairs: matrices as float16, vectors as float32.

    `config` is the model's config.json as a dict. Data is spooled in TMPDIR, not held in memory.
    """
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    key_heads = config.get("num_key_value_heads", heads)
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    writer.add_block_count(layers)
    writer.add_context_length(config.get("max_position_embeddings", 2048))
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_rope_dimension_count(config.get("head_dim") or config["hidden_size"] // heads)
    writer.add_rope_freq_base(config.get("rope_theta", 10000.0))
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-5))
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)

    model = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(model, layers)
    for name, array in tensors:
        if architecture == "llama" and (match := re.search(r"\.([qk])_proj\.", name)):
            array = _interleaved(array, heads if match[1] == "q" else key_heads)
        stored = np.ascontiguousarray(array, np.float16 if array.ndim > 1 else np.float32)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")) or name, stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _interleaved(array, heads):
    """Rows taken in turn from the first and the second half of each head."""
    first, second = np.split(array.reshape(heads, len(array) // heads, -1), 2, axis=1)
    return np.stack([first, second], axis=2).reshape(array.shape)


def can_quantize():
    return shutil.which("llama-quantize") is not None


def llama_quantize(source, destination, file_type):
    """Quantize a GGUF file to a type such as Q4_K_M."""
    command = ["llama-quantize", source, destination, file_type]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return destination
