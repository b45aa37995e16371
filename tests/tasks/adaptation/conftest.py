from tests.adaptation_fixtures import _one_thread, base, slides  # noqa: F401
