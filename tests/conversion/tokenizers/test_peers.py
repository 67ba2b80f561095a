"""llama.cpp and transformers give the same token ids, from a folder and on the way back to one."""

import pytest

from qtool.conversion.tokenizers import tokenizer_files
from tests.support import llama_cpp
from tests.support.tokenizers import AWKWARD, KINDS, TEXT, save_documents
from tests.support.vocabularies import keys_in, messages, write_vocabulary

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


def loaded(folder):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)


def restored(keys, folder):
    files, _, findings = tokenizer_files(keys)
    assert messages(findings) == ""
    save_documents(folder, files)
    return loaded(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_each_familys_tokenizer_both_ways(tokenizer, tmp_path, kind):
    source = tokenizer(kind)
    keys, findings = source.convert()
    assert messages(findings) == ""
    text = f"{AWKWARD} {TEXT.strip()}"
    expected = loaded(source.path).encode(text)
    assert llama_cpp.tokenize(write_vocabulary(tmp_path / "v.gguf", keys), text) == expected
    assert restored(keys, tmp_path / "back").encode(text) == expected


@pytest.mark.parametrize("name", ["llama-spm", "deepseek-coder", "starcoder", "bert-bge"])
def test_published_vocabularies_become_folders_with_the_recorded_ids(tmp_path, name):
    """llama.cpp's source has, for each, texts and the ids that the original tokenizer gave them."""
    if not (script := llama_cpp.converter()):
        pytest.skip("needs llama.cpp's source; set QTOOL_LLAMA_CPP")
    path = script.parent / "models" / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    back = restored(keys_in(path), tmp_path)
    for text, line in zip(texts[:-1], lines, strict=True):
        assert back.encode(text, add_special_tokens=False) == list(map(int, line.split())), text
