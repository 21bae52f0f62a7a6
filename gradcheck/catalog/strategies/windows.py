"""The geometry of a sliding window, shared by the convolutions and the pools."""

from dataclasses import dataclass
from typing import Any

from gradcheck.catalog.strategies.draft import Draft

SAME = ("SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class DrawnAxis:
    """Windows that slide along one axis of an image."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def slack(self) -> int:
        """How far the first window can move before it leaves the padded image."""
        return self.before + self.size + self.after - self.span

    @property
    def count(self) -> int:
        return self.slack // self.stride + 1

    @property
    def same_pads(self) -> int:
        """The total that SAME asks for, which is negative if windows are far apart."""
        return (-(-self.size // self.stride) - 1) * self.stride + self.span - self.size

    def misses_image(self, before: int, count: int) -> bool:
        """Whether some window lies in the pads alone."""
        starts = (window * self.stride - before for window in range(count))
        return not all(
            any(0 <= at + tap < self.size for tap in range(0, self.span, self.dilation)) for at in starts
        )


def draw_axes(d: Draft, auto_pad: str | None = None, *, rank: int | None = None) -> list[DrawnAxis]:
    rank = rank or d.pick(1, 2, 2, 3)
    most, axes = (3 if rank < 3 else 2), []
    strided, dilated, padded = d.flag(), d.has("dilations") and d.rarely(3), not auto_pad and d.flag()
    for _ in range(rank):
        kernel = d.integer(1, most)
        stride, dilation = d.integer(1, 3 if strided else 1), d.integer(1, 2 if dilated else 1)
        widest = (kernel - 1 if "Pool" in d.op or d.op == "MaxUnpool" else 2) if padded else 0
        before, after = d.integer(0, widest), d.integer(0, widest)
        least = 1 if auto_pad in SAME else max((kernel - 1) * dilation + 1 - before - after, 1)
        axes.append(DrawnAxis(least + d.integer(0, 4 - rank), kernel, stride, dilation, before, after))
    return axes


def window_attributes(axes: list[DrawnAxis]) -> dict[str, Any]:
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    pads = [axis.before for axis in axes] + [axis.after for axis in axes]
    return {
        "strides": strides if max(strides) > 1 else None,
        "dilations": dilations if max(dilations) > 1 else None,
        "pads": pads if any(pads) else None,
    }


def draw_auto_pad(d: Draft) -> str | None:
    return d.pick(*SAME, "VALID") if d.rarely(3) else None
