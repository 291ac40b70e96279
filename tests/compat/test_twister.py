import numpy as np

from fastcore._compat.twister import read_twister, write_twister


def test_the_bytes_are_numpys_key_and_position():
    generator = np.random.RandomState(0)
    generator.rand(5)
    state, (_, key, position, *_) = read_twister(generator), generator.get_state()
    assert state == key.tobytes() + np.int32(position).tobytes()
    first = generator.rand(700)
    write_twister(generator, state)
    assert (generator.rand(700) == first).all()
    assert read_twister(np.random.RandomState(np.random.PCG64())) is None
