"""A report's images, read from shards so that it does not depend on the source files."""

from cmi.data.shards import Example, ShardReader

Key = tuple[str, str]
"""The name of a set and of a sample in it."""


class Samples:
    def __init__(self, reader: ShardReader) -> None:
        self.reader = reader
        keys = zip(reader.column("set"), reader.column("name"), strict=True)
        self.indices: dict[Key, int] = {key: index for index, key in enumerate(keys)}

    def read_example(self, key: Key) -> Example:
        return self.reader[self.indices[key]]

    def has_mask(self, key: Key) -> bool:
        """As opposed to a weak label."""
        return self.reader.row(self.indices[key])["labels"] is None

    def get_second_role(self) -> str | None:
        if any(self.reader.column("depth_size")):
            return "depth"
        return "left" if "left" in self.reader.members(0) else None
