import shutil

import pytest

from cmi import outputs
from cmi.outputs import is_protected, read_provenance, remove_output, write_output


def test_an_output_is_replaced_until_the_user_changes_it(tmp_path):
    path = tmp_path / "maps/a.png"
    assert write_output(path, b"first")
    assert write_output(path, b"second", b"source")
    assert (path.read_bytes(), read_provenance(path), is_protected(path)) == (b"second", b"source", False)
    for correction in (b"edited", b"first"):
        path.write_bytes(correction)
        assert is_protected(path)
        assert not write_output(path, b"third")
        assert not remove_output(path)
        assert path.read_bytes() == correction


def test_a_copied_directory_keeps_its_receipts_and_a_renamed_file_does_not(tmp_path):
    write_output(tmp_path / "maps/a.png", b"first")
    copy = shutil.copytree(tmp_path / "maps", tmp_path / "copy")
    assert is_protected(shutil.copy(copy / "a.png", copy / "b.png"))
    assert remove_output(copy / "a.png")
    assert not (copy / "a.png").exists()


@pytest.mark.parametrize("completed_writes", [1, 2])
def test_an_interrupted_write_leaves_a_replaceable_file(completed_writes, tmp_path, monkeypatch):
    path, write_file, writes = tmp_path / "a.png", outputs._write_file, []
    write_output(path, b"first")

    def write_then_interrupt(*arguments):
        writes.append(write_file(*arguments))
        if len(writes) == completed_writes:
            raise KeyboardInterrupt

    monkeypatch.setattr(outputs, "_write_file", write_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_output(path, b"second")
    assert not is_protected(path)
