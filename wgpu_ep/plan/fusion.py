"""Merges passes after lowering, when shapes and strides are known.

In this order, and only while the merged pass fits the device's bindings:

1. A Map joins the one Map that reads it.
2. A Map becomes the epilogue of the RowProducer whose results it alone reads, each once.
3. A Map that is left joins the functions of the one pass that reads it.
4. A FindRange is done by the Producer of its tensor.

A tensor that is a graph output is always written. A Map whose elements would be computed more than
once moves only if it is cheap.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator

from wgpu_ep.dtypes import is_byte
from wgpu_ep.expression import INDEX, Checked, Expr, Load, substitute, walk
from wgpu_ep.lowering import Emitted
from wgpu_ep.passes import FindRange, Map, Pass, Producer, Role, RowProducer
from wgpu_ep.target import Target
from wgpu_ep.tensor import Storage
from wgpu_ep.tracing import same
from wgpu_ep.wgsl import fits

_CHEAP_OPERATIONS = 4  # enough for a product of scales, or a dequantization
_MOST_NODES = 400  # keeps a shader quick to compile


def drop_unused(emitted: list[Emitted], outputs: Collection[Storage]) -> list[Emitted]:
    needed, kept = set(outputs), []
    for each in reversed(emitted):
        if not needed.isdisjoint(each.step.bound(Role.OUT, Role.RANGE)):
            needed.update(each.step.reads)
            kept.append(each)
    return kept[::-1]


def fuse(emitted: list[Emitted], outputs: Collection[Storage], target: Target) -> list[Emitted]:
    passes = _Passes(emitted, outputs, target)
    # Chains form first, or a costly one would move a cheap link at a time.
    for recomputing in (False, True):
        for position in passes.backwards(Map):
            passes.inline(position, into=Map, recomputing=recomputing)
    for position in passes.backwards(RowProducer):
        passes.absorb_epilogue(position)
    for position in passes.backwards(Map):
        passes.inline(position, into=Pass, recomputing=True)
    for position in passes.backwards(FindRange):
        passes.publish_range(position)
    return [passes.at[position] for position in sorted(passes.at)]


def _is_cheap(value: Expr) -> bool:
    """Few operations on values. Arithmetic on addresses does not count."""
    work = [node for node in walk(value) if node.operands and node.kind == "f32"]
    return sum(not isinstance(node, Load) for node in work) <= _CHEAP_OPERATIONS


class _Passes:
    def __init__(self, emitted: list[Emitted], outputs: Collection[Storage], target: Target):
        self.at: dict[int, Emitted] = {}
        self._outputs, self._target = set(outputs), target
        self._readers: dict[Storage, set[int]] = defaultdict(set)
        self._writers: dict[Storage, int] = {}
        for position, each in enumerate(emitted):
            self._put(position, each)

    def backwards(self, kind: type[Pass]) -> Iterator[int]:
        for position in sorted(self.at, reverse=True):
            if position in self.at and isinstance(self.at[position].step, kind):
                yield position

    def inline(self, position: int, into: type[Pass], recomputing: bool) -> None:
        producer = self.at[position].step
        assert isinstance(producer, Map)
        storage = producer.out.storage
        if (reader := self._sole_reader(storage)) is None:
            return
        consumer = self.at[reader].step
        if not isinstance(consumer, into):
            return
        if not self._reads_each_once(consumer, storage):
            affordable = _is_cheap(producer.value) or self._only_reorders(consumer, storage)
            # A check must see each element, and none that lies outside its tensor.
            checks = any(isinstance(node, Checked) for node in producer.nodes)
            if checks or not (recomputing and affordable):
                return

        def computed(node: Expr) -> Expr | None:
            if not isinstance(node, Load) or node.storage is not storage:
                return None
            address = node.operands[0]
            if address is INDEX:
                return producer.value
            return substitute(producer.value, lambda leaf: address if leaf is INDEX else None)

        functions = {
            name: substitute(root, computed) for name, root in consumer.functions().items()
        }
        self._merge(position, reader, consumer.changed(**functions), keep=reader, lead=reader)

    def absorb_epilogue(self, position: int) -> None:
        producer = self.at[position].step
        assert isinstance(producer, RowProducer)
        storage = producer.out.storage
        if (reader := self._sole_reader(storage)) is None:
            return
        consumer = self.at[reader].step
        # An epilogue writes one element at a time, which packed bytes do not allow.
        if not isinstance(consumer, Map) or is_byte(consumer.out.dtype):
            return
        if not self._reads_each_once(consumer, storage) or consumer.size != storage.size:
            return
        if len(producer.bound(Role.OUT)) > 1:  # its other outputs may be read before the Map
            return
        epilogue = substitute(
            consumer.value,
            lambda node: producer.epilogue if getattr(node, "storage", None) is storage else None,
        )
        merged = producer.changed(out=consumer.out, epilogue=epilogue)
        self._merge(position, reader, merged, keep=reader, lead=position)

    def publish_range(self, position: int) -> None:
        finder = self.at[position].step
        assert isinstance(finder, FindRange)
        if (writer := self._writers.get(finder.input.storage)) is None:
            return
        producer = self.at[writer].step
        if not isinstance(producer, Producer) or producer.range is not None:
            return
        if producer.out.storage is finder.input.storage and finder.input.is_whole:
            merged = producer.changed(range=finder.range)
            self._merge(writer, position, merged, keep=writer, lead=writer)

    def _sole_reader(self, storage: Storage) -> int | None:
        """The only pass that needs a tensor, if it reads it through its functions alone."""
        if storage in self._outputs or len(self._readers[storage]) != 1:
            return None
        (reader,) = self._readers[storage]
        return None if storage in self.at[reader].step.bound(Role.IN) else reader

    @staticmethod
    def _reads_each_once(consumer: Pass, storage: Storage) -> bool:
        loads = [load for load in consumer.loads if load.storage is storage]
        return not consumer.rereads and all(load.operands[0] is INDEX for load in loads)

    @staticmethod
    def _only_reorders(consumer: Pass, storage: Storage) -> bool:
        """Whether a Map loads as many elements as there are, as a transposition does."""
        loads = sum(load.storage is storage for load in consumer.loads)
        return isinstance(consumer, Map) and loads == 1 and same(consumer.size, storage.size)

    def _merge(self, first: int, second: int, step: Pass, keep: int, lead: int) -> None:
        """Replace two passes by one at position `keep`, in the stage of the one at `lead`."""
        if len(step.nodes) > _MOST_NODES or not fits(step, self._target):
            return
        stage = self.at[lead].stage
        sources = (*self._take(first).sources, *self._take(second).sources)
        self._put(keep, Emitted(step, tuple(dict.fromkeys(sources)), stage))

    def _put(self, position: int, emitted: Emitted) -> None:
        self.at[position] = emitted
        for storage in emitted.step.reads:
            self._readers[storage].add(position)
        self._writers.update(dict.fromkeys(emitted.step.writes, position))

    def _take(self, position: int) -> Emitted:
        emitted = self.at.pop(position)
        for storage in emitted.step.reads:
            self._readers[storage].discard(position)
        return emitted
