"""torch.distributed.checkpoint: `.metadata`, or one `__<rank>.metadata` for each rank, and the data files."""

from collections.abc import Iterator

from samerun.formats.base.files import Folder
from samerun.formats.base.part import Part


def claim(folder: Folder) -> Iterator[Part]:
    from samerun.formats.dcp.folder import describe_dcp

    yield describe_dcp(folder)
