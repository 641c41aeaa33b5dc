"""Rules for how much of a step's communication its compute hides."""

from abc import abstractmethod

from jaxsim.costs.monotone import Seconds
from jaxsim.module import Module
from jaxsim.step.parts import Part


class OverlapRule(Module):
    """Joins a step's compute and communication, which are priced apart. Its fields can be differentiated."""

    @abstractmethod
    def exposed_s(self, compute_s: dict[Part, Seconds], communication_s: dict[Part, Seconds]) -> dict[Part, Seconds]:
        """The part of each exchange that the step waits for.

        All times are at the ends of the cells of the grid that the part follows. The compute leaves out attention,
        whose time also depends on the contexts.
        """


class NoOverlap(OverlapRule):
    """Every exchange waits for the kernels before it, and those after wait for it."""

    def exposed_s(self, compute_s: dict[Part, Seconds], communication_s: dict[Part, Seconds]) -> dict[Part, Seconds]:
        return communication_s
