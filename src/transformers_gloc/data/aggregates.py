"""Numbers that a checkpoint may store: each is shared by several patients, or averaged over as many."""

import math

import numpy as np
from numpy.typing import ArrayLike

from .dataset import PreparedDataset

#: A name, a text or a number of fewer patients may identify one, and is never stored.
MIN_PATIENTS = 5
#: Where in its step a rounded average lies. The middle is a round number, and so often by chance a patient's own.
_OFF_CENTRE = 0.4871


def patient_numbers(dataset: PreparedDataset, subject_ids: ArrayLike) -> np.ndarray:
    """A number from 0 for the patient of each subject. Several subjects, such as unit stays, may be one patient."""
    patients = dataset.patients().sort_by("subject_id")
    numbers = np.unique(patients["patient_id"].to_numpy(), return_inverse=True)[1]
    return numbers[patients["subject_id"].to_numpy().searchsorted(np.array(subject_ids, np.int64))]


def shared_quantiles(
    values: ArrayLike, patients: ArrayLike, probabilities: ArrayLike, min_patients: int = MIN_PATIENTS
) -> np.ndarray:
    """Quantiles of `values` of which none is one patient's own.

    Args:
        values: `(n,)`. NaN is left out.
        patients: `(n,)`, the number of each value's patient.
        probabilities: `(k,)` in ascending order, from 0 to 1.
        min_patients: A quantile that this many patients share stays exact. Any other is averaged, see `make_shared`.

    Returns:
        `(k,)` float32 in ascending order, or all NaN if fewer than `min_patients` patients have a value.

    Example:
        >>> shared_quantiles([135] * 5 + [140] * 5 + [171], range(11), [0.1, 0.5, 1]).round().tolist()
        [135.0, 140.0, 146.0]
    """
    numbers, shares = np.asarray(values, np.float32), np.asarray(probabilities)
    ordered = np.sort(numbers[np.isfinite(numbers)])
    if not len(ordered):
        return np.full(len(shares), np.nan, np.float32)
    chosen = ordered[(shares * len(ordered)).astype(int).clip(max=len(ordered) - 1)]
    return make_shared(chosen, numbers, patients, min_patients)


def make_shared(
    chosen: np.ndarray, values: ArrayLike, patients: ArrayLike, min_patients: int = MIN_PATIENTS
) -> np.ndarray:
    """The ascending `chosen` ones of `values`, with each that too few patients have replaced by an average.

    The average is over the nearest values of at least `min_patients` patients. It is rounded to a quarter or an eighth
    of their spread, as one patient's value could otherwise be worked out from two averages that differ by that patient.
    """
    numbers, owners = _distinct_pairs(np.asarray(values, np.float32), np.asarray(patients, np.int64))
    if np.count_nonzero(np.diff(np.sort(owners), prepend=-1)) < min_patients:
        return np.full(len(chosen), np.nan, np.float32)
    distinct, counts = np.unique(numbers, return_counts=True)
    shared = np.concatenate([[-np.inf], distinct[counts >= min_patients], [np.inf]])

    wanted, place = np.unique(chosen, return_inverse=True)
    middles = (numbers.searchsorted(wanted, "left") + numbers.searchsorted(wanted, "right")) // 2
    result = wanted.astype(np.float32)
    for index, above in enumerate(shared.searchsorted(wanted).tolist()):
        if shared[above] != wanted[index]:
            average = _average_around(int(middles[index]), numbers, owners, min_patients)
            result[index] = min(max(average, shared[above - 1]), shared[above])
    return np.sort(result[place])


def _distinct_pairs(numbers: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The finite numbers with their owners, sorted. Packed into one integer, pairs sort several times faster."""

    def ordered(bits: np.ndarray) -> np.ndarray:
        """A float's bits as an integer of the same order, and back."""
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)

    is_finite = np.isfinite(numbers)
    bits = ordered((numbers[is_finite] + np.float32(0)).view(np.int32))  # Adding 0 makes -0 the same as 0.
    pairs = np.sort(bits.astype(np.int64) << 32 | owners[is_finite] & 0xFFFFFFFF)
    pairs = pairs[np.diff(pairs, prepend=pairs[:1] - 1) != 0]
    return ordered((pairs >> 32).astype(np.int32)).view(np.float32), pairs & 0xFFFFFFFF


def _average_around(middle: int, numbers: np.ndarray, owners: np.ndarray, min_patients: int) -> float:
    """The rounded mean of a window of the sorted `numbers` that is wide enough, with one number for each patient."""
    width = min_patients
    while True:
        start = max(0, min(middle - width // 2, len(numbers) - width))
        window = numbers[start : start + width].tolist()
        of_patient = dict(zip(owners[start : start + width].tolist(), window, strict=True))
        if len(of_patient) >= min_patients:
            break
        width += (width + 1) // 2
    step = 2.0 ** math.floor(math.log2((window[-1] - window[0]) / 4))
    return (math.floor(sum(of_patient.values()) / len(of_patient) / step) + _OFF_CENTRE) * step
