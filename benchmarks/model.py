"""What a workload is made of, and how its targets are read off the results."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Role = Literal["ours", "peer", "no index", "floor"]

# The values of `xla` that a contender runs with. Other libraries take no such argument.
NOT_TENSORFLOW = (None,)
WITHOUT_XLA = (False,)
BOTH = (False, True)


@dataclass(frozen=True)
class Contender:
    """A function of a module in `benchmarks.contenders`."""

    name: str
    role: Role
    module: str
    function: str
    modes: tuple[bool | None, ...] = NOT_TENSORFLOW
    arguments: dict[str, Any] = field(default_factory=dict)  # Beside the case's.
    onednn: bool | None = None  # TensorFlow's switch; None leaves it to TensorFlow.
    first_case_only: bool = False


class Key(NamedTuple):
    """Names one measurement in a workload."""

    case: str
    contender: str
    xla: bool


Results = dict[Key, dict[str, Any]]


def _fastest(results: Results, case: str, role: Role, name: str | None = None) -> Any:
    """Its time and name; None if there is none."""
    times = [
        (result["ms"], key.contender + " with XLA" * key.xla)
        for key, result in results.items()
        if key.case == case and result["role"] == role and name in (None, key.contender)
    ]
    return min(times, default=None)


@dataclass(frozen=True)
class Speedup:
    """A peer's time over ours. Without a name, the fastest peer's."""

    at_least: float
    peer: str | None = None

    @property
    def goal(self) -> str:
        return f"at least {self.at_least:g}x"

    def met(self, value: float) -> bool:
        return value >= self.at_least

    def read(self, results: Results, ours: Key) -> tuple[str, float] | None:
        """The ratio's description and value; None if a measurement is missing."""
        if not (fastest := _fastest(results, ours.case, "peer", self.peer)):
            return None
        ms, name = fastest
        peer = name if self.peer else f"the fastest peer ({name})"
        return f"speed-up over {peer}", ms / results[ours]["ms"]


@dataclass(frozen=True)
class Cost:
    """Our time over the measurement whose key differs from ours in the fields of `other`."""

    description: str
    other: dict[str, Any]
    at_most: float | None = None
    of: str | None = None  # The one contender that it concerns.

    @property
    def goal(self) -> str:
        return f"at most {self.at_most:g}x" if self.at_most else ""

    def met(self, value: float) -> bool:
        return self.at_most is None or value <= self.at_most

    def read(self, results: Results, ours: Key) -> tuple[str, float] | None:
        other = ours._replace(**self.other)
        if other == ours or other not in results or self.of not in (None, ours.contender):
            return None
        return f"time over {self.description}", results[ours]["ms"] / results[other]["ms"]


class OverFloor(Cost):
    """Our time over that of the fastest floor."""

    def __init__(self, at_most: float | None = None) -> None:
        super().__init__("the floor", {}, at_most)

    def read(self, results: Results, ours: Key) -> tuple[str, float] | None:
        floor = _fastest(results, ours.case, "floor")
        return floor and (f"time over the floor ({floor[1]})", results[ours]["ms"] / floor[0])


@dataclass(frozen=True)
class Limit:
    """A bound on one field of our result."""

    description: str
    field: str
    at_most: float

    @property
    def goal(self) -> str:
        return f"at most {self.at_most:g}"

    def met(self, value: float) -> bool:
        return value <= self.at_most

    def read(self, results: Results, ours: Key) -> tuple[str, float]:
        return self.description, results[ours][self.field]


@dataclass(frozen=True)
class Case:
    """One size of a workload. With `gradients_mb`, the memory beyond them is reported too."""

    title: str
    arguments: dict[str, Any]
    targets: list[Speedup | Cost | Limit] = field(default_factory=list)
    gradients_mb: float | None = None


@dataclass(frozen=True)
class Workload:
    """Each contender runs each case, unless it is for the first only."""

    title: str
    contenders: list[Contender]
    cases: list[Case]
