"""Answers from the cache the costly pure functions on real arrays, by a hash of their input.

That hash sees any edit in place. Only the calls that a survey has found to recur, and to cost more than the
hash, are looked up.
"""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from ..introspect.hooks import Hook
from .arguments import Indescribable, arrays_in, content_of, describe, is_hashable, unpacked
from .context import Recording, call_site, current, unrecorded
from .loads import keep, version_of
from .results import key_of
from .survey import CallSite

#: How many times as long as the hash a call must take. A hit costs a copy too.
_WORTHWHILE = 6


def _pure(name: str, is_random: Callable[..., Any] | None = None) -> Hook:
    shown = name.replace(":", ".")

    def handler(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call, recording = partial(original, *args, **kwargs), current()
        if recording is None or (results := recording.results) is None:
            return call()
        site = call_site()
        if recording.recurring is not None and site not in recording.recurring:
            return call()
        start = perf_counter()
        try:
            key = _key(shown, call)
        except Indescribable:
            return call()
        if is_random and is_random(*args, **kwargs):
            return call()
        if recording.recurring is None:
            return _surveyed(recording, site, shown, call, key, perf_counter() - start)
        if found := results.get(key):
            return unpacked(*found)
        result = unrecorded(call)
        if _key(shown, call) == key:  # Else it has written to an argument.
            keep(results, key, result, arrays_in((args, kwargs)))
        return result

    return Hook(name, handler)


def _key(name: str, call: partial[Any]) -> bytes:
    return key_of(name, version_of(name), describe((call.args, call.keywords)))


def _surveyed(
    recording: Recording, site: CallSite, name: str, call: partial[Any], key: bytes, hashing: float
) -> Any:
    survey, given = recording.survey, arrays_in((call.args, call.keywords))
    assert survey is not None
    content = content_of(given[0]) if given else key
    # Work on what was loaded recurs in later epochs even if this sample picked its files at random.
    after = survey.made.get(content)
    others = [value for value in call.args if not (given and value is given[0])]
    arguments = key if after is None else key_of(describe((others, call.keywords)))
    survey.note_call(site, None if after is None else content, arguments, key, after or ())
    start = perf_counter()
    result = unrecorded(call)
    survey.note_cost(site, name, perf_counter() - start > _WORTHWHILE * hashing)
    if after is not None and is_hashable(result):
        survey.made[content_of(result)] = *after, site
    return result


def _dithers(waveform: Any, blackman_coeff: Any, channel: Any, dither: Any, *_: Any) -> bool:
    return bool(dither)


_NAMES = {
    "cv2": "resize cvtColor warpAffine remap undistort GaussianBlur medianBlur bilateralFilter Canny",
    "scipy.ndimage": "zoom gaussian_filter median_filter distance_transform_edt",
    "scipy.signal": "resample resample_poly",
    "skimage.transform._warps": "resize",
    "librosa.core.audio": "resample",
    "librosa.core.spectrum": "stft",
    "librosa.feature.spectral": "melspectrogram mfcc",
    "torchaudio.functional": "resample spectrogram",
    "torchaudio.transforms": "Resample.forward MelSpectrogram.forward MFCC.forward",
}
HOOKS = [
    *(_pure(f"{module}:{name}") for module, names in _NAMES.items() for name in names.split()),
    _pure("torchaudio.compliance.kaldi:fbank", _dithers),
]
