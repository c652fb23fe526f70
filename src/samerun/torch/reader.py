"""A DCP reader that checks each item before its bytes reach the model."""

import io
import itertools
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from samerun.core import words
from samerun.core.boxes import Box, miscovered
from samerun.core.errors import DamageError, NotFoundError, OutsideError, UnsupportedError
from samerun.formats.base.files import MALFORMED
from samerun.seals.find import SealScope, find_seal
from samerun.storage import Location, display, is_url, join
from samerun.torch.items import Item
from samerun.torch.opening import VerifiedFile, reworded, sealed_as

Validator = Callable[[str, list[tuple[int, int]] | None], bool]


class VerifyingReader(FileSystemReader):
    """`FileSystemReader` for `dcp.load`, from a path or a URL. Damage that one rank meets raises on all.

    Each item that this rank needs is read once, and checked against the seal or else against its own CRCs.
    `validate(path, specs)` is also asked about each file first, with its `(offset, length)` pairs, or None for all.
    """

    use_collectives = True  # before PyTorch 2.9 there is no other way, and no such attribute

    def __init__(
        self,
        path: Location,
        *args: Any,
        seal: Location | None = None,
        require_seal: bool | None = None,
        validate: Validator | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(path, *args, **kwargs)
        self._keep_url(path)
        self._seal, self._require_seal, self._validate = seal, require_seal, validate
        self._scope: SealScope | None = None
        self._failure: Exception | None = None
        self._tensors: dict[str, TensorStorageMetadata] = {}

    def reset(self, checkpoint_id: Location | None = None) -> None:
        super().reset(checkpoint_id)
        self._keep_url(checkpoint_id or self.path)

    @property
    def checkpoint_id(self) -> str:
        """The path without any credentials, since DCP logs it."""
        return display(self.path)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        # After any failure DCP asks for the rank's own metadata, which must not stand in for a damaged `.metadata`.
        rank = kwargs.get("rank")
        if rank is not None and self._failure:
            raise self._failure
        self._failure = None
        try:
            return self._read_metadata(".metadata" if rank is None else f"__{rank}.metadata")
        except Exception as error:
            self._failure = None if isinstance(error, NotFoundError) else error
            raise

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        super().set_up_storage_reader(metadata, is_coordinator, *args, **kwargs)
        entries = metadata.state_dict_metadata.items()
        self._tensors = {key: entry for key, entry in entries if isinstance(entry, TensorStorageMetadata)}

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        if not self.use_collectives:
            # With per-rank metadata, DCP shares errors from planning alone: a later one would leave others waiting.
            for _ in self._checked_items(plan):
                pass
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if self.use_collectives:
            asked: set[str] = set()
            for plan in plans:
                asked.update(request.storage_index.fqn for request in plan.items)
            for key, entry in self._tensors.items():
                # A tensor with no pieces at all is in no plan, whether or not it is wanted.
                if key in asked or not any(all(chunk.sizes) for chunk in entry.chunks):
                    boxes = [Box(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entry.chunks]
                    self._require_cover(key, tuple(entry.size), boxes)
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        if not self.use_collectives:
            self._require_own_cover(plan, planner)
        for requests, item in self._checked_items(plan, ask=self.use_collectives):
            if requests[0].type == LoadItemType.BYTE_IO:
                for request in requests:
                    planner.load_bytes(request, io.BytesIO(item.data))
                continue
            tensor = item.tensor()
            for request in requests:
                _copy(tensor, request, planner)
        future: Future[None] = Future()
        future.set_result(None)
        return future

    def _keep_url(self, path: Location) -> None:
        if is_url(path):  # the base class makes it a Path, which loses one slash of the two
            self.path = path

    def _read_metadata(self, name: str) -> Metadata:
        self._scope = find_seal(self.path, single=False, given=self._seal)
        file = self._open(name)
        self._ask(name, None)
        file.require_sealed_size()
        with file.naming_damage():
            data = file.store.read(file.name)
        try:
            metadata: Metadata = pickle.loads(data)
        except (*MALFORMED, EOFError, pickle.UnpicklingError) as error:
            raise DamageError(f"DCP's metadata is malformed ({error})", file=file.store.location) from None
        meta = getattr(metadata, "storage_meta", None)
        if meta is None:
            meta = metadata.storage_meta = StorageMeta()
        meta.load_id = self.load_id
        return metadata

    def _checked_items(self, plan: LoadPlan, *, ask: bool = True) -> Iterator[tuple[list[ReadItem], Item]]:
        """Each checked item, with the requests for it. Items share a buffer, so use each before taking the next."""
        wanted: dict[tuple[str, int, int], list[ReadItem]] = {}
        for request in plan.items:
            place = self.storage_data[request.storage_index]
            wanted.setdefault((place.relative_path, place.offset, place.length), []).append(request)
        by_file = [(name, list(places)) for name, places in itertools.groupby(sorted(wanted), lambda place: place[0])]
        if ask:
            for name, places in by_file:
                keys = [wanted[place][0].storage_index.fqn for place in places]
                self._ask(name, [(offset, length) for _, offset, length in places], keys)
        buffer = memoryview(b"")
        for name, places in by_file:
            file, vouched = None, True
            for place in places:
                (_, offset, length), request = place, wanted[place][0]
                try:
                    file = file or self._open(name)
                    file.store.require(file.name, offset, length)
                    if len(buffer) < length:
                        buffer = np.empty(length, "u1").data
                    file.store.read_into(file.name, offset, buffer[:length])
                    item, has_checksum = self._unwrap(file, request, offset, buffer[:length])
                except NotFoundError as error:
                    raise DamageError(
                        f"the file is missing; {_what(request)}", kind="missing", file=error.file
                    ) from None
                except DamageError as error:
                    raise reworded(error, f"{error.reason}; {_what(request)}") from None
                vouched &= has_checksum
                yield wanted[place], item
            if file and not vouched:
                file.warn_unchecked()

    def _unwrap(self, file: VerifiedFile, request: ReadItem, offset: int, stored: memoryview) -> tuple[Item, bool]:
        """The item, checked, and whether there was anything to check it against."""

        def damaged(reason: object) -> DamageError:
            reason = f"the item at byte {offset:,} is damaged: {reason}"
            return DamageError(reason, file=file.store.location, offset=offset, length=len(stored))

        item = Item(stored)
        transforms = getattr(self.storage_data[request.storage_index], "transform_descriptors", None)
        if transforms:
            stream = self.transforms.transform_load_stream(request, transforms, io.BytesIO(stored))
            try:
                item = Item(memoryview(bytearray(stream.read(-1))))
            except Exception as error:  # each extension has errors of its own
                raise damaged(error) from None
        if file.sealed or (request.type == LoadItemType.BYTE_IO and not item.is_zip()):
            return item, file.sealed is not None
        try:
            return item, item.check_crcs()
        except (DamageError, UnsupportedError) as error:
            raise damaged(error.reason) from None

    def _open(self, name: str) -> VerifiedFile:
        location, scope = self._location_of(name), self._scope
        sealed = scope.files.get(name) if scope else None
        file = VerifiedFile(location, sealed or sealed_as(location, None), self._require_seal)
        if scope and sealed is None and scope.closed is not None:
            raise DamageError("the seal does not list this file", file=file.store.location)
        return file

    def _location_of(self, name: str) -> str:
        if os.path.isabs(name) or ".." in name.split("/"):
            raise OutsideError(name, file=self.checkpoint_id)
        return join(self.path, name)

    def _ask(self, name: str, specs: list[tuple[int, int]] | None, keys: Iterable[str] = ()) -> None:
        """Raise if the user's `validate` refuses these ranges of a file."""
        location = self._location_of(name)
        if self._validate and not self._validate(location, specs):
            what = f"the ranges of {words.some(list(dict.fromkeys(keys)))}" if specs else "it"
            raise DamageError(f"the validation function refused {what}", file=display(location))

    def _require_own_cover(self, plan: LoadPlan, planner: LoadPlanner) -> None:
        """Raise unless the plan fills this rank's tensors. Per-rank metadata does not show the whole tensor."""
        boxes: dict[str, list[Box]] = {}
        for request in plan.items:
            box = Box(tuple(request.dest_offsets), tuple(request.lengths))
            boxes.setdefault(request.dest_index.fqn, []).append(box)
        for key, target in getattr(planner, "state_dict", {}).items():
            local = target.to_local() if hasattr(target, "to_local") else target
            if key in self._tensors and type(local) in (torch.Tensor, torch.nn.Parameter):
                self._require_cover(f"this rank's {key}", tuple(local.shape), boxes.get(key, ()))

    def _require_cover(self, what: str, shape: tuple[int, ...], boxes: Iterable[Box]) -> None:
        for box, copies in miscovered(shape, list(boxes)):
            if not copies:
                raise DamageError(f"no piece holds {what}{box}", kind="incomplete", file=self.checkpoint_id)


def _what(request: ReadItem) -> str:
    index = request.storage_index
    return f"in {index.fqn}" + (f", the piece at {list(index.offset)}" if index.offset and any(index.offset) else "")


def _copy(tensor: torch.Tensor, request: ReadItem, planner: LoadPlanner) -> None:
    for axis, (start, length) in enumerate(zip(request.storage_offsets, request.lengths, strict=True)):
        if length < tensor.size(axis):
            tensor = tensor.narrow(axis, start, length)
    target = planner.resolve_tensor(request).detach()
    if target.shape != tensor.shape:
        reason = f"{request.storage_index.fqn} has a piece of {list(tensor.shape)} where {list(target.shape)} should be"
        raise DamageError(reason)
    target.copy_(tensor)
    planner.commit_tensor(request, target)
