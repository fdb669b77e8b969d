"""Where a sliding window lies along each spatial axis."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from wgpu_ep.expression import Expr
from wgpu_ep.lowering import require
from wgpu_ep.tensor import describe
from wgpu_ep.tracing import ceil_div, derive

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


class Slide(NamedTuple):
    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    places: int

    @property
    def overhangs(self) -> bool:
        """Whether ceil_mode has let the last window run past the padding."""
        last = (self.places - 1) * self.stride + (self.kernel - 1) * self.dilation
        return last >= self.before + self.size + self.after

    def position(self, place: Expr, tap: Expr) -> Expr:
        """One that is before the start wraps around, so `position < size` tests both ends."""
        return place * self.stride + tap * self.dilation + -self.before


def slides(
    sizes: Sequence[int],
    kernel: Sequence[int],
    auto_pad: AutoPad,
    dilations: Sequence[int],
    pads: Sequence[int],
    strides: Sequence[int],
    ceil_mode: int = 0,
) -> list[Slide]:
    rank = len(sizes)
    strides, dilations = (each or [1] * rank for each in (strides, dilations))
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    require(
        all(len(each) == rank > 0 and min(each) > 0 for each in (kernel, strides, dilations)),
        f"the kernel's shape, strides and dilations must each be {rank} positive numbers",
    )
    require(len(pads) == 2 * rank and min(pads) >= 0, f"pads must be {2 * rank} sizes")
    result = []
    for axis, size in enumerate(sizes):
        stride, reach = strides[axis], (kernel[axis] - 1) * dilations[axis] + 1
        before, after = pads[axis], pads[rank + axis]
        if auto_pad.startswith("SAME"):
            total = derive(max, (ceil_div(size, stride) - 1) * stride + reach - size, 0)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        spare = size + before + after - reach + (stride - 1 if ceil_mode else 0)
        require(spare >= 0, f"a window of {describe(kernel)} exceeds {describe(sizes)}")
        places = spare // stride + 1
        if ceil_mode:  # no window may start in the padding at the end
            places = derive(min, places, ceil_div(size + before, stride))
        result.append(Slide(size, kernel[axis], stride, dilations[axis], before, after, places))
    return result
