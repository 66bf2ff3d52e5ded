"""From the declaration of an operation's arguments to the schema of its registered functions.

An operation declares its arguments once, as a `NamedTuple`. The extension reads that tuple, and the
annotations give the schema. A schema has neither unions nor ranges, so registered functions take
the *flat* form of the arguments:

- A range is the list of its start, stop and step.
- An argument that is a number or a tensor is a tensor or `None`, and one more argument at the end,
  `NAME_number`, has the number.
"""

from collections.abc import Sequence
from operator import itemgetter
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from torch import Tensor

from chunkwise import _native
from chunkwise._arguments import Pool

# Marks for `Annotated`. A tensor has a gradient; the backward pass does not read its values; an
# integer may vary in compiled code.
GRADIENT, UNSAVED, SYMBOLIC = "gradient", "unsaved", "symbolic"

Differentiable = Annotated[Tensor, GRADIENT]
OptionalDifferentiable = Annotated[Tensor | None, GRADIENT]
State = Annotated[Tensor | Pool | None, GRADIENT]

Values = tuple[Any, ...]

_TYPES = {bool: "bool", int: "int", float: "float", str: "str", tuple: "float[]", range: "SymInt[]"}


def check_fields(name: str, declaration: Any) -> None:
    """Requires the extension to expect the same arguments, in the same order."""
    expected = _native.argument_names()[name]
    if list(declaration._fields) != expected:
        raise ImportError(
            f"chunkwise's extension is from another version: its {name} takes {expected}"
        )


class Schema:
    """What the annotations of a `NamedTuple` say about each argument.

    Attributes:
        names: The name of each flat argument.
        text: Their declarations, as a schema has them.
        tensors, pools, differentiable, unsaved: The positions of those that are such.
    """

    def __init__(self, declaration: Any) -> None:
        self.names: list[str] = list(declaration._fields)
        self.tensors: list[int] = []
        self.pools: list[int] = []
        self.differentiable: list[int] = []
        self.unsaved: list[int] = []
        self._ranges: list[int] = []
        self._numbers: list[int] = []
        types, number_types = [], []
        for index, hint in enumerate(get_type_hints(declaration, include_extras=True).values()):
            classes, marks = _parse(hint)
            plain = [_TYPES[x] for x in classes if x in _TYPES]
            if SYMBOLIC in marks:
                plain = ["SymInt"]
            is_tensor = Tensor in classes or Pool in classes
            for positions, holds in (
                (self.tensors, is_tensor),
                (self.pools, Pool in classes),
                (self.differentiable, GRADIENT in marks),
                (self.unsaved, UNSAVED in marks),
                (self._ranges, range in classes),
                (self._numbers, is_tensor and plain),
            ):
                if holds:
                    positions.append(index)
            types.append("Tensor?" if is_tensor else plain[0] + "?" * (NoneType in classes))
            number_types += plain if is_tensor else []
        self._declared = len(types)
        self.names += [f"{self.names[index]}_number" for index in self._numbers]
        declarations = zip(types + number_types, self.names, strict=True)
        self.text = ", ".join(f"{kind} {name}" for kind, name in declarations)
        options = [index for index in range(len(self.names)) if index not in self.tensors]
        order = self.tensors + options
        self.take_tensors, self.take_options = itemgetter(*self.tensors), itemgetter(*options)
        # Takes the tensors followed by the options, and gives the flat arguments.
        self.interleave = itemgetter(*map(order.index, range(len(order))))

    def flatten(self, arguments: Values) -> Values:
        """The flat form."""
        if not self._numbers and not self._ranges:
            return arguments
        values = list(arguments)
        for index in self._ranges:
            if (span := values[index]) is not None:
                values[index] = [span.start, span.stop, span.step]
        for index in self._numbers:
            value = values[index]
            values[index], number = (value, 0) if isinstance(value, Tensor) else (None, value)
            values.append(number)
        return tuple(values)

    def restore(self, flat: Sequence[Any]) -> Values:
        """The reverse of `flatten`."""
        if not self._numbers and not self._ranges:
            return tuple(flat)
        values = list(flat[: self._declared])
        for index in self._ranges:
            if values[index] is not None:
                values[index] = range(*values[index])
        for index, number in zip(self._numbers, flat[self._declared :], strict=True):
            if values[index] is None:
                values[index] = number
        return tuple(values)


def _parse(hint: Any) -> tuple[list[Any], list[str]]:
    """The classes that an annotation allows, and its marks."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _parse(parts[0])[0], list(parts[1:])
    if origin in (Union, UnionType):
        parsed = [_parse(part) for part in parts]
        return [x for classes, _ in parsed for x in classes], [
            x for _, marks in parsed for x in marks
        ]
    return [str if origin is Literal else origin or hint], []
