"""Every kernel against its reference: for the tests, and for `mag doctor` on a user's machine."""
