"""A zip is a torch.save, .npz or .keras file; its entries tell which."""

from samerun.formats.base.files import File
from samerun.formats.base.part import Part
from samerun.formats.base.zips import Zip


def describe(file: File) -> Part:
    zip = Zip(file)
    zip.locate_all()  # Damage to a name in the directory must not pass for another kind of zip.
    if zip.entries and all(name.endswith(".npy") for name in zip.entries):
        from samerun.formats.numpy import describe_npz

        return describe_npz(zip)
    if zip.entries.keys() >= {"config.json", "metadata.json"}:
        from samerun.formats.hdf5.keras import describe_keras

        return describe_keras(zip)
    from samerun.formats.pytorch.archive import describe_archive

    return describe_archive(zip)
