"""torch.distributed.checkpoint: `.metadata`, or one `__<rank>.metadata` for each rank, and the data files."""

from collections.abc import Iterator

from samerun.formats.base.files import Folder
from samerun.formats.base.part import Part


def claim(folder: Folder) -> Iterator[Part]:
    from samerun.formats.dcp.folder import describe_dcp
    from samerun.formats.layouts.megatron import recognise_unfinished

    part = describe_dcp(folder)
    recognise_unfinished(part, folder)
    yield part
