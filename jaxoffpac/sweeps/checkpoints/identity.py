"""A checkpoint's identity: all that has to be the same for a sweep to resume from it.

It has a description of the settings, which gives a refusal its reason, and a fingerprint of what
words cannot describe. In that, the traced program shows every change in a user's code, but says
nothing once a library or this package has changed. The data, and the answers to `probes`, can be
compared even then.
"""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var
from jax.tree_util import Partial

from jaxoffpac.backend.noise import without_keys
from jaxoffpac.sweeps import loop
from jaxoffpac.sweeps.checkpoints import probes
from jaxoffpac.sweeps.descriptions import Json, digest, has_own_prepare, plain
from jaxoffpac.sweeps.exact import Exact

LIBRARIES = "jax", "optax", "flax", "chex", "gymnax"
STORED_ROUNDING = 1e-6
COMPUTED_ROUNDING = 3e-3


class Mark(NamedTuple):
    """One part of a fingerprint."""

    exact: str
    """A checksum of all but the real numbers."""
    sketches: list[str]
    """For each real array, its norm and two projections."""
    tolerance: float
    conditions: str
    """Under other conditions, the same computation may leave another mark."""

    @classmethod
    def of(cls, items: Iterable[object], tolerance: float, conditions: str = "") -> Self:
        exact, sketches = hashlib.sha256(), []
        for item in map(without_keys, items):
            if not loop.is_numeric(item):
                entry = plain(item)
            elif jnp.issubdtype((array := np.asarray(item)).dtype, jnp.floating):
                entry = array.shape
                sketches.append(" ".join(f"{number:.9g}" for number in _sketch(array)))
            else:
                entry = digest([array.astype(np.int64) if array.dtype.kind in "iu" else array])
            exact.update(repr(entry).encode())
        return cls(exact.hexdigest(), sketches, tolerance, conditions)

    def differs(self, other: Self) -> bool:
        if self.exact != other.exact:
            return True
        ours, theirs = (
            np.array(" ".join(mark.sketches).split(), float).reshape(-1, 3)
            for mark in (self, other)
        )
        return bool(np.any(np.abs(ours - theirs) > self.tolerance * ours[:, :1]))


class Identity(NamedTuple):
    description: Mapping[str, Any]
    """What `descriptions.describe` gives."""
    fingerprint: Mapping[str, Mark]

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any]) -> Self:
        marks = manifest.get("fingerprint", {})
        return cls(manifest, {name: Mark(*mark) for name, mark in marks.items()})

    def to_manifest(self) -> dict[str, Any]:
        return {**self.description, "fingerprint": self.fingerprint}

    def changes(self, earlier: Self) -> tuple[list[str], list[str]]:
        """What surely differs from `earlier`, and what may only seem to after an upgrade."""
        then, now = earlier._entries(), self._entries()
        certain = [
            f"{name} ({then[name]!s:.100}, now {now[name]!s:.100})"
            for name in now
            if then[name] != now[name]
        ]
        if not earlier.fingerprint and earlier.description["data"] != self.description["data"]:
            certain.append("data")
        doubtful = []
        for name, mark in self.fingerprint.items():
            if mark.differs(old := earlier.fingerprint.get(name, mark)):
                (certain if old.conditions == mark.conditions else doubtful).append(name)
        return certain, doubtful

    def after(self, earlier: Self) -> Self:
        """With the marks of any measure that is now left out, in case it comes back."""
        return self._replace(fingerprint={**earlier.fingerprint, **self.fingerprint})

    def _entries(self) -> dict[str, Json]:
        described = self.description
        own = {name: described[name] for name in ("algorithm", "gamma", "grid", "seeds")}
        own["trials"] = described.get("trials")
        settings = described["settings"].items()
        return own | {f"setting {name}" if name in own else name: x for name, x in settings}


def fingerprint(
    job: loop.Job, run: loop.Run, problem: object, exact: Exact | None, measure: Partial | None
) -> dict[str, Mark]:
    """The marks of a job and of what it was made from, by the names that a refusal gives them.

    Measures do not affect the runs. They have marks of their own, so that they can come and go.
    """
    given = {
        "data": problem,
        "evaluate": exact,
        "measure": measure and (plain(measure.func), measure),
        "precision": str(jnp.result_type(float)),
    }
    marks = {
        name: Mark.of(_contents(tree), STORED_ROUNDING)
        for name, tree in given.items()
        if tree is not None
    }
    run = run._replace(leaves=run.leaves and {"source": run.leaves["source"]})
    trace = jax.make_jaxpr(loop.first_step, return_shape=True)
    traced, shapes = trace(job.replace(measures=(), evaluation=None).traceable(), run)
    programs = {"code in its optimiser, environment, networks or algorithm": traced}
    if measure:
        measured = job.replace(measures=(measure,), evaluation=None).traceable()
        programs["code in its measure"], _ = trace(measured, run)
    stream = _random_stream()
    for name, rows in probes.answers(job, problem, measure, *shapes[:2]).items():
        marks[name] = Mark.of(rows, COMPUTED_ROUNDING, stream)
    toolchain = f"{_installed()} {jax.default_backend()} {stream}"
    if has_own_prepare(job.algorithm):
        marks["prepared data"] = Mark.of(_contents(job.source), COMPUTED_ROUNDING, toolchain)
    for name, program in programs.items():
        parts = *program.consts, *_operations(program.jaxpr)
        marks[name] = Mark.of(parts, STORED_ROUNDING, toolchain)
    return marks


def _contents(tree: object) -> Iterator[object]:
    for path, leaf in jax.tree.leaves_with_path(tree):
        yield from (jax.tree_util.keystr(path, simple=True, separator="/"), leaf)


def _operations(jaxpr: Jaxpr) -> Iterator[object]:
    """The operations, their wiring and their constants, without names or source lines."""
    places = {variable: place for place, variable in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def operand(atom: Var | Literal) -> object:
        if isinstance(atom, Literal):
            return np.asarray(without_keys(atom.val))
        kind = [getattr(atom.aval, name, None) for name in ("shape", "dtype")]
        return f"{places.setdefault(atom, len(places))} {kind}"

    for equation in jaxpr.eqns:
        yield equation.primitive.name
        yield from map(operand, (*equation.invars, *equation.outvars))
        for option in jax.tree.leaves(dict(equation.params)):
            if isinstance(inner := getattr(option, "jaxpr", option), Jaxpr):
                yield from (*getattr(option, "consts", ()), *_operations(inner))
            elif np.isscalar(option) and loop.is_numeric(option):
                yield str(option)
    yield from map(operand, jaxpr.outvars)


def _sketch(array: np.ndarray) -> tuple[float, ...]:
    values = np.nan_to_num(array.astype(float).ravel(), nan=1.5, posinf=2.5, neginf=-2.5)
    projections = (values @ np.cos(rate * np.arange(values.size)) for rate in (1.0, 2.4))
    return float(np.linalg.norm(values)), *map(float, projections)


def _random_stream() -> str:
    """JAX may change the numbers that a key gives, and with them all that a probe draws."""
    return str(jax.random.bits(jax.random.split(jax.random.key(0))[1], dtype=jnp.uint32))


@functools.cache
def _installed() -> str:
    """A checksum of the libraries' versions and of this package's source."""
    versions = [found.version.encode() for name in LIBRARIES for found in distributions(name=name)]
    sources = map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256(b" ".join((*versions, *sources))).hexdigest()[:16]
