"""Corpora whose ids are known without a tokenizer: the word w17 has id 17."""

import gzip
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from lathe_tools.prepare.cli import main

WORDS = 1000
BOS, EOS = WORDS, WORDS + 1
CONTAINERS = ["txt", "txt.gz", "jsonl", "json.gz", "jsonl.zst", "parquet"]


def write_tokenizer(path, words=WORDS, specials=("<s>", "</s>"), **parts):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    vocab = {f"w{i}": i for i in range(words)} | {token: words + i for i, token in enumerate(specials)}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": vocab[token], "content": token, **flags} for token in specials],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "w0"},
    }
    path.write_text(json.dumps(definition | parts))
    return path


def make_documents(count, seed=0):
    """Lists of ids. Each starts with its own number, in two digits of base WORDS."""
    draw = random.Random(seed)
    return [[*divmod(i, WORDS), *draw.choices(range(WORDS), k=draw.randrange(30))] for i in range(count)]


def number_of(document):
    return document[0] * WORDS + document[1]


def text_of(document):
    return " ".join(f"w{i}" for i in document) + "\n"


def write_corpus(path, documents):
    """In the container that the name says. Plain text has one document a line."""
    texts = [text_of(document) for document in documents]
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"url": ["x"] * len(texts), "text": texts}), path, row_group_size=170)
        return path
    if ".json" in path.name:
        texts = [json.dumps({"meta": {"text": 1}, "text": text}) + "\n" for text in texts]
    data = "".join(texts).encode()
    compress = {".gz": gzip.compress, ".zst": zstandard.ZstdCompressor(write_content_size=False).compress}
    # Two members or frames, which meet within a line.
    path.write_bytes(b"".join(map(compress.get(path.suffix, bytes), (data[:101], data[101:]))))
    return path


def prepare(*arguments):
    try:
        return main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def ids_of(folder, split):
    return np.fromfile(folder / f"{split}.bin", {16: "<u2", 32: "<u4"}[manifest_of(folder)["bits"]]).tolist()


def documents_of(folder, split, eos=EOS):
    documents = [[]]
    for token in ids_of(folder, split):
        if token == eos:
            documents.append([])
        else:
            documents[-1].append(token)
    assert documents.pop() == []
    return documents


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
