"""Finds images of the same scene: re-encoded, cropped or mirrored copies, other views and adjacent frames.

Each step costs more and sees fewer pairs: retrieval by low frequencies, alignment of the fingerprints, and
keypoint matching, which alone needs the images.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import compress, filterfalse, islice
from typing import NamedTuple

import numpy as np

from cmi.data.fingerprints import MIRRORED_VIEW, compute_descriptors, correlate, correlate_aligned
from cmi.data.keypoints import Keypoints, count_inliers, detect_keypoints
from cmi.data.neighbours import NeighbourIndex
from cmi.machine import usable_cores

COPY_CORRELATION = 0.95
"""Fingerprints that correlate so well as they lie need no confirmation."""
_MIN_RETRIEVAL_SIMILARITY = 0.55
_MIN_ALIGNED_CORRELATION = 0.55
_MIN_UNCONFIRMED_CORRELATION = 0.72
_MIN_INLIERS = 25
# Adjacent names are evidence too, so less is asked of their images.
_MIN_ADJACENT_CORRELATION, _MIN_ADJACENT_INLIERS = 0.6, 10
_QUERY_BLOCK, _CONFIRMATION_BLOCK = 1024, 8
_MIN_FAILURE_LIMIT, _FAILURES_PER_QUERY = 128, 0.02


class ImageCollection:
    """Fingerprints, and a function that loads an image as its shard holds it, or None if it cannot."""

    def __init__(self, fingerprints: np.ndarray, load_rgb: Callable[[int], np.ndarray | None]) -> None:
        self.fingerprints, self._load_rgb = fingerprints, load_rgb
        self.get_keypoints = lru_cache(maxsize=256)(self._detect_keypoints)

    def _detect_keypoints(self, index: int, mirrored: bool) -> Keypoints | None:
        rgb = self._load_rgb(index)
        return None if rgb is None else detect_keypoints(rgb[:, ::-1] if mirrored else rgb)

    def are_adjacent_frames(self, first: int, second: int) -> bool:
        """Whether two images with adjacent names show one scene, however far the camera has moved."""
        if correlate(self.fingerprints[first], self.fingerprints[second]) >= _MIN_ADJACENT_CORRELATION:
            return True
        a, b = self.get_keypoints(first, False), self.get_keypoints(second, False)
        return a is not None and b is not None and count_inliers(a, b) >= _MIN_ADJACENT_INLIERS


class Candidate(NamedTuple):
    similarity: float
    query: int
    reference: int
    mirrored: bool


class DuplicateFinder:
    """Searches among the images of `references` that have these indices."""

    def __init__(self, references: ImageCollection, indices: Sequence[int]) -> None:
        self._references, self._indices = references, np.asarray(indices, int)
        blocks = np.array_split(self._indices, len(indices) // _QUERY_BLOCK + 1)
        descriptors = [compute_descriptors(references.fingerprints[block])[:, 0] for block in blocks]
        self._index = NeighbourIndex(np.concatenate(descriptors))

    def find_duplicates(self, queries: ImageCollection, indices: Sequence[int]) -> dict[int, int]:
        """For each of these queries that has a near-duplicate, the index of one."""
        duplicates: dict[int, int] = {}
        for match in self.find_matches(queries, indices, 3, lambda candidate: candidate.query in duplicates):
            duplicates.setdefault(match.query, match.reference)
        return duplicates

    def find_matches(
        self,
        queries: ImageCollection,
        indices: Sequence[int],
        count: int,
        is_redundant: Callable[[Candidate], bool],
    ) -> Iterator[Candidate]:
        """Confirms up to `count` candidates per query, most similar first, until they keep failing.

        Where all images share a composition, nearly every query has candidates, and few are duplicates.
        """
        candidates = sorted(self.list_candidates(queries, indices, count), reverse=True)
        pending = filterfalse(is_redundant, candidates)
        failure_count, max_failure_count = 0, _MIN_FAILURE_LIMIT + _FAILURES_PER_QUERY * len(indices)
        # OpenCV, NumPy and reading release the interpreter's lock.
        with ThreadPoolExecutor(min(usable_cores(), _CONFIRMATION_BLOCK)) as pool:
            while failure_count < max_failure_count and (block := list(islice(pending, _CONFIRMATION_BLOCK))):
                matches = list(compress(block, pool.map(partial(self.confirm, queries), block)))
                failure_count = 0 if matches else failure_count + len(block)
                yield from matches

    def list_candidates(
        self, queries: ImageCollection, indices: Sequence[int], count: int
    ) -> Iterator[Candidate]:
        """At most `count` for each query."""
        for start in range(0, len(indices) if len(self._indices) else 0, _QUERY_BLOCK):
            block = list(indices[start : start + _QUERY_BLOCK])
            descriptors = compute_descriptors(queries.fingerprints[block], all_views=True)
            hits = self._index.search(
                descriptors.reshape(-1, descriptors.shape[-1]), _MIN_RETRIEVAL_SIMILARITY, count
            )
            order = np.argsort(-hits[2], kind="stable")
            by_query: dict[int, set[int]] = defaultdict(set)
            for row, position, similarity in zip(*(column[order].tolist() for column in hits), strict=True):
                query, view = divmod(row, descriptors.shape[1])
                if len(seen := by_query[query]) < count and position not in seen:
                    seen.add(position)
                    yield Candidate(
                        similarity, block[query], int(self._indices[position]), view == MIRRORED_VIEW
                    )

    def confirm(self, queries: ImageCollection, candidate: Candidate) -> bool:
        query = queries.fingerprints[candidate.query][:, :: -1 if candidate.mirrored else 1]
        reference = self._references.fingerprints[candidate.reference]
        if correlate(query, reference) >= COPY_CORRELATION:
            return True
        correlation = correlate_aligned(query, reference)
        if correlation < _MIN_ALIGNED_CORRELATION:
            return False
        first = self._references.get_keypoints(candidate.reference, False)
        second = first and queries.get_keypoints(candidate.query, candidate.mirrored)
        if first is None or second is None:
            return correlation >= _MIN_UNCONFIRMED_CORRELATION
        return count_inliers(first, second) >= _MIN_INLIERS
