from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cmi.errors import UserError
from pipelines.capacity import declared_nodes
from pipelines.environment import travelling_variables
from pipelines.hardware import Node, Request, place, place_inference
from pipelines.jobs.client import _Lines
from pipelines.jobs.entry import RESULT_MARK

CLUSTER_FILE = Path(__file__).parents[2] / "ray_cluster.yaml"


def test_the_cluster_file_says_how_many_gpus_there_can_be(monkeypatch):
    monkeypatch.setenv("CMI_CLUSTER_FILE", str(CLUSTER_FILE))
    nodes = declared_nodes()
    assert nodes == [Node(16, 0), *[Node(48, 4)] * 4]
    assert place(Request(gpus=16), nodes, 64).workers == 16
    with pytest.raises(UserError, match="can be: 16"):
        place(Request(gpus=17), nodes, 64)
    assert declared_nodes(with_gpus=False) == [Node(16, 0)]
    assert [place_inference(Request(), nodes, images).workers for images in (30, 7600)] == [1, 8]


def test_the_clusters_own_limit_caps_its_node_types(tmp_path, monkeypatch):
    monkeypatch.setenv("CMI_CLUSTER_FILE", str(tmp_path / "file"))
    (tmp_path / "file").write_text(
        "max_workers: 3\navailable_node_types:\n"
        "  small: {resources: {CPU: 4, GPU: 1}}\n  large: {resources: {CPU: 8, GPU: 4}, max_workers: 1}"
    )
    assert declared_nodes() == [Node(8, 4), Node(4, 1), Node(4, 1)]
    (tmp_path / "file").write_text("[]")
    with pytest.raises(UserError, match="not a Ray cluster file"):
        declared_nodes()


@pytest.mark.parametrize(
    ("uri", "travels"),
    [
        ("https://mlflow.example:5000", True),
        ("https://me:secret@mlflow.example", False),
        ("postgresql://db.example/runs?password=secret", False),
        ("http://localhost:5000", False),
        ("http://[::1]:5000", False),
    ],
)
def test_neither_secrets_nor_tunnels_travel_to_a_cluster(uri, travels, monkeypatch):
    for name in ("AWS_SECRET_ACCESS_KEY", "MLFLOW_TRACKING_PASSWORD", "RAY_AUTH_TOKEN", "HF_TOKEN"):
        monkeypatch.setenv(name, "secret")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    variables = travelling_variables()
    assert ("MLFLOW_TRACKING_URI" in variables) == travels
    assert "secret" not in str(variables)


@given(st.lists(st.tuples(st.booleans(), st.text("aλ ", min_size=1))), st.data())
def test_a_log_that_arrives_in_pieces_and_twice_is_shown_once(lines, data):
    log, shown = "".join(f"{RESULT_MARK * is_result}{text}\n" for is_result, text in lines), []
    reader = _Lines(shown.append)
    for end in (data.draw(st.integers(0, len(log))), len(log)):
        middle = data.draw(st.integers(0, end))
        reader.add(0, log[:middle])
        reader.add(middle, log[middle:end])
    assert shown == [text for is_result, text in lines if not is_result]
    assert reader.output == [f"{text}\n" for is_result, text in lines if is_result]
