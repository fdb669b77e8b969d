"""The demo's tasks: from texts to feeds, and from outputs to answers that a person can judge.

task = load_task("sentiment")
texts = task.texts(texts_from_the_user)
feeds = task.feeds(texts)
session = InferenceSession(task.model_file())
answers = task.answers(texts, [session.run(None, feed)[0] for feed in feeds])
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from wgpu_ep.errors import InputError
from wgpu_ep.models.catalogue import open_checkpoint, pretrained
from wgpu_ep.models.checkpoint import Checkpoint
from wgpu_ep.models.encoder import Head, class_labels, has_segments, head_of
from wgpu_ep.models.graph import Array
from wgpu_ep.models.store import Progress, silent
from wgpu_ep.models.tokenizer import Tokenizer

Feed = dict[str, Array]

_MASK = "[MASK]"
_CHOICES_SHOWN = 5


class Choice(NamedTuple):
    label: str
    score: float


class Answer(NamedTuple):
    question: str
    choices: tuple[Choice, ...]  # best first

    @property
    def best(self) -> Choice:
        return self.choices[0]

    def agrees_with(self, other: "Answer") -> bool:
        """Only the best label counts: one flipped rounding can reorder the near ties below it."""
        return self.best.label == other.best.label


class Task(ABC):
    name: ClassVar[str]
    head: ClassVar[Head]
    default_model: ClassVar[str]
    default_texts: ClassVar[tuple[str, ...]]
    score_name = "probability"

    def __init__(self, checkpoint: Checkpoint, progress: Progress) -> None:
        self.checkpoint = checkpoint
        self.tokenizer = Tokenizer(checkpoint)
        self._progress = progress

    def model_file(self) -> Path:
        """The int8 QAttention model. The first call may download and quantize the weights."""
        return pretrained(self.checkpoint, progress=self._progress)

    def texts(self, given: Sequence[str] = ()) -> list[str]:
        """The texts to run: those given, completed from the defaults."""
        return list(given or self.default_texts)

    def feeds(self, texts: Sequence[str]) -> list[Feed]:
        """One feed for each text. In a batch they would share one quantization range."""
        feeds = []
        for text in texts:
            ids = np.array([self._encode(text)], np.int64)
            feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
            if has_segments(self.checkpoint.config):
                feed["token_type_ids"] = np.zeros_like(ids)
            feeds.append(feed)
        return feeds

    @abstractmethod
    def answers(self, texts: Sequence[str], outputs: Sequence[Array]) -> list[Answer]:
        """`outputs` holds the model's one output for each feed."""

    def _encode(self, text: str) -> list[int]:
        if not text.strip():
            raise InputError("a text is empty")
        return self.tokenizer.encode(text)


class Sentiment(Task):
    """Any sequence classifier, under its own labels."""

    name = "sentiment"
    head = Head.CLASSIFIER
    default_model = "sst2"
    default_texts = (
        "A warm, funny film that earns every one of its tears.",
        "Dull, predictable and an hour too long.",
        "I expected to hate it, but I left the cinema grinning.",
        "The actors try hard, but nothing can save this script.",
    )

    def __init__(self, checkpoint: Checkpoint, progress: Progress) -> None:
        super().__init__(checkpoint, progress)
        self._labels = class_labels(checkpoint.config)
        problem = checkpoint.config.values.get("problem_type")
        self._scores: Callable[[Array], Array] = _softmax
        if problem == "multi_label_classification":
            self._scores = _sigmoid
        elif problem == "regression" or len(self._labels) == 1:
            self._scores, self.score_name = np.asarray, "score"

    def answers(self, texts: Sequence[str], outputs: Sequence[Array]) -> list[Answer]:
        return [
            _rank(text, self._scores(logits[0]), self._labels.__getitem__)
            for text, logits in zip(texts, outputs, strict=True)
        ]


class FillMask(Task):
    """One answer for each [MASK]."""

    name = "fill-mask"
    head = Head.MASKED_LM
    default_model = "bert-base"
    default_texts = (
        "The capital of France is [MASK].",
        "She poured herself a cup of [MASK] and opened the newspaper.",
        "The earth revolves around the [MASK].",
    )

    def answers(self, texts: Sequence[str], outputs: Sequence[Array]) -> list[Answer]:
        answers = []
        for text, logits in zip(texts, outputs, strict=True):
            masked = logits[0, np.equal(self._encode(text), self.tokenizer.token_id(_MASK))]
            for number, row in enumerate(masked, 1):
                question = text if len(masked) == 1 else f"{text} (mask {number})"
                answers.append(_rank(question, _softmax(row), self._word))
        return answers

    def _word(self, token_id: int) -> str:
        return self.tokenizer.decode([token_id])

    def _encode(self, text: str) -> list[int]:
        ids = super()._encode(text)
        if self.tokenizer.token_id(_MASK) not in ids:
            raise InputError(f"the text {text!r} has no {_MASK} to fill")
        return ids


class Search(Task):
    """The first text is the query. One answer ranks the other texts by closeness of meaning."""

    name = "search"
    head = Head.HIDDEN_STATES
    default_model = "minilm"
    default_texts = (
        "How do I make my program run faster?",
        "Profile the code first, then optimize the slowest loop.",
        "Knead the dough and leave it to rise overnight.",
        "The marathon was won in just over two hours.",
        "Cats sleep for most of the day.",
        "The central bank raised interest rates again.",
        "Heavy rain and strong winds are expected tomorrow.",
        "The night train to Vienna leaves from platform four.",
    )
    score_name = "cosine"

    def texts(self, given: Sequence[str] = ()) -> list[str]:
        return [*given, *self.default_texts[1:]] if len(given) == 1 else super().texts(given)

    def answers(self, texts: Sequence[str], outputs: Sequence[Array]) -> list[Answer]:
        embeddings = np.stack([hidden_states[0].mean(axis=0) for hidden_states in outputs])
        embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
        return [_rank(texts[0], embeddings[1:] @ embeddings[0], texts[1:].__getitem__)]


TASKS: dict[str, type[Task]] = {task.name: task for task in (Sentiment, FillMask, Search)}


def load_task(
    name: str | None = None, model: str | Path | None = None, *, progress: Progress = silent
) -> Task:
    """The named task, sentiment by default. A `model` brings the task that its head serves."""
    if name is not None and name not in TASKS:
        raise InputError(f"there is no task {name!r}; choose from {', '.join(TASKS)}")
    checkpoint = open_checkpoint(model or TASKS[name or Sentiment.name].default_model, progress)
    head = head_of(checkpoint.config)
    task = next(task for task in TASKS.values() if task.head is head)
    if name not in (None, task.name):
        raise InputError(f"{checkpoint.name} is a model for {task.name}, not for {name}")
    return task(checkpoint, progress)


def _rank(question: str, scores: Array, label_of: Callable[[int], str]) -> Answer:
    best = np.argsort(-scores, kind="stable")[:_CHOICES_SHOWN].tolist()
    return Answer(question, tuple(Choice(label_of(index), float(scores[index])) for index in best))


def _softmax(logits: Array) -> Array:
    probabilities: Array = np.exp(logits - np.logaddexp.reduce(logits.astype(np.float64)))
    return probabilities


def _sigmoid(logits: Array) -> Array:
    probabilities: Array = np.exp(-np.logaddexp(0, -logits))
    return probabilities
