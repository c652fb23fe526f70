from tests.remote.fixtures import prefix, s3, seaweed, server, web  # noqa: F401
