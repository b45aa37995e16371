from tests.trained_networks import trained  # noqa: F401
