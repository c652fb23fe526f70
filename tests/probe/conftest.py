from tests.roundtrip.leaks import no_leaks  # noqa: F401
