"""Turns texts into unit vectors, with a local ONNX model or an OpenAI-compatible endpoint."""

import hashlib
import json
import re
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]

MAX_TOKENS = 128  # what small sentence models are trained on
MODEL_FILES = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")
_WORD = re.compile(r"\d*[a-zA-Z][a-zA-Z\d]*")
# Each pair means the same and shares no character, so only a model that reads Chinese links them.
_PARAPHRASES = (
    ("明天会下雨吗", "气象预报"),
    ("订一张机票", "购买航班座位"),
    ("我头疼发烧", "看医生治病"),
    ("播放一首歌", "听音乐"),
    ("肚子饿了", "点外卖吃饭"),
    ("股票涨了多少", "证券市场行情"),
    ("这句话用英文怎么说", "外语翻译"),
    ("孩子考试成绩", "学生的分数"),
)
_UNRELATED = (
    "convert currency at today's rate",
    "find a recipe for dinner",
    "restart the database server",
    "translate a poem",
    "track a parcel",
    "measure blood pressure",
)


class Embedder(Protocol):
    # Equal for two embedders only if their vectors are.
    identity: str
    batch_size: int

    def embed(self, texts: Sequence[str], timeout_s: float) -> Vectors: ...


class LocalModel:
    """A sentence-transformers model with mean pooling, exported to ONNX."""

    batch_size = 16

    def __init__(self, model: str) -> None:
        import onnxruntime  # type: ignore[import-untyped]
        from tokenizers import Tokenizer, Truncation
        from tokenizers.models import WordPiece

        weights = _find(model, MODEL_FILES)
        tokenizer = Tokenizer.from_file(str(_find(model, ["tokenizer.json"])))
        tokenizer.padding, tokenizer.truncation = None, Truncation(MAX_TOKENS)
        self._tokenizer = tokenizer.compile()
        # Its whole words, commonest first. Other kinds of tokenizer do not tell them from pieces.
        ids = self._tokenizer.get_vocab() if isinstance(tokenizer.model, WordPiece) else {}
        self.vocabulary = sorted(filter(_WORD.fullmatch, ids), key=ids.__getitem__)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # The other cores are for routing.
        self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]
        with weights.open("rb") as file:
            self.identity = hashlib.file_digest(file, "sha256").hexdigest()

    def embed(self, texts: Sequence[str], timeout_s: float) -> Vectors:
        # One by one: a quantized model's vectors depend on what else is in the batch.
        return unit(np.array([self._embed(text) for text in texts]))

    def pieces(self, text: str) -> list[list[str]]:
        """Those of each word: just one, if it is in the vocabulary."""
        words: list[list[str]] = []
        for token in self._tokenizer.tokenize(text, add_special_tokens=False):
            if token.startswith("##"):
                words[-1].append(token[2:])
            else:
                words.append([token])
        return words

    def _embed(self, text: str) -> Vectors:
        ids = np.array([self._tokenizer.encode(text).ids], np.int64)
        given = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        tokens = self._session.run(None, {name: given[name] for name in self._inputs})[0][0]
        return np.asarray(tokens.mean(axis=0))


class Endpoint:
    batch_size = 16

    def __init__(self, url: str, model: str, api_key: str) -> None:
        self._url = url.rstrip("/").removesuffix("/embeddings") + "/embeddings"
        self._model = model
        self._api_key = api_key
        self.identity = f"{self._url} {model}"

    def embed(self, texts: Sequence[str], timeout_s: float) -> Vectors:
        body = json.dumps({"model": self._model, "input": list(texts)}).encode()
        request = urllib.request.Request(self._url, body, {"Content-Type": "application/json"})
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        with urllib.request.urlopen(request, timeout=timeout_s) as response:
            by_index = {each["index"]: each["embedding"] for each in json.load(response)["data"]}
        return unit(np.array([by_index[index] for index in range(len(texts))], np.float32))


class Traits(NamedTuple):
    dimensions: int
    # The cosine of texts with nothing in common: near 0 for some models and 0.7 for others.
    baseline: float
    multilingual: bool


def probe(embedder: Embedder, timeout_s: float) -> Traits:
    """Measures what would otherwise be settings."""
    pairs = embedder.embed([text for pair in _PARAPHRASES for text in pair], timeout_s)
    nearest = (pairs[0::2] @ pairs[1::2].T).argmax(axis=1)
    linked = int((nearest == np.arange(len(_PARAPHRASES))).sum())
    unrelated = embedder.embed(_UNRELATED, timeout_s)
    baseline = float(np.median((unrelated @ unrelated.T)[np.triu_indices(len(_UNRELATED), 1)]))
    return Traits(pairs.shape[1], min(baseline, 0.95), linked >= len(_PARAPHRASES) * 3 // 4)


def unit(vectors: Vectors) -> Vectors:
    if vectors.ndim != 2 or not vectors.size or not np.isfinite(vectors).all():
        raise ValueError("the model did not return a vector of numbers for each text")
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, 1e-12), np.float32)


def _find(model: str, files: Sequence[str]) -> Path:
    """The first of the files that the model has. The hub is not asked for what is on disk."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    folder = Path(model).expanduser()
    if folder.is_absolute() or folder.is_dir():
        for file in files:
            if (folder / file).is_file():
                return folder / file
    else:
        for file in files:
            cached = try_to_load_from_cache(model, file)
            try:
                return Path(cached if isinstance(cached, str) else hf_hub_download(model, file))
            except RemoteEntryNotFoundError:
                continue
    raise FileNotFoundError(f"{model} has no {' or '.join(files)}")
