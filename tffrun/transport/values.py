"""The form of values on the wire."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tffrun.errors import Malformed
from tffrun.plan.blob import Blob
from tffrun.plan.values import Dataset, KeptTensor, ResidentDataset, Value
from tffrun.transport import protocol_pb2 as pb
from tffrun.transport.blobs import Blobs

MAX_RANK = 32
_INLINE_BYTES = 128
_OF_A_KEPT_TENSOR = ("client_id", "store", "round", "oldest", "name", "index")


def encode(value: Value, blobs: Blobs, message: pb.Value | None = None) -> pb.Value:
    """Fills in `message` for `value`, and adds what it refers to to `blobs`."""
    if message is None:
        message = pb.Value()
    match value:
        case Dataset(recipe, parts):
            dataset = message.dataset
            blobs.refer(recipe, dataset.recipe)
            add = dataset.parts.add
            for part in parts:
                blobs.refer(part, add())
        case ResidentDataset():
            resident = pb.ResidentDataset(
                client_id=value.client_id,
                transforms=map(blobs.refer, value.transforms),
                name=value.name,
                is_kept=value.is_kept,
                selection=value.selection,
                digest=value.digest,
            )
            message.resident.CopyFrom(resident)
        case KeptTensor():
            fields = {name: getattr(value, name) for name in _OF_A_KEPT_TENSOR}
            first = encode_tensor(value.first, blobs)
            message.kept.CopyFrom(pb.KeptTensor(**fields, first=first))
        case _:
            message.tensor.CopyFrom(encode_tensor(value, blobs))
    return message


def decode(message: pb.Value, blobs: Blobs, owner: str = "") -> Value:
    """`owner` is the address of the worker that sent it, if one did."""
    match message.WhichOneof("kind"):
        case "tensor":
            return decode_tensor(message.tensor, blobs)
        case "dataset":
            parts = tuple(map(blobs.resolve, message.dataset.parts))
            return Dataset(blobs.resolve(message.dataset.recipe), parts)
        case "resident":
            resident = message.resident
            return ResidentDataset(
                resident.client_id,
                tuple(map(blobs.resolve, resident.transforms)),
                owner,
                name=resident.name,
                is_kept=resident.is_kept,
                selection=resident.selection,
            )
        case "kept":
            fields = {name: getattr(message.kept, name) for name in _OF_A_KEPT_TENSOR}
            first = decode_tensor(message.kept.first, blobs)
            return KeptTensor(**fields, first=first, owner=owner)
        case "sparse" if owner:
            return _decode_sparse(message.sparse, blobs)
    raise Malformed("A value is empty.")


def encode_sparse(array: np.ndarray, blobs: Blobs, message: pb.Value) -> None:
    """Fills in `message` with only those entries that are not 0."""
    places = np.flatnonzero(array)
    entries = encode_tensor(array.ravel()[places], blobs)
    message.sparse.CopyFrom(
        pb.SparseTensor(shape=array.shape, places=places.tolist(), entries=entries)
    )


def encode_zeros(like: np.ndarray, message: pb.Value) -> None:
    """Fills in `message` with only the dtype and the shape of an array."""
    entries = encode_tensor(np.zeros(0, like.dtype), Blobs())
    message.sparse.CopyFrom(pb.SparseTensor(shape=like.shape, entries=entries))


def _decode_sparse(message: pb.SparseTensor, blobs: Blobs) -> np.ndarray:
    entries = decode_tensor(message.entries, blobs)
    try:
        array = np.zeros(message.shape, entries.dtype)
        array.flat[list(message.places)] = entries
    except (ValueError, IndexError, MemoryError) as error:
        raise Malformed(f"A sparse tensor does not fit its shape: {error}") from None
    return array


def references(message: pb.Value) -> Iterator[pb.BlobRef]:
    """Yields the blobs that it takes to decode `message`."""
    match message.WhichOneof("kind"):
        case "tensor" if message.tensor.HasField("blob"):
            yield message.tensor.blob
        case "dataset":
            yield message.dataset.recipe
            yield from message.dataset.parts
        case "resident":
            yield from message.resident.transforms
        case "kept" if message.kept.first.HasField("blob"):
            yield message.kept.first.blob


def encode_tensor(
    array: np.ndarray, blobs: Blobs, inline_bytes: int = _INLINE_BYTES
) -> pb.Tensor:
    data: bytes | memoryview
    if array.dtype == object:
        lengths = np.fromiter(map(len, array.flat), "<u8", array.size)
        data = b"".join([lengths.tobytes(), *array.flat])
    else:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    dtype = tf.as_dtype(array.dtype).as_datatype_enum
    if len(data) <= inline_bytes:
        return pb.Tensor(dtype=dtype, shape=array.shape, inline=bytes(data))
    content = blobs.refer_to_tensor(Blob(data))
    return pb.Tensor(dtype=dtype, shape=array.shape, blob=content)


def decode_tensor(message: pb.Tensor, blobs: Blobs) -> np.ndarray:
    """Returns an array that shares its memory with the blob."""
    shape, dtype = tuple(message.shape), _numpy_dtype(message.dtype)
    if len(shape) > MAX_RANK:
        raise Malformed(f"A tensor of rank {len(shape)} is over the limit, {MAX_RANK}.")
    has_blob = message.HasField("blob")
    data = blobs.resolve(message.blob).data if has_blob else message.inline
    try:
        if min(shape, default=0) < 0:
            raise ValueError("a dimension is negative")
        if dtype.hasobject:
            return _decode_strings(data, math.prod(shape)).reshape(shape)
        return np.frombuffer(data, dtype).reshape(shape)
    except (ValueError, OverflowError) as error:
        raise Malformed(f"A tensor does not fit its shape {shape}: {error}") from None


@functools.lru_cache(64)
def _numpy_dtype(number: int) -> np.dtype:
    try:
        dtype = tf.as_dtype(number)
        if dtype not in (tf.resource, tf.variant):
            return np.dtype(dtype.as_numpy_dtype)
    except (TypeError, KeyError):
        pass
    raise Malformed(f"{number} is not a dtype that can be sent.")


def _decode_strings(data: bytes | memoryview, count: int) -> np.ndarray:
    lengths = np.frombuffer(data, "<u8", count).tolist()
    bounds = list(itertools.accumulate(lengths, initial=8 * count))
    if bounds[-1] != len(data):
        raise ValueError("the strings' lengths do not add up")
    strings = np.empty(count, object)
    strings[:] = [bytes(data[start:end]) for start, end in itertools.pairwise(bounds)]
    return strings
