from tests.sites.conftest import consortium  # noqa: F401
