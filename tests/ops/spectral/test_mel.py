"""`mel_filters` against librosa."""

import pytest

from jaxkern import mel_filters
from support import assert_close


@pytest.mark.filterwarnings("ignore:Empty filters")
@pytest.mark.parametrize("scale", ["slaney", "htk"])
@pytest.mark.parametrize("norm", ["slaney", None])
@pytest.mark.parametrize(
    ("rate", "n_fft", "mels", "limits"),
    [
        (16000, 400, 128, {}),
        (22050, 1024, 80, {"fmax": 8000}),
        (44100, 511, 320, {"fmin": 1200.5}),
        (8000, 32, 1, {"fmin": 20, "fmax": 900}),
    ],
)
def test_the_filters_are_librosa_s(rate, n_fft, mels, limits, scale, norm):
    expected = pytest.importorskip("librosa.filters").mel(
        sr=rate, n_fft=n_fft, n_mels=mels, htk=scale == "htk", norm=norm, dtype=float, **limits
    )
    assert_close(
        mel_filters(rate, n_fft, mels, scale=scale, norm=norm, **limits), expected.T, 1e-12
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sample_rate": 0}, "sample_rate must be positive"),
        ({"mels": 0}, "mels must be at least 1"),
        ({"fmin": 9000}, "0 <= fmin < fmax"),
        ({"scale": "bark"}, "scale must be one of"),
        ({"norm": 2}, "norm must be one of"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        mel_filters(**{"sample_rate": 16000, "n_fft": 400, "mels": 80, **change})
