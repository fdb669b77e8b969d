"""The table of operators. A lowering's signature is its contract with the model:

    @operator("Gather")
    def gather(graph: Lowering, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor: ...

Positional parameters are the node's inputs, and those that default to None are optional. Keyword
parameters are its attributes. An attribute that is not listed, or that lies outside its `Literal`,
is refused at load: nothing is silently ignored.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar, get_args, get_origin

MICROSOFT = "com.microsoft"

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    domain: str
    name: str
    since: int
    lower: Callable[..., Any]

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.lower, eval_str=True).parameters.values())[1:]

    @cached_property
    def _inputs(self) -> list[inspect.Parameter]:
        return [each for each in self._parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    @cached_property
    def _attributes(self) -> dict[str, inspect.Parameter]:
        return {each.name: each for each in self._parameters if each.kind is each.KEYWORD_ONLY}

    def missing(self, given: Sequence[bool], attributes: Mapping[str, Any]) -> Iterator[str]:
        """What the operator requires and the node lacks. `given` flags the node's inputs."""
        for position, each in enumerate(self._inputs):
            if each.default is each.empty and not (position < len(given) and given[position]):
                yield f"input {each.name}"
        for name, each in self._attributes.items():
            if each.default is each.empty and name not in attributes:
                yield f"attribute {name}"

    def refusals(self, given: Sequence[bool], attributes: Mapping[str, Any]) -> Iterator[str]:
        """What the node asks for and the lowering cannot do."""
        if not any(each.kind is each.VAR_POSITIONAL for each in self._parameters):
            for position in range(len(self._inputs), len(given)):
                if given[position]:
                    yield f"input {position}"
        accepted = self.accepted_attributes()
        for name, value in attributes.items():
            if name not in accepted:
                yield f"attribute {name}"
            elif accepted[name] and value not in accepted[name]:
                yield f"{name}={value!r}"

    def accepted_attributes(self) -> dict[str, tuple[Any, ...]]:
        """Each attribute's allowed values, or () where any will do."""
        return {
            name: get_args(each.annotation) if get_origin(each.annotation) is Literal else ()
            for name, each in self._attributes.items()
        }


OPERATORS: dict[tuple[str, str], list[Operator]] = {}


def operator(name: str, domain: str = "", since: int = 1) -> Callable[[_Function], _Function]:
    def register(lower: _Function) -> _Function:
        OPERATORS.setdefault((domain, name), []).append(Operator(domain, name, since, lower))
        return lower

    return register


def with_attributes_of(row: Callable[..., Any], lower: _Function) -> _Function:
    """Declare that a lowering's `**attributes` are the keyword parameters of a table row."""
    own, theirs = (
        inspect.signature(each, eval_str=True).parameters.values() for each in (lower, row)
    )
    parameters = [each for each in own if each.kind is not each.VAR_KEYWORD]
    parameters += [each for each in theirs if each.kind is each.KEYWORD_ONLY]
    vars(lower)["__signature__"] = inspect.Signature(parameters)
    return lower


def find(domain: str, name: str, opset: int) -> Operator | None:
    """The newest lowering that is not newer than the model's opset."""
    versions = [each for each in OPERATORS.get((domain, name), ()) if each.since <= opset]
    return max(versions, key=lambda each: each.since, default=None)
