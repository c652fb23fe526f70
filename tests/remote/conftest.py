from tests.remote.fixtures import prefix, s3, server, web  # noqa: F401
