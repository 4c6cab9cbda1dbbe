import gymnasium
import pytest

import jaxoffpac as jo


def test_a_vector_of_environments_is_refused():
    with pytest.raises(jo.InputError, match="not a vector"):
        jo.collect(gymnasium.make_vec("CartPole-v1", 2), 3)
