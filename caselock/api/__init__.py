"""The Python API, whose names `caselock` exports. The commands call it too, and only print its results.

Its functions import the steps when they are called, so that a command loads only the libraries that it uses.
Annotations are stored as strings, so that `inspect.signature` works without those imports.
"""
