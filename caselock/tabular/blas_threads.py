"""The limit of one BLAS thread, for code that uses SciPy's BLAS as well as NumPy's."""

from contextlib import AbstractContextManager

from caselock.runtime.blas_threads import use_one_blas_thread


def limit_blas_threads() -> AbstractContextManager[None]:
    """Return a context manager within which BLAS uses one thread."""
    import scipy.linalg  # noqa: F401  (only a library that is loaded can be limited)

    return use_one_blas_thread()
