"""What fastcore assumes of MONAI's post-processing transforms."""

import monai.transforms
import numpy as np
import pytest

from fastcore._targets.monai.components import removes_objects_of_min_size


@pytest.mark.parametrize(
    "name", ["Activationsd", "AsDiscreted", "FillHolesd", "KeepLargestConnectedComponentd", "RemoveSmallObjectsd"]
)
def test_a_dictionary_transform_hands_each_image_to_its_converter(name):
    transform = getattr(monai.transforms, name)("image")
    assert type(transform.converter) is getattr(monai.transforms, name[:-1])
    transform.converter = lambda image, *options: image + 1
    assert transform({"image": 1}) == {"image": 2}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_only_an_object_of_exactly_min_size_depends_on_the_version():
    pytest.importorskip("skimage")
    cleaned = monai.transforms.RemoveSmallObjects(min_size=3)(np.array([[1, 1, 0, 1, 1, 1, 0, 1, 1, 1, 1]]))
    assert cleaned.sum() == (4 if removes_objects_of_min_size() else 7)
