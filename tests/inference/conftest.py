import pytest

from nnunet_pelvic.inference.loading import load_model


@pytest.fixture(scope="session")
def model(_trained):
    return load_model(_trained.model)
