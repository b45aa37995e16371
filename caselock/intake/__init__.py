"""Users' files to typed frames, and the Great Expectations suites that check them."""
