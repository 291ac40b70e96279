"""What `Invertd` assumes of how MONAI's transforms know their own records."""

import torch
from monai import transforms as T
from monai.transforms.utils import reset_ops_id

from fastcore._compat.inverting import is_record_of


def test_a_record_belongs_to_the_transform_that_wrote_it_or_to_any_once_reset():
    writer, other = T.Flip(0), T.Rotate90()
    (record,) = writer(torch.zeros(1, 2, 2)).applied_operations
    assert is_record_of(writer, record)
    assert not is_record_of(other, record)
    assert is_record_of(other, reset_ops_id(record))
