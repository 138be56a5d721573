"""The search process: follows the router's updates, embeds in the background and answers."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, BinaryIO, NoReturn

import msgspec
import numpy as np
from tenacity import RetryCallState, Retrying, wait_exponential

from agentreach.v1 import common_pb2
from reach_router.search import text
from reach_router.search.index import Index
from reach_router.search.meaning import Meaning, Reading
from reach_router.search.messages import LENGTH, Answer, Query, Setup, Update, frame
from reach_router.search.ranking import rank
from reach_server import logs

SEARCHES_AT_ONCE = 8  # most of their time is spent in the model or waiting for an endpoint
REST_AFTER_FAILURE_S = 2.0  # so that not every search waits for an endpoint that is down
_BACKOFF = wait_exponential(multiplier=0.25, max=60)

_LOADING = "the model is still loading"
_NOT_LOADED = "the model could not be loaded; the router's log says why"
_FAILING = "the model is not answering; the router's log says why"
_UNREADABLE = "the model does not read this language"


class Worker:
    def __init__(self, setup: Setup, output: BinaryIO) -> None:
        self._setup = setup
        self._output = output
        self._index = Index()
        self._lock = threading.Condition()  # guards the index and the output
        self._searches = ThreadPoolExecutor(SEARCHES_AT_ONCE)
        self._meaning: Meaning | None = None
        self._why_no_model = _LOADING if setup.model else setup.why_lexical
        self._resting_until = 0.0
        self._searched = False
        if setup.model:
            threading.Thread(target=_or_exit, args=[self._keep_embedding], daemon=True).start()

    def update(self, update: Update) -> None:
        with self._lock:
            for slot, skill in update.skills.items():
                document = text.document(common_pb2.Skill.FromString(skill)) if skill else None
                self._index.put(slot, document)
            self._lock.notify()

    def search(self, query: Query) -> None:
        self._searches.submit(_or_exit, self._answer, query, self._index.clock)

    def _answer(self, query: Query, asked_at: int) -> None:
        meaning, intents = self._meaning, text.intents(query.text)
        if meaning:
            reading, why_lexical = self._embed_query(meaning, query.text, intents)
        else:
            reading, why_lexical = None, self._why_no_model
        baseline = meaning.traits.baseline if meaning else 0
        slots = np.frombuffer(query.slots, np.intc).astype(np.intp)
        with self._lock:
            if not self._searched:
                self._searched = True
                self._lock.notify()
            # A slot that was refilled meanwhile may hold a skill that the caller must not see.
            slots = self._index.unchanged_since(asked_at, slots)
            waiting = len(slots) - int(self._index.embedded(slots).sum()) if meaning else 0
            if reading and waiting == len(slots) and waiting:
                reading, why_lexical = None, "the skills are still being embedded"
            if why_lexical:
                notice = f"searched by words alone: {why_lexical}"
            elif waiting:
                notice = f"{waiting:,} of {len(slots):,} skills are not yet searched by meaning"
            else:
                notice = ""
            texts = [query.text, *intents]
            matches = rank(self._index, slots, texts, reading, baseline, query.top_k)
            indexing = why_lexical == _LOADING or waiting > 0
            answer = Answer(query.number, matches, reading is not None, notice, indexing)
            self._output.write(frame(answer))
            self._output.flush()

    def _embed_query(
        self, meaning: Meaning, query: str, intents: list[str]
    ) -> tuple[Reading | None, str]:
        """What it means, or why that is not known."""
        if not meaning.can_read(query):
            return None, _UNREADABLE
        if time.monotonic() < self._resting_until:
            return None, _FAILING
        try:
            return meaning.of_query(query, intents), ""
        except Exception as error:  # Whatever ails a model, words still work.
            logs.warning("search_embedding_failed", message=repr(error))
            self._resting_until = time.monotonic() + REST_AFTER_FAILURE_S
            return None, _FAILING

    def _keep_embedding(self) -> NoReturn:
        meaning = Retrying(wait=_BACKOFF, before_sleep=self._not_loaded)(Meaning, self._setup)
        words = len(meaning.lexicon.unlearnt) if meaning.lexicon else 0
        traits = meaning.traits._asdict()
        logs.info("search_model_loaded", model=self._setup.model, words=words, **traits)
        self._meaning = meaning
        while True:
            for attempt in Retrying(wait=_BACKOFF, before_sleep=_not_embedded):
                with attempt:
                    # Ever smaller batches, in case the endpoint refuses their size or one text.
                    halvings = attempt.retry_state.attempt_number - 1
                    self._embed_some(meaning, max(1, meaning.batch_size >> halvings))

    def _embed_some(self, meaning: Meaning, limit: int) -> None:
        """Skills and words take turns. A mesh where nobody searches is spared the words."""
        index, lexicon = self._index, meaning.lexicon
        unlearnt = lexicon.unlearnt if lexicon else []
        with self._lock:
            self._lock.wait_for(lambda: index.unembedded or (self._searched and unlearnt))
            batch = {slot: index.documents[slot] for slot in islice(index.unembedded, limit)}
            for slot in batch:  # To the back, so that a failure holds up no others.
                index.unembedded[slot] = index.unembedded.pop(slot)
        if batch:
            vectors = meaning.of_documents(list(batch.values()))
            with self._lock:
                for (slot, document), vector in zip(batch.items(), vectors, strict=True):
                    index.put_vector(slot, document, vector)
        if lexicon and self._searched and unlearnt:
            lexicon.learn_some()
            if not unlearnt:
                logs.info("search_words_embedded")

    def _not_loaded(self, state: RetryCallState) -> None:
        self._why_no_model = _NOT_LOADED
        logs.warning("search_model_not_loaded", model=self._setup.model, message=_cause(state))


def _not_embedded(state: RetryCallState) -> None:
    logs.warning("search_embedding_failed", message=_cause(state))


def _cause(state: RetryCallState) -> str:
    return repr(state.outcome and state.outcome.exception())


def _or_exit(job: Callable[..., object], *arguments: Any) -> None:
    """The router starts another process, where a dead thread would leave callers waiting."""
    try:
        job(*arguments)
    except Exception:
        logs.exception("search_failed")
        os._exit(1)


def _messages(source: BinaryIO) -> Iterator[Setup | Update | Query]:
    decoder = msgspec.msgpack.Decoder(Setup | Update | Query)
    while len(header := source.read(LENGTH.size)) == LENGTH.size:
        (length,) = LENGTH.unpack(header)
        if len(body := source.read(length)) == length:
            yield decoder.decode(body)


def main() -> NoReturn:
    # What a library prints must go to the log, not in between the answers.
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    for message in _messages(sys.stdin.buffer):
        match message:
            case Setup():
                logs.configure("router", message.log_level)
                worker = Worker(message, output)
            case Update():
                worker.update(message)
            case Query():
                worker.search(message)
    os._exit(0)  # without waiting for a download


if __name__ == "__main__":
    main()
