import contextlib
import os

import pytest

import kvferry

pytest.register_assert_rewrite("handoff")

# Child processes inherit it, and nothing is written to the user's configuration folder.
os.environ["KVFERRY_SECRET"] = "the tests' own secret"


@pytest.fixture
def server():
    with kvferry.BootstrapServer("127.0.0.1:0") as server:
        yield server


@pytest.fixture
def new_engine():
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(kvferry.Engine(**settings))


@pytest.fixture
def engine(new_engine):
    return new_engine()


@pytest.fixture
def other(new_engine):
    return new_engine()
