from monai import transforms as T

from tests.lazy.harness import KEYS, Case

SIZE = (17, 8, 21)
MODES = ("trilinear", "nearest")


def resampling(build):
    return Case(build, atol=1e-5, combines=False)


CASES = {
    "area": resampling(lambda rank: T.Resized(KEYS, SIZE[:rank])),
    "linear and nearest": resampling(lambda rank: T.Resized(KEYS, SIZE[:rank], mode=MODES)),
    "corners": resampling(lambda rank: T.Resized(KEYS, (-1, 9, 5)[:rank], mode=MODES, align_corners=(True, None))),
    "longest, array": resampling(lambda rank: T.Resize(15, size_mode="longest", mode="bilinear")),
    "anti-aliased": resampling(lambda rank: T.Resized(KEYS, SIZE[:rank], mode=MODES, anti_aliasing=(True, False))),
    "zoom": resampling(lambda rank: T.Zoomd(KEYS, (0.7, 1.3, 0.9)[:rank], mode=MODES)),
    "zoom to a new size, array": resampling(lambda rank: T.Zoom(1.2, keep_size=False)),
    "random zoom": resampling(lambda rank: T.RandZoomd(KEYS, 0.8, 0.7, 1.3)),
    "random zoom, constant": resampling(
        lambda rank: T.RandZoomd(KEYS, 0.8, (0.7, 0.8), (1.2, 1.3), MODES, "constant", (True, None), value=2)
    ),
    "random zoom, array": resampling(lambda rank: T.RandZoom(0.8, 0.7, 1.1, "nearest", "reflect")),
}
