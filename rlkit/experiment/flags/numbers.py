"""Range-checked number types for flags.

On the command line they accept `1e7`, `10_000_000` and `8/255`, and integers `10,000,000` too.
"""

import decimal
import math
import re
from typing import Annotated, Any

import msgspec
from tyro.constructors import PrimitiveConstructorSpec

_THOUSANDS_PATTERN = re.compile(r"\d{1,3}(,\d{3})+")


def parse_number(flag_type: Any, text: str) -> Any:
    """Parse `text` as the command line does for `flag_type`, one of this module's types.

    Raises:
        ValueError: `text` is not a number within the range of `flag_type`.
    """
    tyro_spec = flag_type.__metadata__[0]
    return tyro_spec.instance_from_str([text])


def _make_metadata(number_type: type, requirement: str, **bounds: Any) -> tuple[Any, msgspec.Meta]:
    """Return the `Annotated` metadata with which tyro and msgspec enforce the same `bounds`."""
    constraints = msgspec.Meta(**bounds)

    def parse_args(args: list[str]) -> Any:
        [text] = args
        try:
            value = _parse_decimal(text, allow_commas=number_type is int)
            if math.isfinite(value) and (number_type is float or value == int(value)):
                return msgspec.convert(number_type(value), Annotated[number_type, constraints])
        except (decimal.DecimalException, msgspec.ValidationError):
            pass
        raise ValueError(f"must be {requirement}, got {text!r}")

    tyro_spec: Any = PrimitiveConstructorSpec(
        nargs=1,
        metavar=number_type.__name__.upper(),
        instance_from_str=parse_args,
        is_instance=lambda value: isinstance(value, int | number_type),
        str_from_instance=lambda value: [str(value)],
    )
    return tyro_spec, constraints


def _parse_decimal(text: str, *, allow_commas: bool) -> decimal.Decimal:
    """Parse a number or a ratio. Unlike `float`, `Decimal` keeps every digit of a large integer."""
    if allow_commas and _THOUSANDS_PATTERN.fullmatch(text):
        text = text.replace(",", "")
    numerator, slash, denominator = text.partition("/")
    if slash:
        return decimal.Decimal(numerator) / decimal.Decimal(denominator)
    return decimal.Decimal(text)


Count = Annotated[int, *_make_metadata(int, "an integer, 1 or more", ge=1)]
"""An integer, 1 or more."""
Natural = Annotated[int, *_make_metadata(int, "an integer, 0 or more", ge=0)]
"""An integer, 0 or more."""
Seed = Annotated[int, *_make_metadata(int, "an integer from 0 to 2**32 - 1", ge=0, lt=2**32)]
"""An integer from 0 to ``2**32 - 1``."""
Real = Annotated[float, *_make_metadata(float, "a number")]
"""A finite number."""
Positive = Annotated[float, *_make_metadata(float, "a number above 0", gt=0)]
"""A number above 0."""
NonNegative = Annotated[float, *_make_metadata(float, "a number, 0 or more", ge=0)]
"""A number, 0 or more."""
Fraction = Annotated[float, *_make_metadata(float, "a number from 0 to 1", ge=0, le=1)]
"""A number in ``[0, 1]``."""
Decay = Annotated[float, *_make_metadata(float, "a number from 0 to below 1", ge=0, lt=1)]
"""A number in ``[0, 1)``."""
