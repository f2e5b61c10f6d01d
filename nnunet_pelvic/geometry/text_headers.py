"""The headers of NRRD and MetaImage files.

No library reads them for us. SimpleITK aborts the process on some paths, and ignores units and MetaImage's checksum.
It holds a CT in memory twice, as pynrrd does; ``benchmarks/readers.py`` measures that.
"""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from nnunet_pelvic.geometry.stored_image import Encoding, StoredImage

MAX_HEADER_BYTES = 2**22
MM_IN_UNIT = {"": 1, "mm": 1, "millimeter": 1, "cm": 10, "centimeter": 10, "m": 1000, "meter": 1000, "um": 0.001}
NRRD_TYPES = {
    "i1": "signed char|int8|int8_t",
    "u1": "uchar|unsigned char|uint8|uint8_t",
    "i2": "(signed )?short( int)?|int16|int16_t",
    "u2": "ushort|unsigned short( int)?|uint16|uint16_t",
    "i4": "(signed )?int|int32|int32_t",
    "u4": "uint|unsigned int|uint32|uint32_t",
    "i8": "longlong|(signed )?long long( int)?|int64|int64_t",
    "u8": "ulonglong|unsigned long long( int)?|uint64|uint64_t",
    "f4": "float",
    "f8": "double",
}
NRRD_ENCODINGS: dict[str, Encoding] = {
    "raw": "raw", "gzip": "gzip", "gz": "gzip", "bzip2": "bzip2", "bz2": "bzip2",
    "ascii": "text", "text": "text", "txt": "text",
}  # fmt: skip
NRRD_SPACES = {
    "ras": (-1, -1, 1), "right-anterior-superior": (-1, -1, 1),
    "las": (1, -1, 1), "left-anterior-superior": (1, -1, 1),
}  # fmt: skip
META_TYPES = {
    "CHAR": "i1", "UCHAR": "u1", "SHORT": "i2", "USHORT": "u2", "INT": "i4", "UINT": "u4", "LONG": "i4",
    "ULONG": "u4", "LONG_LONG": "i8", "ULONG_LONG": "u8", "FLOAT": "f4", "DOUBLE": "f8",
}  # fmt: skip


def _lines(path: Path, is_last: Callable[[str], bool]) -> tuple[list[str], int]:
    """The lines of a header, and where it ends."""
    lines = []
    with path.open("rb") as file:
        while file.tell() < MAX_HEADER_BYTES:
            line = file.readline(MAX_HEADER_BYTES)
            try:
                lines.append(line.decode("utf-8-sig").strip())
            except UnicodeDecodeError:
                lines.append(line.decode("latin-1").strip())
            if not line or is_last(lines[-1]):
                return lines, file.tell()
    raise ValueError("its header has no end")


def _data_file(header: Path, name: str) -> Path:
    if name.upper().startswith("LIST") or re.search(r"%\d*d", name):
        raise ValueError("its voxels are spread over several files")
    if not (header.parent / name).is_file():
        raise ValueError(f"the file with its voxels, {name}, is missing")
    return header.parent / name


def _numbers(text: str) -> list[float]:
    return [float(word) for word in re.split(r"[\s,()]+", text) if word]


def read_nrrd_header(path: Path) -> StoredImage:
    lines, end = _lines(path, lambda line: not line)
    if not lines[0].startswith("NRRD"):
        raise ValueError("it is not a NRRD file")
    fields, texts = {}, {}
    for line in lines[1:]:
        entry = re.fullmatch(r"([^#].*?):(=?)(.*)", line)
        if entry and entry[2]:
            texts[entry[1]] = entry[3]
        elif entry:
            fields[entry[1].lower().replace(" ", "")] = entry[3].strip()
    types = [code for code, names in NRRD_TYPES.items() if re.fullmatch(names, fields["type"].lower())]
    encoding = NRRD_ENCODINGS.get(fields["encoding"].lower())
    if not types or not encoding or int(fields.get("lineskip", 0)):
        raise ValueError(f"its voxels are stored in a rare way ({fields['type']}, {fields['encoding']})")
    spatial, affine = _nrrd_space(fields)
    detached = "datafile" in fields
    return StoredImage(
        sizes=tuple(map(int, fields["sizes"].split())),
        spatial=spatial,
        affine=affine,
        dtype=np.dtype((">" if fields.get("endian") == "big" else "<") + types[0]),
        data_file=_data_file(path, fields["datafile"]) if detached else path,
        encoding=encoding,
        start=0 if detached else end,
        skip=int(fields.get("byteskip", 0)),
        texts={"units": fields.get("sampleunits", ""), **texts},
    )


def _nrrd_space(fields: dict[str, str]) -> tuple[tuple[int, ...], np.ndarray]:
    """The first three axes that have a direction or a spacing, and their affine."""
    if "spacedirections" in fields:
        words = re.findall(r"\([^)]*\)|none", fields["spacedirections"])
        steps = {axis: _numbers(word)[:3] for axis, word in enumerate(words) if word != "none"}
    elif "spacings" in fields:
        known = [(axis, step) for axis, step in enumerate(_numbers(fields["spacings"])) if not np.isnan(step)]
        steps = {axis: list(step * unit) for (axis, step), unit in zip(known, np.eye(3), strict=False)}
    else:
        raise ValueError("it does not say how large its voxels are")
    spatial = tuple(steps)[:3]
    if len(spatial) < 3:
        raise ValueError("it is not a 3D image")
    origin = _numbers(fields.get("spaceorigin", "0 0 0"))[:3]
    units = {unit.lower().replace("metre", "meter").removesuffix("s") for unit in _nrrd_units(fields, spatial)}
    if len(units) > 1 or not units <= MM_IN_UNIT.keys():
        raise ValueError(f"its unit of length is unknown ({', '.join(sorted(units))})")
    signs = NRRD_SPACES.get(re.sub("-time$|(?<=as)t$", "", fields.get("space", "").lower()), (1, 1, 1))
    affine = np.diag(signs) @ np.column_stack([*(steps[axis] for axis in spatial), origin])
    return spatial, affine * MM_IN_UNIT[units.pop() if units else ""]


def _nrrd_units(fields: dict[str, str], spatial: tuple[int, ...]) -> list[str]:
    if "spaceunits" in fields:
        return re.findall(r'"([^"]*)"', fields["spaceunits"])[:3]
    return [unit for axis, unit in enumerate(re.findall(r'"([^"]*)"', fields.get("units", ""))) if axis in spatial]


def read_meta_header(path: Path) -> StoredImage:
    lines, end = _lines(path, lambda line: line.startswith("ElementDataFile"))
    fields = {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in lines)}

    def first(*keys: str) -> str:
        return next((fields[key] for key in keys if key in fields), "")

    def is_true(*keys: str) -> bool:
        return first(*keys).lower() in ("true", "1")

    sizes = tuple(map(int, fields["DimSize"].split()))
    count = len(sizes)
    if count < 3:
        raise ValueError("it is not a 3D image")
    code = META_TYPES.get(fields["ElementType"].removeprefix("MET_").removesuffix("_ARRAY"))
    if not code:
        raise ValueError(f"its voxels are stored in a rare way ({fields['ElementType']})")
    spacing = _numbers(first("ElementSpacing", "ElementSize"))
    if not spacing:
        raise ValueError("it does not say how large its voxels are")
    unit = first("DistanceUnits").strip("?").lower()
    if unit not in MM_IN_UNIT:
        raise ValueError(f"its unit of length is unknown ({unit})")
    origin = _numbers(first("Offset", "Position", "Origin")) or [0.0] * count
    directions = np.reshape(_numbers(first("TransformMatrix", "Rotation", "Orientation")) or np.eye(count), (count, -1))
    encoding: Encoding = "zlib" if is_true("CompressedData") else "raw"
    detached = fields["ElementDataFile"].upper() != "LOCAL"
    return StoredImage(
        sizes=(int(fields.get("ElementNumberOfChannels", 1)), *sizes),
        spatial=(1, 2, 3),
        affine=np.column_stack([directions[:3, :3].T * spacing[:3], origin[:3]]) * MM_IN_UNIT[unit],
        dtype=np.dtype((">" if is_true("BinaryDataByteOrderMSB", "ElementByteOrderMSB") else "<") + code),
        data_file=_data_file(path, fields["ElementDataFile"]) if detached else path,
        encoding="text" if first("BinaryData").lower() == "false" else encoding,
        start=0 if detached else end,
        skip=int(fields.get("HeaderSize", 0)) if detached else 0,
        texts=fields,
    )
