"""What the compiler may know about each argument of a launch."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from torch_tiles.devices import VECTOR_BYTES
from torch_tiles.errors import LaunchError
from torch_tiles.ir import DType, Parameter, PointerType, types
from torch_tiles.language.constants import constexpr, unwrap
from torch_tiles.language.descriptors import broken_rule, tensor_descriptor
from torch_tiles.language.frontend import KnownInteger
from torch_tiles.language.type_names import DTYPES_BY_NAME
from torch_tiles.runtime.descriptors import TensorDescriptor

# The rule of specialisation: what the compiler is told divides an integer or an address, for each remainder.
Divisors = tuple[int, ...]
EXACT_DIVISORS = tuple(math.gcd(remainder, VECTOR_BYTES) for remainder in range(VECTOR_BYTES))
ALIGNED_OR_NOT = tuple(divisor if divisor == VECTOR_BYTES else 1 for divisor in EXACT_DIVISORS)
NO_DIVISORS = (1,) * VECTOR_BYTES

_DTYPES = {
    torch.bool: types.int1,
    torch.int8: types.int8,
    torch.int16: types.int16,
    torch.int32: types.int32,
    torch.int64: types.int64,
    torch.uint8: types.uint8,
    torch.uint16: types.uint16,
    torch.uint32: types.uint32,
    torch.uint64: types.uint64,
    torch.float8_e4m3fn: types.float8e4nv,
    torch.float8_e5m2: types.float8e5,
    torch.float16: types.float16,
    torch.bfloat16: types.bfloat16,
    torch.float32: types.float32,
    torch.float64: types.float64,
}


class IntegerTooWideError(LaunchError, OverflowError):
    """Programs written for Triton catch the second."""


def divisor_of(number: int) -> int:
    return EXACT_DIVISORS[number % VECTOR_BYTES]


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise TypeError(f"kernels have no type for {dtype}")
    return _DTYPES[dtype]


class Reinterpreted:
    """A tensor whose bytes a kernel sees as another type."""

    def __init__(self, base: torch.Tensor, dtype: DType) -> None:
        self.base, self.dtype = base, dtype

    @property
    def device(self) -> torch.device:
        return self.base.device

    @property
    def shape(self) -> torch.Size:
        return self.base.shape

    @functools.cached_property
    def data(self) -> torch.Tensor:
        return self.base.data

    def data_ptr(self) -> int:
        return self.base.data_ptr()

    def stride(self, *dim: int) -> Any:
        return self.base.stride(*dim)

    def element_size(self) -> int:
        return self.base.element_size()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.base.untyped_storage()

    def to(self, device: torch.device | str) -> Reinterpreted:
        return Reinterpreted(self.base.to(device), self.dtype)

    def cpu(self) -> Reinterpreted:
        return self.to("cpu")

    def clone(self) -> Reinterpreted:
        return Reinterpreted(self.base.clone(), self.dtype)

    def new_empty(self, shape: tuple[int, ...]) -> Reinterpreted:
        return Reinterpreted(self.base.new_empty(shape), self.dtype)

    def copy_(self, other: Reinterpreted) -> None:
        self.base.copy_(other.base)


def reinterpret(tensor: torch.Tensor | Reinterpreted, dtype: DType | torch.dtype) -> Reinterpreted:
    """Pass `tensor` to a kernel as a pointer to `dtype`, such as tl.float8e4b15, which PyTorch lacks."""
    base = tensor.base if isinstance(tensor, Reinterpreted) else tensor
    element = dtype_of(dtype) if isinstance(dtype, torch.dtype) else dtype
    if not isinstance(base, torch.Tensor) or not isinstance(element, DType):
        raise TypeError(f"reinterpret takes a tensor and a type, not {type(tensor).__name__} and {dtype!r}")
    return Reinterpreted(base, element)


def constant_key(value: Any) -> tuple[type, Hashable]:
    """Equal only for constants that compile alike: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if isinstance(value, tuple | list):
        return type(value), tuple(map(constant_key, value))
    if isinstance(value, constexpr):
        return constexpr, constant_key(value.value)
    if isinstance(value, float):
        return float, value.hex()
    return type(value), value


def flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    """A launch's arguments with each tuple taken apart, under the names of its run-time parameters: `strides[0]`."""
    flat = {}
    for name, value in values.items():
        if isinstance(value, tuple | list):
            flat.update(flattened({f"{name}[{i}]": item for i, item in enumerate(value)}))
        elif isinstance(value, TensorDescriptor):
            flat.update(flattened({f"{name}.{field}": item for field, item in vars(value).items()}))
        else:
            flat[name] = value
    return flat


def tensors_among(values: Mapping[str, Any]) -> dict[str, torch.Tensor | Reinterpreted]:
    return {name: value for name, value in flattened(values).items() if isinstance(value, torch.Tensor | Reinterpreted)}


def is_negated(value: Any) -> bool:
    """Whether it is a view such as `z.conj().imag`, whose values are the negatives of its memory."""
    return isinstance(value, torch.Tensor) and value.is_neg()


def with_plain_signs(value: Any, copies: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
    """Each negated view is replaced by a copy, of its whole storage since a kernel may reach past a view."""
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))(with_plain_signs(item, copies) for item in value)
    if not is_negated(value):
        return value
    whole = value.detach().as_strided((value.untyped_storage().nbytes() // value.itemsize,), (1,), 0)
    copies.append((value, whole.resolve_neg().as_strided(value.shape, value.stride(), value.storage_offset())))
    return copies[-1][1]


def scalar_annotation(annotation: Any) -> DType | None:
    """The type that an annotation fixes: tl.int64, or as in Triton also `float`, "i64" and "fp64"."""
    if isinstance(annotation, str):  # as every annotation is under `from __future__ import annotations`
        name = annotation.strip("'\"").rpartition(".")[2]
        annotation = DTYPES_BY_NAME.get(name)
    if annotation is float:
        return types.float32
    return annotation if isinstance(annotation, DType) else None


@dataclass(frozen=True, slots=True)
class Formal:
    """One parameter of a kernel's signature."""

    name: str
    is_constexpr: bool
    annotation: DType | None
    on_value: bool  # whether an integer equal to 1 becomes a constant
    divisors: Divisors

    def describe(self, value: Any) -> Any:
        """The Parameter or constant that the front end gets for this argument."""
        if isinstance(value, torch.Tensor | Reinterpreted):
            return Parameter(self.name, self.pointer_type(value), self.divisors[self._address(value) % VECTOR_BYTES])
        if isinstance(value, tuple | list):
            items = (replace(self, name=f"{self.name}[{i}]").describe(item) for i, item in enumerate(value))
            return getattr(type(value), "_make", tuple)(items)
        if isinstance(value, TensorDescriptor):
            return self._descriptor(value)
        if self.is_constexpr or not isinstance(value, numbers.Real):
            return self._constant(value)
        dtype = self._scalar_type(value)
        if dtype.is_floating() or dtype.is_bool():
            return Parameter(self.name, dtype)
        if self.on_value and value == 1:
            return KnownInteger(1, dtype)
        return Parameter(self.name, dtype, self.divisors[cast(int, value) % VECTOR_BYTES])

    def key(self, value: Any) -> Hashable:
        """Differs whenever `describe` or a device does."""
        if isinstance(value, tuple | list):
            return type(value), *map(self.key, value)
        tensor = value.base if isinstance(value, TensorDescriptor) else value
        return constant_key(self.describe(value)), getattr(tensor, "device", None), is_negated(value)

    def pointer_type(self, tensor: torch.Tensor | Reinterpreted) -> PointerType:
        if self.is_constexpr or self.annotation:
            raise self._error(f"is annotated as {self.annotation or 'tl.constexpr'} but was given a tensor")
        if isinstance(tensor, Reinterpreted):
            return PointerType(tensor.dtype)
        if tensor.dtype not in _DTYPES:
            raise self._error(f"has dtype {tensor.dtype}, which kernels lack; pass a view of another dtype")
        return PointerType(_DTYPES[tensor.dtype])

    def _descriptor(self, value: TensorDescriptor) -> tensor_descriptor:
        value.check()
        base, block_shape = (
            Parameter(f"{self.name}.base", self.pointer_type(value.base), VECTOR_BYTES),
            tuple(value.block_shape),
        )
        if problem := broken_rule(self.pointer_type(value.base).element_ty, block_shape, value.padding):
            raise self._error(f"is no valid descriptor: {problem[0]}; {problem[1]}")

        unit = VECTOR_BYTES // value.base.dtype.itemsize  # all that matters is whether a row is whole vectors

        def fields(name: str, numbers: Sequence[int], dtype: DType) -> tuple[Parameter, ...]:
            divisors = (unit if number % unit == 0 else 1 for number in numbers)
            return tuple(Parameter(f"{self.name}.{name}[{i}]", dtype, divisor) for i, divisor in enumerate(divisors))

        strides = (*fields("strides", value.strides[:-1], types.int64), KnownInteger(1, types.int64))
        return tensor_descriptor(base, fields("shape", value.shape, types.int32), strides, block_shape, value.padding)

    def _address(self, tensor: torch.Tensor | Reinterpreted) -> int:
        try:
            address = tensor.data_ptr()
        except RuntimeError as error:
            raise self._error(f"is a tensor with no memory of its own to point at ({error})") from None
        if not address and isinstance(tensor, torch.Tensor) and tensor.numel() and not tensor.is_meta:
            raise self._error(f"is a {type(tensor).__name__} with no memory of its own to point at")
        return address

    def _scalar_type(self, value: Any) -> DType:
        if self.annotation and self.annotation.is_floating():
            return self.annotation
        if not isinstance(value, numbers.Integral):
            if self.annotation:
                raise self._error(f"is annotated as {self.annotation} but was given {value!r}")
            return types.float32
        usual = [types.int1] if isinstance(value, bool) else [types.int32, types.int64, types.uint64]
        for dtype in [self.annotation] if self.annotation else usual:
            if dtype.holds(int(value)):
                return dtype
        raise self._error(f"is {value}, which does not fit in {self.annotation or '64 bits'}", IntegerTooWideError)

    def _constant(self, value: Any) -> Any:
        value = unwrap(value)
        try:
            hash(constant_key(value))
        except TypeError:
            raise self._error(f"is a {type(value).__name__}; pass a tensor, a number or a constant") from None
        return replace(self, is_constexpr=True).describe(value) if isinstance(value, tuple | list) else value

    def _error(self, problem: str, kind: type[LaunchError] = LaunchError) -> LaunchError:
        return kind(f"argument {self.name!r} {problem}")
