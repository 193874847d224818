from cli.fixtures import environment, public, served  # noqa: F401
