"""The network's input from the contents of one frame's files."""

import numpy as np

from cmi.config.data import Role
from cmi.data.depth_files import decode_depth
from cmi.data.images import decode_photo, naming
from cmi.data.input_format import InputFormat
from cmi.data.preprocess import Inputs, align, normalise_depth, resize


def prepare(
    rgb: bytes,
    second: bytes | None,
    size: int,
    names: tuple[str, str] = ("rgb", "depth"),
    role: Role | None = "depth",
    input_format: InputFormat | None = None,
) -> Inputs:
    """`second` is the file with `role`, and `names` are the two paths. Absent depth is constant zero."""
    input_format = input_format or InputFormat()
    with naming(names[0]):
        photo = decode_photo(rgb, size, input_format.rgb_bit_depth)
    with naming(names[1]):
        if second is None:
            other = np.zeros((size, size), np.uint16)
        elif role == "left":
            other = resize(align(decode_photo(second, size, input_format.rgb_bit_depth), photo), size)
        else:
            depth = decode_depth(second)
            other = normalise_depth(
                align(depth, photo), size, input_format.get_depth_encoding(depth, names[1])
            )
    return Inputs(resize(photo.pixels, size), other, photo.shape)
