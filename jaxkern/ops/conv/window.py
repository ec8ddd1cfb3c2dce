"""Which steps a convolution joins."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Window:
    """Tap k joins step t of y to step u of x where

        u * upsampling = t * stride + k * dilation - before

    The stride or the upsampling is 1, and neither shares a factor with the dilation.

    Attributes:
        flipped: Whether the kernel holds the taps last to first.
    """

    taps: int
    stride: int = 1
    upsampling: int = 1
    dilation: int = 1
    before: int = 0
    flipped: bool = False

    @property
    def reach(self) -> int:
        """From the first tap to the last."""
        return (self.taps - 1) * self.dilation

    @property
    def period(self) -> int:
        return self.stride * self.upsampling

    @property
    def attributes(self) -> dict[str, int]:
        """As a binding reads it."""
        return {name: value for name, value in vars(self).items() if name != "taps"}

    def transposed(self) -> "Window":
        """The same links, from y to x."""
        return replace(
            self,
            stride=self.upsampling,
            upsampling=self.stride,
            before=self.reach - self.before,
            flipped=not self.flipped,
        )
