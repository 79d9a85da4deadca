import math

from hypothesis import given
from hypothesis import strategies as st

from trainer.data.buckets import Buckets, View


def test_sdxl_gets_its_usual_shapes():
    shapes = Buckets(1024, 64, 4).shapes
    assert {(1024, 1024), (896, 1152), (1216, 832), (768, 1344), (512, 2048)} <= set(shapes)
    assert len(shapes) == 17


def test_a_landscape_photo_is_cropped_at_its_centre():
    assert Buckets(1024, 64, 4).fit(3000, 4000) == View(3000, 4000, 0, 21, 896, 1152)


@given(st.integers(1, 40), st.sampled_from([8, 16, 64]), st.integers(0, 63), st.integers(1, 9999), st.integers(1, 9999))
def test_any_image_covers_the_nearest_bucket(multiple, step, extra, height, width):
    resolution = multiple * step + extra
    buckets = Buckets(resolution, step, 4)
    view = buckets.fit(height, width)
    scaled_height, scaled_width = view.scaled_size

    assert view.height % step == view.width % step == 0
    assert 0 < view.height * view.width <= resolution**2
    assert 1 / 4 <= view.height / view.width <= 4
    assert scaled_height == view.height or scaled_width == view.width
    assert 0 <= scaled_height - view.height - 2 * view.crop_top <= 1
    assert 0 <= scaled_width - view.width - 2 * view.crop_left <= 1
    assert min(view.crop_top, view.crop_left) >= 0
    misfits = {shape: abs(math.log(shape[0] / shape[1] * width / height)) for shape in buckets.shapes}
    assert misfits[view.height, view.width] <= min(misfits.values()) + 1e-9
