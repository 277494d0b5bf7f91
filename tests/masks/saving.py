import io
import tarfile

import numpy as np


def saved(save, *arrays, **options):
    save(stream := io.BytesIO(), *arrays, **options)
    return stream.getvalue()


def npy(array):
    return saved(np.save, array)


def tar_gz(members):
    """A member is a file's bytes, or a link's target."""
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, str):
                member.type, member.linkname, data = tarfile.SYMTYPE, data, b""
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return stream.getvalue()
