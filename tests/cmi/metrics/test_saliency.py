import cv2
import numpy as np
import py_sod_metrics as oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from scipy.ndimage import distance_transform_cdt

from cmi.errors import UserError
from cmi.metrics import weighted_f
from cmi.metrics.boundary import compute_boundary_iou
from cmi.metrics.directories import score_directories
from cmi.metrics.embedding import embedding_statistics, mutual_information
from cmi.metrics.saliency import score_image, summarise
from tests.support import scene

pytestmark = pytest.mark.filterwarnings("ignore:This class will be removed", "ignore::RuntimeWarning")


def oracle_scores(pairs):
    results = {}
    for kind in (oracle.MAE, oracle.Smeasure, oracle.Fmeasure, oracle.Emeasure, oracle.WeightedFmeasure):
        metric = kind()
        for prediction, mask in pairs:
            metric.step(prediction, mask)
        results |= metric.get_results()
    scores = {
        "images": len(pairs),
        "mae": results["mae"],
        "s_measure": results["sm"],
        "f_weighted": results["wfm"],
    }
    for name in "fe":
        curve, adaptive = results[f"{name}m"]["curve"], results[f"{name}m"]["adp"]
        scores |= {f"{name}_mean": curve.mean(), f"{name}_max": curve.max(), f"{name}_adaptive": adaptive}
    return scores


@st.composite
def pairs(draw):
    shape = (draw(st.integers(2, 70)), draw(st.integers(2, 70)))
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    box, dot = np.zeros(shape, bool), np.zeros(shape, bool)
    top, left = random.integers(0, shape)
    box[top : top + random.integers(1, 40), left : left + random.integers(1, 40)] = dot[top, left] = True
    masks = [box, ~box, dot, random.random(shape) < 0.3, box & False, box | True]
    mask = masks[draw(st.integers(0, 5))] * np.uint8(255)
    low, high = sorted(random.integers(0, 256, 2))
    predictions = [
        random.integers(low, high + 1, shape),
        cv2.blur(mask, (5, 5)),
        mask,
        255 - mask,
        np.full(shape, draw(st.integers(0, 255))),
        np.where(dot, 255, np.where(box, high, low)),
        random.choice([0, 85, 170, 255], shape),
    ]
    return predictions[draw(st.integers(0, 6))].astype(np.uint8), mask


@settings(max_examples=600)
@given(st.lists(pairs(), min_size=1, max_size=2))
def test_scores_equal_pysodmetrics(images):
    ours = summarise([score_image(*pair, weighted_f=True) for pair in images])
    expected = oracle_scores(images)
    if np.isnan(expected["s_measure"]):  # An empty quadrant, which has no weight.
        assert 0 <= ours.pop("s_measure") <= 1
        del expected["s_measure"]
    assert ours == pytest.approx(expected, abs=1e-9)


def compute_reference_boundary_iou(prediction, mask):
    """The definition: pixels of a region within the band's chessboard distance of its complement."""
    low, high = int(prediction.min()), int(prediction.max())
    stretched = (prediction - low) / (high - low) if high > low else prediction / 255
    band_width = max(1, round(0.02 * np.hypot(*mask.shape)))
    predicted, true = (
        region & (distance_transform_cdt(np.pad(region, 1))[1:-1, 1:-1] <= band_width)
        for region in (stretched >= 0.5, mask > 0)
    )
    return (predicted & true).sum() / (predicted | true).sum() if (predicted | true).any() else 1


@given(pairs(), st.sampled_from([1, 4]))
def test_boundary_iou_follows_its_definition(pair, scale):
    prediction, mask = (image.repeat(scale, 0).repeat(scale, 1) for image in pair)
    assert compute_boundary_iou(prediction, mask) == compute_reference_boundary_iou(prediction, mask)


@given(pairs(), st.integers(0, 2**16))
def test_void_pixels_affect_no_score(pair, seed):
    random = np.random.default_rng(seed)
    void = random.random(pair[0].shape) < 0.3
    void[0, :2] = True, False
    results = []
    for _ in range(2):
        prediction = np.where(void, random.integers(256, size=void.shape, dtype=np.uint8), pair[0])
        mask = np.where(void, random.choice(np.uint8([0, 255]), void.shape), pair[1])
        results.append(score_image(prediction, np.dstack([mask, ~void * np.uint8(255)]), True, True).values)
    assert results[0] == results[1]
    assert np.isfinite(list(results[0].values())).all()


def test_a_void_margin_scores_as_the_cropped_image():
    mask = scene(1)[2]
    prediction, padding = cv2.blur(mask, (9, 9)), ((0, 20), (0, 30))
    with_void = np.dstack([np.pad(mask, padding), np.pad(np.full_like(mask, 255), padding)])
    scores = score_image(np.pad(prediction, padding, constant_values=200), with_void).values
    assert scores == pytest.approx(score_image(prediction, mask).values)


def test_weighted_f_is_the_same_in_tiles(monkeypatch):
    mask = np.pad(cv2.resize(scene(1)[2], (256, 192), interpolation=cv2.INTER_NEAREST), ((0, 0), (0, 400)))
    prediction = cv2.blur(mask, (15, 15)) // 2 + np.random.default_rng(0).integers(
        99, size=mask.shape, dtype=np.uint8
    )
    monkeypatch.setattr(weighted_f, "TILE_SIDE", 100)
    expected = oracle_scores([(prediction, mask)])["f_weighted"]
    assert score_image(prediction, mask, weighted_f=True).values["f_weighted"] == pytest.approx(
        expected, abs=1e-9
    )


@pytest.fixture
def folders(tmp_path):
    """Half-size predictions, named unlike their masks, which have grey edges."""
    (tmp_path / "maps").mkdir()
    (tmp_path / "masks").mkdir()
    for number in (1, 2, 10):
        mask = cv2.blur(scene(number)[2], (3, 3))
        Image.fromarray(mask).save(tmp_path / f"masks/{number}_GT.png")
        Image.fromarray(cv2.blur(mask, (9, 9))[::2, ::2]).save(tmp_path / f"maps/{number}.png")
    return tmp_path / "maps", tmp_path / "masks"


def test_folders_are_scored_at_each_masks_size(folders):
    maps, masks = folders
    images = [
        (
            cv2.resize(cv2.imread(str(maps / f"{n}.png"), 0), (64, 48)),
            cv2.imread(str(masks / f"{n}_GT.png"), 0),
        )
        for n in (1, 2, 10)
    ]
    scores = score_directories(maps, masks, weighted_f=True)
    assert scores.pop("boundary_iou") == pytest.approx(
        np.mean([compute_reference_boundary_iou(prediction, mask > 128) for prediction, mask in images])
    )
    assert scores == pytest.approx(oracle_scores(images), abs=1e-9)


def test_missing_and_corrupt_predictions_are_all_named(folders):
    maps, masks = folders
    (maps / "1.png").unlink()
    (maps / "2.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"(?s)2\.png is not an image.*1_GT\.png has no prediction"):
        score_directories(maps, masks)


def test_maps_of_other_images_are_refused_unless_their_directory_names_the_set(tmp_path):
    for directory, first_seed in (("LFSD/GT", 0), ("maps", 100)):
        (tmp_path / directory).mkdir(parents=True)
        for number in range(40):
            Image.fromarray(scene(first_seed + number)[2]).save(tmp_path / f"{directory}/{number}.png")
    with pytest.raises(UserError, match="another dataset than LFSD"):
        score_directories(tmp_path / "maps", tmp_path / "LFSD/GT")
    assert (
        score_directories((tmp_path / "maps").rename(tmp_path / "LFSD/LFSD"), tmp_path / "LFSD/GT")["images"]
        == 40
    )


@pytest.mark.parametrize("map_shape", [(64, 48), (40, 40)])
def test_a_mask_of_the_stored_pixels_follows_the_exif_orientation(map_shape, tmp_path):
    rgb, _, mask = scene(1)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for directory in ("set/RGB", "set/GT", "maps"):
        (tmp_path / directory).mkdir(parents=True)
    Image.fromarray(rgb).save(tmp_path / "set/RGB/a.jpg", exif=exif)
    Image.fromarray(mask).save(tmp_path / "set/GT/a.png")
    Image.fromarray(np.rot90(mask, -1)).resize(map_shape[::-1]).save(tmp_path / "maps/a.png")
    assert score_directories(tmp_path / "maps", tmp_path / "set/GT")["s_measure"] > 0.95


def test_a_transposed_map_is_refused_where_no_rgb_image_explains_it(folders):
    maps, masks = folders
    Image.open(maps / "1.png").transpose(Image.Transpose.ROTATE_90).save(maps / "1.png")
    with pytest.raises(UserError, match=r"1\.png is 24x32 and .* is 64x48.*EXIF"):
        score_directories(maps, masks)


def test_running_out_of_memory_names_the_file(folders, monkeypatch):
    monkeypatch.setattr(weighted_f, "_weight_errors", lambda *_: np.empty(1 << 60, np.uint8))
    with pytest.raises(UserError, match=r"maps/1\.png ran out of memory"):
        score_directories(*folders, weighted_f=True)


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("pysodmetrics", (0.037055585, 0.902976158, 0.956625829, 0.577051060)),
        ("matlab", (0.023308404, 0.960172027, 0.972421436, 0.959961842)),
    ],
)
def test_known_scores(folder, expected, real_data):
    scores = score_directories(
        real_data / "scores" / folder / "preds", real_data / "scores" / folder / "masks"
    )
    assert [scores[name] for name in ("mae", "s_measure", "e_mean", "f_mean")] == pytest.approx(
        expected, abs=1e-8
    )


def test_embedding_statistics():
    embeddings = np.array([[[1, 0], [0, 2]], [[0, -3], [0, 2]]])
    assert embedding_statistics(embeddings) == {
        "cosine": 0.5,
        "spread_rgb": 1.0,
        "spread_depth": 0.0,
        "effective_rank_rgb": 1.0,
        "effective_rank_depth": 0.0,
    }


def test_effective_rank_counts_the_directions_that_vary():
    embeddings = np.random.default_rng(0).normal(size=(2000, 2, 8))
    embeddings[:, 1, 3:] = 5
    statistics = embedding_statistics(embeddings)
    assert statistics["effective_rank_rgb"] == pytest.approx(8, abs=0.05)
    assert statistics["effective_rank_depth"] == pytest.approx(3, abs=0.05)


@pytest.mark.parametrize("rho", [0, 0.6, 0.9])
def test_mutual_information_of_gaussians(rho):
    first, noise = np.random.default_rng(0).normal(size=(2, 3000, 2))
    second = 7 * (rho * first + np.sqrt(1 - rho**2) * noise)
    assert mutual_information(first, second) == pytest.approx(-np.log(1 - rho**2), abs=0.08)
