"""The tensors of a checkpoint: those that the leader stores whole, and the parts that the workers store.

A part is a `torch.distributed.checkpoint` in safetensors. It holds a range of each tensor, flattened: ZeRO 3 and FSDP
cut a tensor at other places, but both into such ranges. So any worker can fill any range from any set of parts.
"""

import math
import tempfile
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors.torch import load_file, save_file
from torch import Size, Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from raytrain.storage.checkpoints import Checkpoint, Kind
from raytrain.storage.files import UNFINISHED, downloaded, read_json, write_json

Tensors = dict[str, Tensor]
_T = TypeVar("_T")
_RANGES = "ranges.json"
_FILE_VALUES = 2**24
"""A file is put together in memory, and training waits meanwhile, so each is small."""
_ROUNDED_AT_ONCE = 2**20
_VALUES_AT_ONCE = 2**26
warnings.filterwarnings("ignore", "torch.distributed is disabled", module="torch.distributed.checkpoint")


class Piece(NamedTuple):
    """A range of a flattened tensor."""

    shape: Size
    """Of the whole tensor."""
    start: int
    values: Tensor


class State(NamedTuple):
    """What one rank saves: copies in main memory, in fp32.

    The `model` has weights by name. The `optimizer` has each moment as `parameter/moment`, the count of `updates`,
    `IN_HALF`, and under fp16 the pair of `Strategy.loss_scale`.
    """

    whole: Mapping[Kind, Tensors]
    """Stored by the leader."""
    part: Mapping[Kind, Mapping[str, Piece]]
    """Empty unless the weights are sharded."""
    base: str | None = None
    """A digest of the starting model's weights, if they are left out."""


def write_part(pieces: Mapping[str, Piece], folder: Path) -> None:
    folder.mkdir(parents=True)
    held = {name: piece for name, piece in pieces.items() if len(piece.values)}
    sizes = {name: len(piece.values) for name, piece in held.items()}
    files = {name: number for number, names in enumerate(_in_batches(sizes, _FILE_VALUES), 1) for name in names}
    writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    writer.per_thread_copy_ahead = 0  # Or it would use a GPU's streams, for tensors that are not there.
    # Each rank on its own, so that storage may be remote and the lease is checked; `Recorder` joins the parts.
    with _failing_plainly():
        dcp.save(_values(held), storage_writer=writer, planner=_SavePieces(held), no_dist=True)
    ranges = {name: [list(each.shape), each.start, each.start + len(each.values)] for name, each in pieces.items()}
    write_json(folder / _RANGES, ranges)


class StoredTensors:
    """The `model` or the `optimizer` of a checkpoint. Whole tensors are mapped, and parts fetched when needed."""

    def __init__(self, checkpoint: Checkpoint, kind: Kind) -> None:
        self.base = checkpoint.base
        with downloaded(checkpoint.file(kind)) as local:
            self.whole: Tensors = load_file(local)
        self.shapes: dict[str, Size] = {name: each.shape for name, each in self.whole.items()}
        self._parts = {}
        for folder in checkpoint.parts(kind):
            ranges = read_json(folder / _RANGES)
            self._parts[folder] = {name: range(start, stop) for name, (_, start, stop) in ranges.items()}
            self.shapes |= {name: Size(shape) for name, (shape, _, _) in ranges.items()}

    @property
    def has_parts(self) -> bool:
        return bool(self._parts)

    def read(self, ranges: Mapping[str, range]) -> Tensors:
        """Those ranges of the flattened tensors."""
        pieces = self._blank({name: each for name, each in ranges.items() if name not in self.whole})
        for folder, held in self._parts.items():
            if any(
                max(ranges[name].start, held[name].start) < min(ranges[name].stop, held[name].stop) for name in pieces
            ):
                with downloaded(folder) as local:
                    _fill(pieces, local)
        return _values(pieces) | {name: cut(self.whole[name], ranges[name]) for name in ranges.keys() - pieces.keys()}

    def in_batches(self) -> Iterator[Tensors]:
        """Every tensor, whole, a few at a time."""
        yield self.whole
        sizes = {name: math.prod(shape) for name, shape in self.shapes.items() if name not in self.whole}
        with ExitStack() as stack:
            folders = [stack.enter_context(downloaded(folder)) for folder in self._parts]
            for names in _in_batches(sizes, _VALUES_AT_ONCE):
                pieces = self._blank({name: range(sizes[name]) for name in names})
                for folder in folders:
                    _fill(pieces, folder)
                yield {name: piece.values.view(piece.shape) for name, piece in pieces.items()}

    def all(self) -> Tensors:
        return {name: each for batch in self.in_batches() for name, each in batch.items()}

    def _blank(self, ranges: Mapping[str, range]) -> dict[str, Piece]:
        # Not `empty`: a range that no part holds must not pass for weights.
        return {
            name: Piece(self.shapes[name], at.start, torch.full([len(at)], torch.nan)) for name, at in ranges.items()
        }


def cut(whole: Tensor, wanted: range) -> Tensor:
    return whole.detach().flatten()[wanted.start : wanted.stop]


@contextmanager
def spilled(batches: Iterable[Tensors], beside: Path) -> Iterator[Tensors]:
    """All the tensors, mapped from temporary files, so that only one batch is in memory at a time."""
    with tempfile.TemporaryDirectory(prefix=UNFINISHED, dir=beside.parent, ignore_cleanup_errors=True) as scratch:
        mapped: Tensors = {}
        for number, batch in enumerate(batches):
            save_file(batch, file := Path(scratch, f"{number}.safetensors"))
            mapped |= load_file(file)
        yield mapped


def rounded(batches: Iterable[Tensors], dtype: torch.dtype) -> Iterator[Tensors]:
    """Up or down at random, so that each weight is right on average, and the same in every export.

    Fine-tuning moves many weights by less than bf16 can tell, and rounding to the nearest would put them all back.
    """
    for batch in batches:
        yield {name: _round(each, dtype, name) if each.is_floating_point() else each for name, each in batch.items()}


def _round(weight: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    if weight.dtype == dtype:
        return weight
    random, result = torch.Generator().manual_seed(zlib.crc32(name.encode())), weight.contiguous().to(dtype)
    for exact, near in zip(*(each.reshape(-1).split(_ROUNDED_AT_ONCE) for each in (weight, result)), strict=True):
        error = exact - near
        far = near.nextafter(torch.where(error > 0, torch.inf, -torch.inf).to(dtype))
        near.copy_(far.where(torch.rand(len(near), generator=random) < error / (far.float() - near), near))
    return result


def batches_of(tensors: Tensors) -> Iterator[list[str]]:
    return _in_batches({name: each.numel() for name, each in tensors.items()}, _VALUES_AT_ONCE)


def _in_batches(sizes: Mapping[_T, int], most: int) -> Iterator[list[_T]]:
    batch: list[_T] = []
    total = 0
    for name, size in sizes.items():
        if batch and total + size > most:
            yield batch
            batch, total = [], 0
        batch.append(name)
        total += size
    if batch:
        yield batch


def _values(pieces: Mapping[str, Piece]) -> dict[str, Any]:
    return {name: piece.values for name, piece in pieces.items()}


def _fill(pieces: Mapping[str, Piece], part: Path) -> None:
    reader = dcp.HuggingFaceStorageReader(str(part))
    with _failing_plainly():
        dcp.load(_values(pieces), storage_reader=reader, planner=_LoadPieces(pieces), no_dist=True)


@contextmanager
def _failing_plainly() -> Iterator[None]:
    """torch wraps a failure, such as a full disk, in what is not even an `Exception`."""
    try:
        yield
    except dcp.CheckpointException as wrapped:
        [(error, _)] = wrapped.failures.values()
        raise error from None


def _chunk(piece: Piece) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(Size([piece.start]), piece.values.shape)


class _SavePieces(dcp.DefaultSavePlanner):
    def __init__(self, pieces: Mapping[str, Piece]) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = pieces

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for name, piece in self._pieces.items():
            size, properties = Size([math.prod(piece.shape)]), TensorProperties.create_from_tensor(piece.values)
            data = TensorWriteData(_chunk(piece), properties, size)
            items.append(dcp.WriteItem(MetadataIndex(name, [piece.start]), WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index.fqn].values


class _LoadPieces(dcp.DefaultLoadPlanner):
    """Reads what one part has of the pieces, which may be nothing."""

    def __init__(self, pieces: Mapping[str, Piece]) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = pieces

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata
        held: Mapping[str, Any] = self.metadata.state_dict_metadata
        wanted = {name: piece for name, piece in self._pieces.items() if name in held and len(piece.values)}
        reads = (create_read_items_for_chunk_list(name, held[name], [_chunk(each)]) for name, each in wanted.items())
        return dcp.LoadPlan([item for items in reads for item in items])

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index.fqn].values
