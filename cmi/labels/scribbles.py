"""Scribbles derived from a full mask."""

import cv2
import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

MOST_COVERAGE = 0.05
OBJECT, BACKGROUND = 1, 2
# Paths are found on a grid with this many cells along the longer side.
_GRID = 64
# Of the image's mean side.
_PEN = 0.01
_SPECK = 0.02


def derive_scribble(mask: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Strokes that wander through the middle of each object and of the background, and never leave them."""
    scale = min(1, _GRID / max(mask.shape))
    size = [max(1, round(side * scale)) for side in mask.shape[::-1]]
    small = cv2.resize(mask, size, interpolation=cv2.INTER_AREA)
    stretch = np.divide(mask.shape[::-1], size)
    regions = {OBJECT: mask > 0, BACKGROUND: mask == 0}
    paths = {
        kind: [((path + 0.5) * stretch).astype(np.int32) for path in _paths(inside, random)]
        for kind, inside in ((OBJECT, small > 127), (BACKGROUND, small < 64))
    }
    pen = max(1, round(_PEN * mask.size**0.5))
    while True:
        scribble = np.zeros_like(mask)
        for kind, region in regions.items():
            strokes = cv2.polylines(np.zeros_like(mask), paths[kind], False, (1,), pen).astype(bool) & region
            if region.any() and not strokes.any():  # It is too thin or too small for the grid.
                strokes.flat[_depth(region).argmax()] = True
            scribble[strokes] = kind
        if np.count_nonzero(scribble) <= MOST_COVERAGE * mask.size:
            return scribble
        if not any(paths.values()):
            return np.zeros_like(mask)  # The image has under forty pixels.
        if pen == 1:
            paths = {
                kind: [path[: len(path) * 3 // 4] for path in own if len(path) > 1]
                for kind, own in paths.items()
            }
        pen = max(1, pen - 1)


def _depth(region: np.ndarray) -> np.ndarray:
    """Each pixel's distance from the region's edge or the image's."""
    return cv2.distanceTransform(np.pad(region, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]


def _paths(inside: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
    """For each connected part: a path between its far ends, and a branch to what that leaves farthest."""
    count, parts, statistics, _ = cv2.connectedComponentsWithStats(inside.view(np.uint8), connectivity=4)
    areas = statistics[:, cv2.CC_STAT_AREA]
    paths = []
    for number in range(1, count):
        if areas[number] < _SPECK * areas[1:].max():
            continue
        depth = _depth(np.equal(parts, number))
        rows, columns = np.nonzero(depth)
        whim = cv2.resize(random.uniform(0.5, 1.5, (6, 6)), depth.shape[::-1], interpolation=cv2.INTER_LINEAR)
        clearance = depth[rows, columns]
        steps = _steps(rows, columns, depth.shape)
        toll = steps.multiply(whim[rows, columns] / np.minimum(clearance, 5) ** 2).tocsr()
        # People keep away from an edge, so strokes end well within it.
        may_end = clearance >= min(3, clearance.max() / 2)
        drawn = [int(random.choice(np.flatnonzero(may_end)))]
        for stroke in range(3):
            end = int(np.where(may_end, dijkstra(steps, indices=drawn, min_only=True), -1).argmax())
            if stroke == 0:
                drawn = [end]
                continue
            before, path = dijkstra(toll, indices=drawn, min_only=True, return_predecessors=True)[1], [end]
            while before[path[-1]] >= 0:
                path.append(before[path[-1]])
            drawn += path
            paths.append(np.stack([columns[path], rows[path]], axis=1))
    return paths


def _steps(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, ...]) -> csr_array:
    """The distances between those of these cells that touch."""
    numbers = np.full(np.add(shape, 2), -1)
    numbers[rows + 1, columns + 1] = np.arange(len(rows))
    down, across = np.delete(np.indices((3, 3)).reshape(2, -1), 4, axis=1)
    neighbours = numbers[rows[:, None] + down, columns[:, None] + across]
    cells, ways = np.nonzero(neighbours >= 0)
    lengths = np.hypot(down - 1, across - 1)[ways]
    return csr_array((lengths, (cells, neighbours[cells, ways])), shape=(len(rows), len(rows)))
