"""Settings of how a dataset is read and split."""

import re
from typing import Literal, Self

from pydantic import Field, field_validator

from cmi.config.section import Section

Label = Literal["mask", "polygon", "scribble"]
Extra = Literal["instances", "ranks", "votes"]
Role = Literal["rgb", "depth", "left", "nir", Label, Extra]
FolderRole = Literal[Role, "ignore"]
DepthEncoding = Literal["distance", "inverse_depth"]

INPUT_SETTINGS = ("depth_encoding", "rgb_bit_depth", "foreground")
"""The settings that describe one dataset's files, and so do not carry over to another dataset."""


class DataConfig(Section):
    size: int = Field(default=352, ge=32, le=2048)
    """Side of the square that images are resized to for the network. For `rgb_nir`, their width."""
    validation_fraction: float = Field(default=0.05, ge=0, lt=1)
    """Share of training images held out, unless the data has a validation set of its own."""
    groups: str | None = None
    """Regular expression on sample names. Equal matches or capture groups share a side of the split."""
    duplicates: Literal["drop_validation", "drop", "keep"] = "drop_validation"
    """Drop training images that have a near-duplicate in a validation set, in a test set too, or never."""
    roles: dict[str, FolderRole] = {}
    """Roles of folders that cmi does not recognise, by folder name or path within the data."""
    depth_encoding: Literal["auto", DepthEncoding] = "auto"
    """Whether larger depth values are farther (`distance`) or nearer (`inverse_depth`). `auto` infers it."""
    rgb_bit_depth: int | None = Field(default=None, ge=8, le=16)
    """Significant bits of RGB values in 16-bit files. Null infers them from the dataset's maximum."""
    foreground: list[int | str] | None = Field(default=None, min_length=1)
    """Mask values, ranges (`129-255`), colours (`#800000`) or class names of the object. Null infers them."""

    @field_validator("groups")
    @classmethod
    def _validate_groups(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"is not a regular expression ({error})") from None
        return pattern

    @field_validator("foreground", mode="before")
    @classmethod
    def _wrap_single_value(cls, value: object) -> object:
        return [value] if isinstance(value, int | str) else value

    def without_input_settings(self) -> Self:
        """For reading another dataset with a model's settings."""
        return self.model_copy(update={key: DataConfig.model_fields[key].default for key in INPUT_SETTINGS})
