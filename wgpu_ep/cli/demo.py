"""`wgpu-ep demo`: a pretrained model, quantized and run on the GPU."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.text import Text

from wgpu_ep.cli.common import AdapterOption, KernelOption, app, progress, results, table
from wgpu_ep.cli.profile_view import DEFAULT_TRACE, ProfileOption, TraceOption, report_profile
from wgpu_ep.devices import SLOW_NOTICE, provide_adapter
from wgpu_ep.dtypes import Array
from wgpu_ep.errors import InputError
from wgpu_ep.generation import Decoder
from wgpu_ep.options import PROVIDER
from wgpu_ep.session import InferenceSession

if TYPE_CHECKING:
    from wgpu_ep.models.demo import Answer

_TASKS = ("sentiment", "fill-mask", "search", "generate")
_PROMPT = "In two sentences, why is the sky blue?"
_TIMED_ROUNDS = 3


@app.command()
def demo(
    texts: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TASK] [TEXT]...",
            help=f"TASK is {', '.join(_TASKS)}. For search, the first text is the query.",
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="DIR", help="A local checkpoint folder.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most that generate writes.")] = 96,
    adapter: AdapterOption = "auto",
    kernel: KernelOption = "auto",
    profile: ProfileOption = False,
    trace: TraceOption = DEFAULT_TRACE,
) -> None:
    """Fetch a pretrained model, quantize it and run it on the GPU."""
    given = list(texts or ())
    task = given.pop(0) if given and given[0] in _TASKS else None

    def load(path: Path, report: Callable[[str], None]) -> InferenceSession:
        provide_adapter(report)
        report("Loading the model and compiling its shaders")
        options = {"adapter": adapter, "kernel": kernel}
        return InferenceSession(path, providers=[(PROVIDER, options)])

    console = results()
    if task == "generate":
        session, feeds = _generate(console, load, model, " ".join(given) or _PROMPT, max_tokens)
    else:
        session, feeds = _encode(console, load, model, task, given)
    if profile:
        session.run(None, feeds)
        report_profile(console, session.profile(feeds), trace)


Loader = Callable[[Path, Callable[[str], None]], InferenceSession]


def _encode(
    console: Console, load: Loader, model: str | None, name: str | None, given: list[str]
) -> tuple[InferenceSession, dict[str, Array]]:
    from wgpu_ep.cpu import open_on_cpu
    from wgpu_ep.models.demo import load_task

    with progress() as report:
        task = load_task(name, model, progress=report)
        texts = task.texts(given)
        feeds = task.feeds(texts)
        path = task.model_file()
        session = load(path, report)
        ours, our_seconds = _time(session, feeds)
        report("Running onnxruntime on the CPU")
        theirs, their_seconds = _time(open_on_cpu(path), feeds)

    answers, expected = task.answers(texts, ours), task.answers(texts, theirs)
    for answer in answers:
        _print_answer(console, answer, task.score_name)
    agreeing = sum(a.agrees_with(b) for a, b in zip(answers, expected, strict=True))
    distance = max(
        np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(ours, theirs, strict=True)
    )
    _print_summary(
        console,
        session,
        ("model", f"{task.checkpoint.name}, int8 per channel, every node on the GPU"),
        (
            "time",
            f"{our_seconds * 1e3:.1f} ms a text; onnxruntime CPU {their_seconds * 1e3:.1f} ms",
        ),
        (
            "agreement",
            f"{agreeing} of {len(answers)} answers as on onnxruntime CPU; "
            f"outputs within {distance:.1e} relative L2",
        ),
    )
    if distance > 1e-4:
        console.print("One flipped int8 rounding can move outputs by 0.1. To check every node:")
        console.print(f"  wgpu-ep compare {path}", soft_wrap=True)
    return session, feeds[0]


def _time(session: Any, feeds: Sequence[dict[str, Array]]) -> tuple[list[Array], float]:
    """The first output for each feed, and the median seconds for one once it is warm."""
    outputs = [session.run(None, feed)[0] for feed in feeds]
    rounds = []
    for _ in range(_TIMED_ROUNDS):
        start = time.perf_counter()
        for feed in feeds:
            session.run(None, feed)
        rounds.append((time.perf_counter() - start) / len(feeds))
    return outputs, statistics.median(rounds)


def _generate(
    console: Console, load: Loader, model: str | None, message: str, most: int
) -> tuple[InferenceSession, dict[str, Array]]:
    from wgpu_ep.models import pretrained
    from wgpu_ep.models.chat import Chat

    if not message.strip():
        raise InputError("the prompt is empty")
    with progress() as report:
        chat = Chat(model or "smollm2", progress=report)
        prompt = chat.prompt(message)
        session = load(pretrained(chat.checkpoint, progress=report), report)
        decoder = Decoder(session)
        # One prefill and one step compile everything, which keeps compiling out of the rate.
        list(decoder.greedy(prompt, 2))
        decoder.reset()

    console.print(message, style="bold")
    stream, stamps = chat.tokenizer.decode_stream(), [time.perf_counter()]
    for token in decoder.greedy(prompt, most, chat.stop_tokens):
        stamps.append(time.perf_counter())
        console.print(stream.step(token) or "", end="", soft_wrap=True)
    console.print("\n")
    rows = [("model", f"{chat.checkpoint.name}, every node on the GPU")]
    if len(stamps) > 2:
        rate = (len(stamps) - 2) / (stamps[-1] - stamps[1])
        rows.append(("prompt", f"{len(prompt)} tokens in {(stamps[1] - stamps[0]) * 1e3:.0f} ms"))
        rows.append(("speed", f"{rate:.1f} tokens a second, over {len(stamps) - 1} tokens"))
    _print_summary(console, session, *rows)
    decoder.reset()
    return session, decoder.feeds(prompt)


def _print_answer(console: Console, answer: Answer, score_name: str) -> None:
    console.print(answer.question, style="bold")
    grid = table("", score_name, "", numeric=(score_name,))
    grid.show_header = False
    for choice in answer.choices:
        bar = Text("█" * round(12 * min(max(choice.score, 0), 1)), "cyan")
        grid.add_row(bar, f"{choice.score:.3f}", choice.label)
    grid.columns[0].min_width, grid.columns[0].justify = 14, "right"
    console.print(grid)
    console.print()


def _print_summary(console: Console, session: InferenceSession, *rows: tuple[str, str]) -> None:
    device = session.device
    grid = table("", "")
    grid.show_header, grid.columns[0].style = False, "dim"
    for row in (rows[0], ("adapter", str(device.adapter)), ("kernel", device.kernel), *rows[1:]):
        grid.add_row(*row)
    console.print(grid)
    if device.adapter.is_software:
        console.print(SLOW_NOTICE, style="yellow")
