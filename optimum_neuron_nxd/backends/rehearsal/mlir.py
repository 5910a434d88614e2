"""Reading StableHLO."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jax.interpreters import mlir
from jaxlib import _jax
from jaxlib.mlir import ir


def from_hlo(hlo: bytes) -> bytes:
    """The same program, operation for operation, as StableHLO."""
    return _jax.mlir.hlo_to_stablehlo(hlo)


@contextlib.contextmanager
def parsed(code: str | bytes) -> Iterator[Any]:
    with mlir.make_ir_context(), ir.Location.unknown():
        yield ir.Module.parse(code)


def functions(module: Any) -> dict[str, Any]:
    declared = (view.operation for view in module.body.operations)
    return {op.attributes["sym_name"].value: op for op in declared if op.name == "func.func"}


def executed(module: Any) -> Iterator[Any]:
    """Every operation under `main`, with those of a function given once for each call."""
    known = functions(module)

    def within(parent: Any) -> Iterator[Any]:
        for region in parent.regions:
            for block in region.blocks:
                for view in block.operations:
                    op = view.operation
                    yield op
                    yield from within(known[op.attributes["callee"].value] if op.name == "func.call" else op)

    return within(known["main"])


def shape(value: Any) -> list[int]:
    return list(getattr(value.type, "shape", []))


def element(value: Any) -> str:
    return str(getattr(value.type, "element_type", value.type))
