"""The helpers that the tests share: mock servers, clients of `bulwark`, and builders of targets."""
