"""Nearest-neighbour search over unit vectors, at a bounded cost per query."""

import numpy as np

MAX_EXACT_COUNT = 4096
"""Up to this many references, every one is compared."""
_CELL_SIZE, _PROBE_COUNT, _KMEANS_ITERATIONS = 256, 8, 3
_BLOCK_ELEMENTS = 1 << 21


class NeighbourIndex:
    """An inverted file: a query is compared with the members of its nearest k-means cells."""

    def __init__(self, vectors: np.ndarray) -> None:
        self._vectors = vectors
        self._centroids = vectors[::_CELL_SIZE] if len(vectors) > MAX_EXACT_COUNT else vectors[:1]
        for _ in range(_KMEANS_ITERATIONS if len(self._centroids) > 1 else 0):
            sums = np.zeros_like(self._centroids)
            np.add.at(sums, self._find_cells(vectors[::4], 1)[:, 0], vectors[::4])
            self._centroids = sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-6)
        # A larger cell holds almost equal vectors, for which a sample of them stands.
        self._cells = {
            cell: members[:: -(-len(members) // MAX_EXACT_COUNT)]
            for cell, members in _group_by_value(self._find_cells(vectors, 1).ravel()).items()
        }

    def search(self, queries: np.ndarray, min_similarity: float, count: int) -> tuple[np.ndarray, ...]:
        """Query indices, reference indices and similarities: each query's best `count` in each cell."""
        probed = self._find_cells(queries, _PROBE_COUNT)
        hits = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0, np.float32))]
        for cell, positions in _group_by_value(probed.ravel()).items():
            if (members := self._cells.get(cell)) is None:
                continue
            references = self._vectors[members]
            for rows in _split_rows(positions // probed.shape[1], len(members)):
                similarities = queries[rows] @ references.T
                for _ in range(count):
                    best = similarities.argmax(axis=1)
                    values = similarities[np.arange(len(rows)), best]
                    is_hit = values >= min_similarity
                    rows, best, similarities = rows[is_hit], best[is_hit], similarities[is_hit]
                    if not len(rows):
                        break
                    hits.append((rows, members[best], values[is_hit]))
                    similarities[np.arange(len(rows)), best] = -1
        return tuple(map(np.concatenate, zip(*hits, strict=True)))

    def _find_cells(self, vectors: np.ndarray, count: int) -> np.ndarray:
        if len(self._centroids) <= count:
            return np.tile(np.arange(len(self._centroids)), (len(vectors), 1))
        return np.concatenate(
            [
                np.argpartition(block @ self._centroids.T, -count)[:, -count:]
                for block in _split_rows(vectors, len(self._centroids))
            ]
        )


def _split_rows(rows: np.ndarray, column_count: int) -> list[np.ndarray]:
    """Blocks whose similarity matrices have at most _BLOCK_ELEMENTS elements."""
    return np.array_split(rows, len(rows) * column_count // _BLOCK_ELEMENTS + 1)


def _group_by_value(values: np.ndarray) -> dict[int, np.ndarray]:
    """The indices at which each value occurs."""
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts[1:]), strict=False))
